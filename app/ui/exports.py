"""Runs the page's exports, one at a time. Each gets a new folder in the data folder."""

import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.job import CancellableJob, Cancelled, Job
from app.model_choice import ModelChoice
from app.ui.storage import home
from app.worker import Worker
from model import ModelError
from model.files.paths import DEVICE_NAME, free_name
from model.machine.windows import as_in_explorer

_LONGEST_NAME = 60


def _new_folder(title: str) -> Path:
    """Returns a path that is not taken, with a name that Windows allows."""
    stem = "-".join(re.findall(r"\w+", title))[:_LONGEST_NAME]
    if not stem or re.fullmatch(DEVICE_NAME, stem, re.IGNORECASE):
        stem = f"model-{stem}".strip("-")
    exports = home() / "exports"
    return exports / free_name(stem, lambda name: os.path.lexists(exports / name), "{}-{}")


def _export(choice: ModelChoice, title: str, as_gguf: bool, precision: str) -> Iterable[Any]:
    """Yields the result's path, and the command for Ollama if there is one."""
    from model.loading import export, gguf_export

    folder = _new_folder(title)
    source = (choice.tokenizer, choice.num_attention_heads, precision, choice.base)
    try:
        if as_gguf:
            file = folder / f"{folder.name}.gguf"
            written = gguf_export.convert(choice.model, file, *source, choice.adapter_strength)
            file, modelfile = as_in_explorer(file), as_in_explorer(written.modelfile)
            yield str(file), gguf_export.modelfile.create_command(file, modelfile)
        else:
            export.convert(choice.model, folder, *source, choice.adapter_strength)
            yield str(as_in_explorer(folder)), ""
    except Cancelled:
        return
    finally:
        with suppress(OSError):
            folder.rmdir()  # only if it is empty


class Exporter:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._job: Job | None = None

    def start(self, choice: ModelChoice, title: str, as_gguf: bool, precision: str) -> None:
        with self._lock:
            if self._job and not self._job.done.is_set():
                raise ModelError("Another export is running. Wait for it, or cancel it.")
            job = CancellableJob(lambda _: _export(choice, title, as_gguf, precision))
            self._job = self._worker.run(job)

    def cancel(self) -> None:
        if self._job:
            self._job.cancelled.set()

    def status(self) -> dict[str, Any]:
        """Describes the latest export."""
        if (job := self._job) is None:
            return {"state": "none", "notices": []}
        state = "running"
        if job.done.is_set():
            state = "done" if job.results else "failed" if job.error else "cancelled"
        path, command = job.results[0] if job.results else ("", "")
        return {
            "state": state,
            "stage": job.stage,
            "notices": list(dict.fromkeys(job.notices)),
            "error": str(job.error or ""),
            "path": path,
            "command": command,
        }
