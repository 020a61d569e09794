"""A prompt file, run in the background behind the page and the API."""

import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from app import files
from app.job import Job
from app.ui.storage import home
from app.worker import Busy, Worker
from model import ModelError
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Update

MAX_SAMPLES = 100_000


class Batch:
    """Results go to the data folder as they finish, so they outlast the page and the server."""

    def __init__(self, worker: Worker, prompts: list[str], settings: Settings) -> None:
        self.total, self.finished = len(prompts) * settings.num_samples, 0
        if self.total > MAX_SAMPLES:
            raise ModelError(f"A batch is limited to {MAX_SAMPLES:,} samples. Split the file.")
        self._worker, self._prompts, self._settings = worker, prompts, settings
        self._stopped = threading.Event()
        self._error, self._latest, self.running = "", "", True
        self._stem = (
            home() / "batches" / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"
        )
        threading.Thread(target=self._run, name="batch", daemon=True).start()

    def path(self, kind: str) -> Path:
        return self._stem.with_suffix(f".{kind}")

    def stop(self) -> None:
        self._stopped.set()

    def status(self) -> dict[str, Any]:
        progress = {"finished": self.finished, "total": self.total, "running": self.running}
        return progress | {"error": self._error, "latest": self._latest, "id": self._stem.name}

    def _endings(self, loaded: "Model", job: Job) -> Iterator["Update | None"]:
        from model.generation.task import Priority

        def cancelled() -> bool:
            return self._stopped.is_set() or job.cancelled.is_set()

        requests = loaded.requests(self._prompts, self._settings)
        updates = files.in_order(loaded.follow(requests, cancelled, Priority.BACKGROUND))
        return (update for update in updates if update is None or update.ends)

    def _run(self) -> None:
        try:
            with (
                files.open_output(self.path("txt"), False) as text,
                files.open_output(self.path("jsonl"), False) as lines,
            ):
                while not self._stopped.is_set():
                    try:
                        self._save(self._worker.submit(self._endings, background=True), text, lines)
                        break
                    except Busy:
                        self._stopped.wait(1)
        except (ModelError, OSError, RuntimeError) as error:
            self._error = str(error)
        finally:
            self._stopped.set()  # so that the job ends too
            self.running = False

    def _save(self, job: Job, text: IO[str], lines: IO[str]) -> None:
        while not job.done.wait(0.2) or job.results:
            while job.results:
                update = job.results.popleft()
                if (sample := update.sample) is None:
                    self._error = f"Sample {update.index + 1} failed. {update.error}"
                    continue
                text.write(files.as_text(sample, self.finished))
                lines.write(files.as_json(sample))
                text.flush()
                lines.flush()
                self.finished += 1
                self._latest = (sample.prompt + sample.text)[-2000:]
        if job.error:
            raise job.error
