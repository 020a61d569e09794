"""A prompt file, run in the background a few prompts at a time so that writing can go on."""

import secrets
import threading
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app import files
from app.ui.storage import home
from app.worker import Busy, Job, Worker
from model import ModelError
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.sequence import Request, Sample

MAX_SAMPLES = 100_000
_AT_ONCE = 16


class Batch:
    """Results go to the data folder as they finish, so they outlast the page and the server."""

    def __init__(self, worker: Worker, prompts: list[str], settings: Settings) -> None:
        self.total, self.finished = len(prompts) * settings.num_samples, 0
        if self.total > MAX_SAMPLES:
            raise ModelError(f"A batch is limited to {MAX_SAMPLES:,} samples. Split the file.")
        self._worker, self._prompts, self._settings = worker, prompts, settings
        self._requests: Iterator[Request] | None = None
        self._stopped, self._loads = threading.Event(), 0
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

    def _next_part(self, loaded: "Model", job: Job) -> Iterator["Sample"]:
        if self._requests is None:
            self._requests = loaded.requests(self._prompts, self._settings)
            self._loads = self._worker.loads
        elif self._loads != self._worker.loads:
            raise ModelError("The model was changed, so the batch has stopped.")

        def cancelled() -> bool:
            return self._stopped.is_set() or job.cancelled.is_set()

        updates = loaded.run(islice(self._requests, _AT_ONCE), self._settings, None, cancelled)
        return (update.sample for update in files.in_order(updates) if update.sample)

    def _run(self) -> None:
        try:
            with (
                files.open_output(self.path("txt"), False) as text,
                files.open_output(self.path("jsonl"), False) as lines,
            ):
                while self.finished < self.total and not self._stopped.is_set():
                    try:
                        job = self._worker.submit(self._next_part)
                    except Busy:
                        self._stopped.wait(1)
                        continue
                    while not job.done.wait(0.2) or job.results:
                        while job.results:
                            sample = job.results.popleft()
                            text.write(files.as_text(sample, self.finished))
                            lines.write(files.as_json(sample))
                            text.flush()
                            lines.flush()
                            self.finished += 1
                            self._latest = (sample.prompt + sample.text)[-2000:]
                    if job.error:
                        raise job.error
        except (ModelError, OSError, RuntimeError) as error:
            self._error = str(error)
        finally:
            self._requests, self.running = None, False  # the requests hold on to the model
