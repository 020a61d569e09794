"""The list of what to train on. It is stored with copies of the uploads, to outlast a restart."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePath
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from app.ui import chats, drafts
from app.ui.shelf import Shelf
from app.ui.storage import damaged, home, read_stored
from model import ModelError
from model.files.faults import file_faults
from model.files.paths import DEVICE_NAME, as_path
from model.files.scratch import Scratch
from model.files.whole_files import save_bytes, save_json
from mpu_compat.messages import Message

FORMAT = 1
Kind = Literal["upload", "path", "draft", "chat"]
_SHELVES: dict[str, Shelf[Any]] = {"draft": drafts.shelf, "chat": chats.shelf}
_NOT_IN_A_NAME = re.compile(rf'[\\/:*?"<>|\x00-\x1f\ud800-\udfff]|^(?=({DEVICE_NAME})(\.|$))', re.I)


class Source(BaseModel):
    kind: Kind
    place: str  # an upload's file name, a whole path, or the id of a draft or a chat
    name: str


def _uploads() -> Path:
    return home() / "sources" / "uploads"


def _file_of(source: Source) -> Path:
    return _uploads() / Path(source.place).name if source.kind == "upload" else Path(source.place)


def _free_names(name: str) -> Iterator[str]:
    """Yields a name that Windows allows for a file, and then the same with numbers."""
    path = PurePath(_NOT_IN_A_NAME.sub("_", name).strip(". ") or "_")
    stem, ending = path.stem[:60], path.suffix[:20]
    return (f"{stem} ({n}){ending}" if n > 1 else stem + ending for n in count(1))


def _stored() -> list[Source]:
    if not (file := home() / "sources" / "list.json").is_file():
        return []
    try:
        return [Source.model_validate(one) for one in read_stored(file, FORMAT)["sources"]]
    except (ValidationError, KeyError, TypeError):
        raise damaged(file) from None


@contextmanager
def _changing() -> Iterator[list[Source]]:
    with file_faults():
        (folder := home() / "sources").mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=10):
            yield (sources := _stored())
            unique = {(one.kind, one.place): one.model_dump() for one in sources}
            save_json(folder / "list.json", {"format": FORMAT, "sources": [*unique.values()]})


def saved() -> list[Source]:
    """Returns every draft and chat that could be a source."""
    kinds: tuple[Kind, ...] = ("draft", "chat")
    entries = ((kind, entry) for kind in kinds for entry in _SHELVES[kind].listed())
    return [Source(kind=kind, place=e.id, name=e.name) for kind, e in entries if not e.unreadable]


def listed() -> list[Source]:
    """Returns the sources, with the names that drafts and chats have by now."""
    with file_faults():
        sources = _stored()
    known = saved() if any(one.kind in _SHELVES for one in sources) else []
    current = {(one.kind, one.place): one for one in known}
    return [current.get((one.kind, one.place), one) for one in sources]


def is_there(source: Source) -> bool:
    if source.kind in _SHELVES:
        return any(entry.id == source.place for entry in _SHELVES[source.kind].listed())
    return os.path.exists(_file_of(source))


def add_upload(name: str, contents: bytes) -> None:
    """The same file twice is one source. Another of the same name gets a number."""
    with _changing() as sources:
        files = (_uploads() / free for free in _free_names(name))
        file = next(one for one in files if not one.exists() or one.read_bytes() == contents)
        if not file.exists():
            save_bytes(file, contents)
        sources.append(Source(kind="upload", place=file.name, name=file.name))


def add(kind: Literal["path", "draft", "chat"], place: str) -> None:
    if kind == "path":
        name = place = os.path.abspath(as_path(place))
        if not os.path.exists(place):
            raise ModelError(Message("There is no file or folder {}. Check the path.", place))
    else:
        name = _SHELVES[kind].load(place).name
    with _changing() as sources:
        sources.append(Source(kind=kind, place=place, name=name))


def remove(kind: Kind, place: str) -> None:
    """Takes a source off the list. The only file that this deletes is our copy of an upload."""
    with _changing() as sources:
        for source in [one for one in sources if (one.kind, one.place) == (kind, place)]:
            sources.remove(source)
            if kind == "upload":
                _file_of(source).unlink(missing_ok=True)


class Files:
    """The sources as paths. Those of drafts and chats last for as long as this object does."""

    def __init__(self, sources: Sequence[Source]) -> None:
        if not sources:
            raise ModelError("Add a text to train on first.")
        self._scratch = Scratch()
        with file_faults():
            self.paths = [self._path_of(source) for source in sources]

    def _path_of(self, source: Source) -> Path:
        if not is_there(source):
            raise ModelError(
                Message(
                    "{} is no longer there. Take it off the list, or add it again.", source.name
                )
            )
        if source.kind == "draft":
            ending, text = ".txt", drafts.shelf.load(source.place).text
        elif source.kind == "chat":
            messages = chats.shelf.load(source.place).messages
            ending, text = ".jsonl", json.dumps({"messages": messages})
        else:
            return _file_of(source)
        files = (self._scratch.path / name for name in _free_names(source.name + ending))
        file = next(one for one in files if not one.exists())
        file.write_text(text, encoding="utf-8", errors="replace", newline="\n")
        return file

    def as_the_user_knows(self, text: str) -> str:
        """Returns a message without the folders of our copies, which mean nothing to the user."""
        if isinstance(text, Message) and text.arguments:
            parts = (self.as_the_user_knows(a) if isinstance(a, str) else a for a in text.arguments)
            return Message(text.template, *parts)
        for folder in (self._scratch.path, os.path.abspath(_uploads())):
            if (prefix := f"{folder}{os.sep}") in text:
                text = text.replace(prefix, "")
        return text
