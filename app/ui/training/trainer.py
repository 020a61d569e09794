"""Starts, stops and continues the Train tab's runs, one at a time, on the model's thread."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from app.job import Job
from app.ui.training import notes, preview, sources, views
from app.ui.training.notes import Note
from app.ui.training.sources import Files
from app.worker import Worker
from model import ModelError, report
from model.files.faults import file_faults
from model.report import Logged
from model.training.options import Options, parse_options
from model.training.stopping import Stopped, stop_check
from mpu_compat.messages import Message, as_message

Work = Callable[[Path, Callable[[], bool]], object]
_LOWER_RATE = 0.1
_OTHER_SOURCES = Message(
    "The sources of this run have changed or are gone. Start anew with a lower --learning-rate."
)


def _training(options: Options, resume: bool) -> Work:
    def train(folder: Path, should_stop: Callable[[], bool]) -> None:
        from model.training.run import finetune

        finetune(options, folder, resume, should_stop=should_stop)

    return train


def _check_has_its_data(note: Note, options: Options) -> None:
    from model.training.data import digests
    from model.training.storage.run_folder import RunFolder

    with report.held_back(), file_faults():
        record = RunFolder(note.folder).record()
        if record is None or not digests.matches(record.data_digest, options, note.folder):
            raise ModelError(_OTHER_SOURCES)


class Trainer:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._job: Job | None = None
        self._id = ""  # of that job's run
        self._files: Files | None = None  # of that job's sources

    @property
    def _active(self) -> str | None:
        return self._id if self._job and not self._job.done.is_set() else None

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            self._worker.refuse_if_training()
            yield

    def start(self, name: str, values: dict[str, Any]) -> str:
        """Trains the loaded model on the listed sources. `values` holds further options."""
        with self._alone():
            files = Files(chosen := sources.listed())
            if (choice := self._worker.choice) is None or self._worker.state != "ready":
                raise ModelError("Load the model to train first, on the Model tab.")
            precision = None if values.get("method") == "full" else choice.precision
            given = vars(choice) | values | {"data": files.paths, "precision": precision}
            del given["backend"]  # training always runs on torch
            first = chosen[0]
            title = PurePath(first.name).stem if first.kind in ("upload", "path") else first.name
            return self._begin(name.strip() or title, chosen, parse_options(given), files)

    def again(self, run_id: str) -> str:
        """Begins a new run like that one, at a lower learning rate."""
        with self._alone():
            note = notes.find(run_id)
            given = views.details(note)["options"]
            if not all(map(sources.is_there, note.sources)):
                raise ModelError(_OTHER_SOURCES)
            files = Files(note.sources) if note.sources else None
            rate = float(f"{_LOWER_RATE * (given.get('learning_rate') or 0):.3g}")
            given |= {"learning_rate": rate} | ({"data": files.paths} if files else {})
            _check_has_its_data(note, options := parse_options(given))
            return self._begin(note.name, note.sources, options, files)

    def _begin(
        self, name: str, chosen: list[sources.Source], options: Options, files: Files | None
    ) -> str:
        for note in notes.listed():
            if not (note.path or note.folder.exists()):  # an attempt that never got to train
                notes.forget(note)

        def train(folder: Path, should_stop: Callable[[], bool]) -> None:
            preview.check_is_enough(options)
            with suppress(OSError):  # the run reports it
                folder.parent.mkdir(parents=True, exist_ok=True)
            _training(options, resume=False)(folder, should_stop)

        return self._run(notes.new(name, chosen), train, files)

    def resume(self, run_id: str, more_epochs: str | None = None) -> str:
        """Goes on to the planned end, or for `more_epochs` from where the run stands."""
        with self._alone():
            note, options = notes.find(run_id), Options()
            log = views.log_of(note)
            if more_epochs is not None and log["start"]:
                if not (epochs := parse_options({"epochs": more_epochs.strip() or None}).epochs):
                    raise ModelError("Say for how many more epochs to train.")
                more = math.ceil(round(epochs * log["start"]["steps"] / log["start"]["epochs"], 6))
                options = parse_options({"max_steps": log["step"] + more})
            return self._run(note, _training(options, resume=True))

    def complete_report(self, run_id: str) -> str:
        device = self._worker.choice.device if self._worker.choice else "auto"

        def measure(folder: Path, should_stop: Callable[[], bool]) -> None:
            from model.training.judging.comparing import of_a_saved_run

            with suppress(Stopped):
                of_a_saved_run(folder, device, "auto", None, stop_check(should_stop))

        with self._alone():
            return self._run(notes.find(run_id), measure)

    def _run(self, note: Note, work: Work, files: Files | None = None) -> str:
        def noted(should_stop: Callable[[], bool]) -> None:
            failure = None
            try:
                work(note.folder, should_stop)
            except ModelError as error:
                failure = str(error)
                raise
            finally:
                with self._lock, suppress(ModelError), notes.changing(note.id) as stored:
                    self._keep_messages(stored, failure)
                self._files = None

        with notes.changing(note.id) as stored:
            stored.error = None
        self._files, self._id = files, note.id
        self._job = self._worker.train(noted)
        return note.id

    def _plain(self, text: str) -> Message:
        files = self._files
        return as_message(files.as_the_user_knows(text) if files else text)

    def _notices(self) -> list[Message]:
        given = self._job.notices if self._job else []
        return [self._plain(notice) for notice in given if not isinstance(notice, Logged)]

    def _keep_messages(self, note: Note, failure: str | None) -> None:
        for notice in self._notices():
            if notice.to_json() not in note.notices:
                note.notices.append(notice.to_json())
        note.error = self._plain(failure).to_json() if failure else None

    def stop(self) -> None:
        if self._job and self._active:
            self._job.cancelled.set()

    def delete(self, run_id: str) -> None:
        with self._lock, notes.changing(run_id) as note:
            if run_id == self._active:
                raise ModelError("Stop the run first.")
            note.deleted = True

    def erase(self, run_id: str) -> None:
        """Removes a deleted run's files for good. A run that the command made is only unlisted."""
        from model.training.storage.run_folder import RunFolder

        note, choice = notes.find(run_id), self._worker.choice
        if not note.deleted:
            raise ModelError("Delete the run first.")
        if not note.path and note.folder.is_dir():
            if self._active or (choice and Path(choice.model).is_relative_to(note.folder)):
                raise ModelError(
                    "Its files may be in use. Load another model, and let any training end."
                )
            with file_faults():
                RunFolder(note.folder).erase()
        notes.forget(note)

    def status(self, wanted: str) -> dict[str, Any]:
        """Lists the runs, and describes `wanted`, or else the run last started, or the newest."""
        job, active, everything = self._job, self._active, notes.listed()
        kept = {note.id: note for note in everything if not note.deleted}
        states = {i: "running" if i == active else views.state_of(n) for i, n in kept.items()}
        runs = [
            {
                "id": i,
                "name": note.name,
                "state": states[i],
                "verdict": (views.log_of(note)["end"] or {}).get("verdict"),
            }
            for i, note in kept.items()
        ]
        deleted = [
            {"id": n.id, "name": n.name, "ours": not n.path} for n in everything if n.deleted
        ]
        run = None
        if shown := next((i for i in (wanted, self._id, *kept) if i in kept), None):
            run = views.details(kept[shown]) | {"state": states[shown]}
        if run and job and shown == active:
            run |= {"stage": job.stage, "stopping": job.cancelled.is_set(), "error": ""}
            if self._files or not run["notices"]:
                run["notices"] = list(dict.fromkeys([*run["notices"], *self._notices()]))
        elif run and job and shown == self._id and job.error and not run["error"]:
            run["error"] = str(job.error)
        return {"runs": runs, "deleted": deleted, "run": run, "busy": active is not None}
