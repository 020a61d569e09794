"""Drafts, one JSON file each. A draft's id is its file's stem, and stays when its name changes.

Nothing here replaces, renames or deletes text that the requesting tab has not seen.
"""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, Field, SkipValidation

from app.ui.storage import damaged, home, read_stored
from model import ModelError
from model.errors import reason_of
from model.files.whole_files import put_in_place, save_json
from model.machine.windows import as_in_explorer
from mpu_compat.messages import Message

FORMAT = 2  # format 1 lacks the caret, the passages and the places
MAX_CHARACTERS = 5_000_000
MAX_NAME = 200
_NEW_ID = re.compile(r"[\w-]{0,60}[0-9a-f]{10}")


class Behind(ModelError):
    def __init__(self) -> None:
        super().__init__(Message("Another tab has changed this draft. Look at it, and try again."))


class Draft(BaseModel):
    id: str = ""  # a save of format 1 has none, and goes by its name
    name: str = Field(min_length=1, max_length=MAX_NAME)
    text: SkipValidation[str]  # pydantic would reject the whole text over a lone surrogate
    settings: dict[str, Any] = {}
    caret: int | None = None
    passages: list[Any] = []  # these two are described in static/passages.js
    places: dict[str, Any] = {}
    revision: int = 0  # in a save, the revision that the writer last saw; 0 for a new draft
    writer: str = Field("", max_length=64)  # one opening of the draft in one tab
    sequence: int = 0  # counts that writer's saves, which may arrive twice or out of order


class Entry(NamedTuple):
    """A draft in a list."""

    id: str
    name: str
    revision: int = 0
    beginning: str = ""
    unreadable: bool = False


@contextmanager
def _folder() -> Iterator[Path]:
    """Yields the drafts folder under a file lock, since two servers may share it."""
    folder = home() / "drafts"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=10):
            yield folder
    except OSError as error:
        shown, cause = as_in_explorer(folder), reason_of(error)
        raise ModelError(
            Message("Cannot use {}: {}. Download the text to keep it.", shown, cause)
        ) from None


def _files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in folder.glob("*.json")}


def _existing(folder: Path, draft_id: str) -> Path:
    if not (path := _files(folder).get(draft_id)):
        raise ModelError("That draft is no longer there. Another tab may have moved it.")
    return path


def _derived_id(name: str, key: str) -> str:
    """Returns a file name for a draft, made of its name and a digest of `key`.

    The digest separates names that Windows would treat as equal, or as a device such as CON.
    """
    readable = re.sub(r"\W+", "-", name).strip("-")[:40]
    return f"{readable}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:10]}"


def _read(path: Path) -> Draft:
    stored = read_stored(path, FORMAT)
    with suppress(ValueError):
        if isinstance(stored.get("text"), str):
            return Draft(**stored | {"id": path.stem})
    raise damaged(path)


def _write(path: Path, draft: Draft) -> None:
    fields = {name: value for name, value in draft if name != "id"}
    save_json(path, {"format": FORMAT, **fields}, indent=None)


@lru_cache(maxsize=4096)
def _entry(path: Path, changed: tuple[int, ...]) -> Entry:
    try:
        draft = _read(path)
    except ModelError:
        return Entry(path.stem, path.name, unreadable=True)
    return Entry(draft.id, draft.name, draft.revision, draft.text[:80])


def _entries(folder: Path) -> list[Entry]:
    stamps = {path: path.stat() for path in folder.glob("*.json") if path.is_file()}
    latest_first = sorted(stamps.items(), key=lambda item: -item[1].st_mtime_ns)
    return [_entry(path, (s.st_mtime_ns, s.st_size, s.st_ino)) for path, s in latest_first]


def _free_name(folder: Path, name: str) -> str:
    taken = {entry.name for entry in _entries(folder)}
    numbered = (f"{name[: MAX_NAME - 10]} ({number})" for number in count(2))
    return next(other for other in numbered if other not in taken) if name in taken else name


