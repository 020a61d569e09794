"""What the page keeps about each run, beside the run's own folder: its name, sources and notices.

Renaming, deleting and restoring change only the note. The folder never moves, since adapters,
batches and the list of recent models refer to it by its path.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from app.ui.shelf import MAX_NAME, free_title
from app.ui.storage import home, read_stored
from app.ui.training.sources import Source
from model import ModelError
from model.files import run_names
from model.files.faults import file_faults
from model.files.paths import as_path, free_name
from model.files.whole_files import save_json
from model.machine.windows import as_in_explorer
from model.training.storage import journal
from mpu_compat.messages import Message

FORMAT = 1
_lock = threading.RLock()


class Note(BaseModel):
    id: str = Field(exclude=True)  # the stem of its file, and the name of our own run's folder
    name: str
    path: str | None = None  # of a run that the command made
    sources: list[Source] = []
    notices: list[list[Any]] = []  # each as `Message.to_json` gives it
    error: list[Any] | None = None  # of a failure that the run's log does not have
    deleted: bool = False

    @property
    def folder(self) -> Path:
        return Path(self.path) if self.path else as_in_explorer(home() / "training" / self.id)

    @property
    def has_begun(self) -> bool:
        return os.path.isfile(self.folder / journal.FILE)


def _file(run_id: str) -> Path:
    return home() / "runs" / f"{run_id}.json"


def _read(run_id: str) -> Note:
    """A run without a readable note, as one of an earlier Solotron, is named after its folder."""
    with suppress(ModelError, OSError, ValidationError):
        return Note.model_validate(read_stored(_file(run_id), FORMAT) | {"id": run_id})
    return Note(id=run_id, name=run_id)


def listed() -> list[Note]:
    """Returns the notes of all runs, the deleted ones too, newest first."""
    logs = (home() / "training").glob(f"*/{journal.FILE}")
    ids = {log.parent.name for log in logs} | {f.stem for f in (home() / "runs").glob("*.json")}
    with _lock:
        return [_read(run_id) for run_id in sorted(ids, reverse=True)]


def find(run_id: str) -> Note:
    if not (note := next((one for one in listed() if one.id == run_id), None)):
        raise ModelError(Message("There is no run called {}.", repr(run_id[:100])))
    return note


def _save(note: Note) -> None:
    with file_faults():
        save_json(_file(note.id), {"format": FORMAT, **note.model_dump()})


@contextmanager
def changing(run_id: str) -> Iterator[Note]:
    with _lock:
        yield (note := find(run_id))
        _save(note)


def forget(note: Note) -> None:
    with _lock, file_faults():
        _file(note.id).unlink(missing_ok=True)


def _tidy(name: str) -> str:
    return " ".join(name.encode(errors="replace").decode().split())[:MAX_NAME]


def new(name: str, sources: list[Source], path: str | None = None) -> Note:
    with _lock:
        others, title = listed(), re.sub(r"\W+", "-", _tidy(name)).strip("-")[:30]
        run_id = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{title}".rstrip("-")
        run_id = free_name(run_id, {one.id for one in others}.__contains__, "{}-{}")
        name = free_title(_tidy(name) or run_id, {o.name for o in others if not o.deleted})
        _save(note := Note(id=run_id, name=name, sources=sources, path=path))
    return note


def rename(run_id: str, name: str) -> None:
    with changing(run_id) as note:
        if not (name := _tidy(name)):
            raise ModelError("Give the run a name.")
        if any(one.name == name and one.id != run_id and not one.deleted for one in listed()):
            raise ModelError(
                Message("There is a run called {} already. Choose another name.", repr(name))
            )
        note.name = name


def restore(run_id: str) -> None:
    with changing(run_id) as note:
        taken = {one.name for one in listed() if not one.deleted and one.id != run_id}
        note.name, note.deleted = free_title(note.name, taken), False


def opened(typed: str) -> Note:
    """Puts the run in a folder on the list. The folder of one of its checkpoints will do too."""
    given = Path(os.path.abspath(as_path(typed)))
    folders = (one for one in (given, given.parent) if run_names.is_a_run(one))
    if not (folder := next(folders, None)):
        raise ModelError(
            Message("{} contains no training run. Choose the folder that has finetune.json.", given)
        )
    with _lock:
        known = (one for one in listed() if one.has_begun and one.folder.samefile(folder))
        if note := next(known, None):
            restore(note.id)
        return note or new(folder.name, [], str(folder))
