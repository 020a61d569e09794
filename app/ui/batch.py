"""A prompt file, run in the background behind the page and the API."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from app import files
from app.batches.forms import Columns, record_of
from app.batches.prompts import Prompts
from app.batches.results import ResultFile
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

    def __init__(
        self, worker: Worker, prompts: Prompts, settings: Settings, notices: list[str]
    ) -> None:
        self.total, self.finished = len(prompts.texts) * settings.num_samples, 0
        if self.total > MAX_SAMPLES:
            raise ModelError(f"A batch is limited to {MAX_SAMPLES:,} samples. Split the file.")
        self._worker, self._prompts, self._settings = worker, prompts, settings
        self._stopped, self._notices = threading.Event(), notices
        self._error, self._latest, self.running = "", "", True
        self._id = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"
        self._files = {
            kind: ResultFile(home() / f"batches/{self._id}.{kind}", prompts, settings.num_samples)
            for kind in ("txt", "jsonl", "csv")
        }
        threading.Thread(target=self._run, name="batch", daemon=True).start()

    def results(self, kind: str) -> bytes | None:
        """As far as they have come."""
        path = self._files.get(kind, self._files["jsonl"]).path
        if not path.is_file():
            return None
        if kind in self._files:
            return path.read_bytes()
        *lines, _ = path.read_bytes().split(b"\n")
        return Columns(self._prompts).workbook(map(json.loads, lines))

    def stop(self) -> None:
        self._stopped.set()

    def status(self) -> dict[str, Any]:
        progress = {"finished": self.finished, "total": self.total, "running": self.running}
        return progress | {
            "error": self._error,
            "latest": self._latest,
            "id": self._id,
            "notices": self._notices,
        }

    def _endings(self, loaded: "Model", job: Job) -> Iterator["Update | None"]:
        from model.generation.task import Priority

        def cancelled() -> bool:
            return self._stopped.is_set() or job.cancelled.is_set()

        requests = loaded.requests(self._prompts.texts, self._settings)
        updates = files.in_order(loaded.follow(requests, cancelled, Priority.BACKGROUND))
        return (update for update in updates if update is None or update.ends)

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                for file in self._files.values():
                    stack.enter_context(file.opened())
                while not self._stopped.is_set():
                    try:
                        self._save(self._worker.submit(self._endings, background=True))
                        break
                    except Busy:
                        self._stopped.wait(1)
        except (ModelError, OSError, RuntimeError) as error:
            self._error = str(error)
        finally:
            self._stopped.set()  # so that the job ends too
            self.running = False

    def _save(self, job: Job) -> None:
        while not job.done.wait(0.2) or job.results:
            while job.results:
                update = job.results.popleft()
                if (sample := update.sample) is None:
                    self._error = f"Sample {update.index + 1} failed. {update.error}"
                    continue
                carried = self._prompts.carried(update.index // self._settings.num_samples)
                record = record_of(sample, carried)
                for file in self._files.values():
                    file.write(file.form.line(record, first=not self.finished))
                self.finished += 1
                self._latest = (sample.prompt + sample.text)[-2000:]
        if job.error:
            raise job.error
