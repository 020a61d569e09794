"""The Train tab's runs. Each is a folder, so what the page shows survives a reload or a restart."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from app.job import Job
from app.ui.storage import home
from app.worker import Worker
from model import ModelError
from model.files.scratch import Scratch
from model.machine.windows import as_in_explorer
from model.report import Logged
from model.training.options import Options, parse_options
from model.training.storage import journal
from mpu_compat.messages import Message

_CURVE_POINTS, _SAMPLES_SHOWN = 300, 6


def _folder() -> Path:
    return home() / "training"


def _names() -> list[str]:
    """Returns the names of the stored runs, newest first."""
    return sorted((log.parent.name for log in _folder().glob(f"*/{journal.FILE}")), reverse=True)


def _path(name: str) -> Path:
    if name not in _names():
        raise ModelError(Message("There is no run called {}.", repr(name[:100])))
    return _folder() / name


def _file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")[:30]


@lru_cache(maxsize=4)
def _summary(folder: Path, changed: tuple[int, int]) -> dict[str, Any]:
    events = journal.read_events(folder)

    def of(kind: str) -> list[journal.Event]:
        return [event for event in events if event.get("event") == kind]

    def curve(kind: str, key: str) -> list[list[float]]:
        points = [[event["step"], event[key]] for event in of(kind)]
        return points[:: -(1 + len(points) // _CURVE_POINTS)][::-1]

    samples = of("sample")
    return {
        "start": next(reversed(of("start")), None),
        "end": events[-1] if events and events[-1].get("event") == "end" else None,
        "step": events[-1]["step"] if events else 0,
        "seconds_left": next((event["seconds_left"] for event in reversed(of("train"))), None),
        "training": curve("train", "loss"),
        "held_out": curve("eval", "eval_loss"),
        "samples": [*samples[:0:-1][: _SAMPLES_SHOWN - 1], *samples[:1]],
        "overfit": next((event["best_step"] for event in of("overfit")), None),
        "saved": bool(of("save")) or any(event["step"] for event in of("eval")),
    }


class Trainer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._job: Job | None = None
        self._name = ""  # of that job's run

    def start(
        self, paths: list[str], saved: dict[tuple[str, str], str], values: dict[str, Any]
    ) -> None:
        """Starts training from the loaded model. `values` holds further training options.

        `saved` has the texts of drafts and chats, by their names and the endings of their formats.
        """
        if (choice := self._worker.choice) is None or self._worker.state != "ready":
            self._worker.refuse_if_training()
            raise ModelError("Load the model to train first, on the Model tab.")
        texts = Scratch()  # needed only until the run has tokenised them
        files = [
            texts.path / f"{n}-{_file_name(name)}{end}" for n, (name, end) in enumerate(saved, 1)
        ]
        for file, text in zip(files, saved.values()):
            file.write_text(text, encoding="utf-8", errors="replace", newline="\n")
        precision = None if values.get("method") == "full" else choice.precision
        given = vars(choice) | values | {"data": [*paths, *files], "precision": precision}
        del given["backend"]  # training always runs on torch
        title = _file_name(Path(paths[0]).stem if paths else next((name for name, _ in saved), ""))
        name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{title}".rstrip("-")
        self._run(name, parse_options(given), resume=False, keep=texts)

    def resume(self, name: str) -> None:
        self._run(_path(name).name, Options(), resume=True)

    def _run(self, name: str, options: Options, resume: bool, keep: object = None) -> None:
        def train(should_stop: Callable[[], bool], _kept: object = keep) -> None:
            from model.training.run import finetune

            with suppress(OSError):  # the run reports it
                _folder().mkdir(parents=True, exist_ok=True)
            output = as_in_explorer(_folder() / name)  # an adapter names its base by this path
            finetune(options, output, resume, should_stop=should_stop)

        self._job, self._name = self._worker.train(train), name

    def stop(self) -> None:
        if self._job and not self._job.done.is_set():
            self._job.cancelled.set()

    def status(self, wanted: str) -> dict[str, Any]:
        """Returns the status of the active run.

        If none is active, it is that of `wanted`, of the run last started, or of the newest run.
        """
        job, names = self._job, _names()
        running = job is not None and not job.done.is_set()
        known = names if not (running or (job and job.error)) else [self._name, *names]
        choices = [self._name] if running else [wanted, self._name, *names]
        name = next((choice for choice in choices if choice in known), "")
        state: dict[str, Any] = {
            "runs": list(dict.fromkeys(known)),
            "name": name,
            "running": running,
        }
        if name in names:
            stamp = (_folder() / name / journal.FILE).stat()
            state |= _summary(_folder() / name, (stamp.st_size, stamp.st_mtime_ns))
            state["folder"] = str(as_in_explorer(_folder() / name))
        if job and name == self._name:
            state |= {"stage": job.stage, "stopping": running and job.cancelled.is_set()}
            state["error"] = str(job.error or "")
            state["notices"] = [note for note in job.notices if not isinstance(note, Logged)]
        return state