def listed() -> list[Entry]:
    """Returns the drafts, most recently changed first."""
    with _folder() as folder:
        return _entries(folder)


def deleted() -> list[Entry]:
    """Returns the deleted drafts, most recently deleted first."""
    with _folder() as folder:
        entries = _entries(folder / "deleted")
    return sorted(entries, key=lambda entry: entry.id.rpartition("-")[2], reverse=True)


def load(draft_id: str) -> Draft:
    with _folder() as folder:
        return _read(_existing(folder, draft_id))


def check_length(text: str) -> None:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise ModelError(
            Message("A draft holds {:,} characters at most. Split the text.", MAX_CHARACTERS)
        )


def save(draft: Draft) -> Draft:
    """Stores a draft and returns it. If another writer changed it first, it is saved as a copy."""
    check_length(draft.text)
    draft_id = draft.id or _derived_id(draft.name, draft.name)
    with _folder() as folder:
        files = _files(folder)
        while draft_id in files:
            if (old := _replaceable(files[draft_id], draft)) is None:
                # The id is deterministic, so a writer that retries after a lost reply finds its
                # copy.
                draft_id = _derived_id(draft.name, f"{draft_id} {draft.writer}")
            elif old.writer == draft.writer and old.sequence >= draft.sequence:
                return old
            else:
                return _store(files[draft_id], draft, old.name, old.revision)
        if not _NEW_ID.fullmatch(draft_id):
            draft_id = _derived_id(draft.name, draft_id)
            if draft_id in files:
                draft_id = _derived_id(draft.name, str(time.time_ns()))
        return _store(folder / f"{draft_id}.json", draft, _free_name(folder, draft.name), 0)


def _replaceable(path: Path, draft: Draft) -> Draft | None:
    """Returns the stored draft if the writer of `draft` has seen all of it, else None."""
    try:
        old = _read(path)
    except ModelError:
        return None
    same = (old.text, old.places, old.settings) == (draft.text, draft.places, draft.settings)
    seen = draft.revision and (old.revision == draft.revision or same)
    return old if seen or old.writer == draft.writer else None


def _store(path: Path, draft: Draft, name: str, last_revision: int) -> Draft:
    # Revisions come from the clock, so a draft that is deleted and made again gets a different one.
    revision = max(last_revision + 1, time.time_ns() // 1_000_000)
    stored = draft.model_copy(update={"id": path.stem, "name": name, "revision": revision})
    _write(path, stored)
    return stored


def _as_seen(path: Path, revision: int) -> Draft:
    if (draft := _read(path)).revision != revision:
        raise Behind
    return draft


def rename(draft_id: str, revision: int, name: str) -> Draft:
    """Renames a draft. Its revision is unchanged, so a tab that is editing it is not disturbed."""
    with _folder() as folder:
        draft = _as_seen(path := _existing(folder, draft_id), revision)
        if name != draft.name:
            if _free_name(folder, name) != name:
                raise ModelError(
                    Message("There is a draft called {} already. Choose another name.", repr(name))
                )
            draft.name = name
            _write(path, draft)
        return draft


def delete(draft_id: str, revision: int) -> str:
    """Moves a draft to the deleted ones, and returns the id to restore it by."""
    with _folder() as folder:
        _as_seen(path := _existing(folder, draft_id), revision)
        (folder / "deleted").mkdir(exist_ok=True)
        put_in_place(path, kept := folder / "deleted" / f"{path.stem}-{time.time_ns()}.json")
        return kept.stem


def restore(deleted_id: str, revision: int) -> Draft:
    """Restores a deleted draft under its old id and name, unless those have been taken since."""
    with _folder() as folder:
        draft = _as_seen(kept := _existing(folder / "deleted", deleted_id), revision)
        draft.id = deleted_id.rpartition("-")[0]
        if not draft.id or draft.id in _files(folder):
            draft.id = _derived_id(draft.name, f"{deleted_id} {time.time_ns()}")
        draft.name = _free_name(folder, draft.name)
        _write(folder / f"{draft.id}.json", draft)
        kept.unlink()
        return draft
