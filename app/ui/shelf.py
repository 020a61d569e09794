"""A folder of drafts or chats, one JSON file each. An id is a file's stem, and outlasts a rename.

Nothing here replaces, renames or deletes text that the requesting tab has not seen.
"""

import hashlib
import re
import time
from abc import abstractmethod
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from filelock import FileLock
from pydantic import BaseModel, Field

from app.ui.storage import damaged, home, read_stored
from model import ModelError
from model.errors import reason_of
from model.files.paths import free_name
from model.files.whole_files import put_in_place, save_json
from model.machine.windows import as_in_explorer
from mpu_compat.messages import Message

MAX_NAME = 200
_NEW_ID = re.compile(r"[\w-]{0,60}[0-9a-f]{10}")


class Behind(ModelError):
    """Another tab has changed the item since the requesting one last saw it."""


class Unusable(ModelError):
    """The folder cannot be used for now. The page keeps its changes, and sends them again."""


class Item(BaseModel):
    id: str = ""  # a draft's save of format 1 has none, and goes by its name
    name: str = Field(min_length=1, max_length=MAX_NAME)
    revision: int = 0  # in a save, the revision that the writer last saw; 0 for a new item
    writer: str = Field("", max_length=64)  # one opening of the item in one tab
    sequence: int = 0  # counts that writer's saves, which may arrive twice or out of order

    @abstractmethod
    def content(self) -> Any:
        """Returns all that would be lost if another writer replaced this item."""

    @abstractmethod
    def beginning(self) -> str:
        """Returns the first words, for a list. Raises ValueError if the item is damaged."""

    @abstractmethod
    def check_length(self) -> None: ...


class Entry(NamedTuple):
    """An item in a list."""

    id: str
    name: str
    revision: int = 0
    beginning: str = ""
    unreadable: bool = False


class Refusals(NamedTuple):
    gone: Message
    behind: Message
    name_taken: Message  # it is given the name as its argument


def free_title(wanted: str, taken: Container[str]) -> str:
    """Numbers a name that is taken, and shortens it so that the number fits."""
    return free_name(wanted, taken.__contains__, f"{{:.{MAX_NAME - 10}}} ({{}})")


Kind = TypeVar("Kind", bound=Item)


def _files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in folder.glob("*.json")}


def _derived_id(name: str, key: str) -> str:
    """Returns a file name for an item, made of its name and a digest of `key`.

    The digest separates names that Windows would treat as equal, or as a device such as CON.
    """
    readable = re.sub(r"\W+", "-", name).strip("-")[:40]
    return f"{readable}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:10]}"


@lru_cache(maxsize=4096)
def _entry(shelf: "Shelf[Any]", path: Path, changed: tuple[int, ...]) -> Entry:
    try:
        item = shelf.read(path)
    except ModelError:
        return Entry(path.stem, path.name, unreadable=True)
    return Entry(item.id, item.name, item.revision, item.beginning())


@dataclass(frozen=True)
class Shelf(Generic[Kind]):
    kind: type[Kind]
    format: int
    folder_name: str
    deleted_name: str  # of the folder inside it that keeps the deleted items
    refusals: Refusals

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        """Yields the folder under a file lock, since two servers may share it."""
        folder = home() / self.folder_name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock", timeout=10):
                yield folder
        except OSError as error:
            shown, cause = as_in_explorer(folder), reason_of(error)
            raise Unusable(
                Message("Cannot use {}: {}. Download the text to keep it.", shown, cause)
            ) from None

    def _existing(self, folder: Path, item_id: str) -> Path:
        if not (path := _files(folder).get(item_id)):
            raise ModelError(self.refusals.gone)
        return path

    def read(self, path: Path) -> Kind:
        stored = read_stored(path, self.format)
        with suppress(ValueError):
            item = self.kind(**stored | {"id": path.stem})
            item.beginning()
            return item
        raise damaged(path)

    def _write(self, path: Path, item: Kind) -> None:
        fields = {name: value for name, value in item if name != "id"}
        save_json(path, {"format": self.format, **fields}, indent=None)

    def _entries(self, folder: Path) -> list[Entry]:
        stamps = {path: path.stat() for path in folder.glob("*.json") if path.is_file()}
        latest_first = sorted(stamps.items(), key=lambda pair: -pair[1].st_mtime_ns)
        return [
            _entry(self, path, (s.st_mtime_ns, s.st_size, s.st_ino)) for path, s in latest_first
        ]

    def _free_name(self, folder: Path, name: str) -> str:
        return free_title(name, {entry.name for entry in self._entries(folder)})

    def listed(self) -> list[Entry]:
        """Returns the items, most recently changed first."""
        with self._folder() as folder:
            return self._entries(folder)

    def deleted(self) -> list[Entry]:
        """Returns the deleted items, most recently deleted first."""
        with self._folder() as folder:
            entries = self._entries(folder / self.deleted_name)
        return sorted(entries, key=lambda entry: entry.id.rpartition("-")[2], reverse=True)

    def load(self, item_id: str) -> Kind:
        with self._folder() as folder:
            return self.read(self._existing(folder, item_id))

    def save(self, item: Kind) -> Kind:
        """Stores an item and returns it. If another writer changed it first, a copy is stored."""
        item.check_length()
        item_id = item.id or _derived_id(item.name, item.name)
        with self._folder() as folder:
            files = _files(folder)
            while item_id in files:
                if (old := self._replaceable(files[item_id], item)) is None:
                    # The id is deterministic, so a writer that retries after a lost reply finds
                    # its copy.
                    item_id = _derived_id(item.name, f"{item_id} {item.writer}")
                elif old.writer == item.writer and old.sequence >= item.sequence:
                    return old
                else:
                    return self._store(files[item_id], item, old.name, old.revision)
            if not _NEW_ID.fullmatch(item_id):
                item_id = _derived_id(item.name, item_id)
                if item_id in files:
                    item_id = _derived_id(item.name, str(time.time_ns()))
            name = self._free_name(folder, item.name)
            return self._store(folder / f"{item_id}.json", item, name, 0)

    def _replaceable(self, path: Path, item: Kind) -> Kind | None:
        """Returns the stored item if the writer of `item` has seen all of it, else None."""
        try:
            old = self.read(path)
        except ModelError:
            return None
        seen = item.revision and (old.revision == item.revision or old.content() == item.content())
        return old if seen or old.writer == item.writer else None

    def _store(self, path: Path, item: Kind, name: str, last_revision: int) -> Kind:
        # Revisions come from the clock, so an item that is deleted and made again gets a new one.
        revision = max(last_revision + 1, time.time_ns() // 1_000_000)
        stored = item.model_copy(update={"id": path.stem, "name": name, "revision": revision})
        self._write(path, stored)
        return stored

    def _as_seen(self, path: Path, revision: int) -> Kind:
        if (item := self.read(path)).revision != revision:
            raise Behind(self.refusals.behind)
        return item

    def rename(self, item_id: str, revision: int, name: str) -> Kind:
        """Renames an item. Its revision stays, so a tab that is editing it is not disturbed."""
        with self._folder() as folder:
            item = self._as_seen(path := self._existing(folder, item_id), revision)
            if name != item.name:
                if self._free_name(folder, name) != name:
                    raise ModelError(Message(self.refusals.name_taken.template, repr(name)))
                item.name = name
                self._write(path, item)
            return item

    def delete(self, item_id: str, revision: int) -> str:
        """Moves an item to the deleted ones, and returns the id to restore it by."""
        with self._folder() as folder:
            self._as_seen(path := self._existing(folder, item_id), revision)
            (deleted := folder / self.deleted_name).mkdir(exist_ok=True)
            put_in_place(path, kept := deleted / f"{path.stem}-{time.time_ns()}.json")
            return kept.stem

    def restore(self, deleted_id: str, revision: int) -> Kind:
        """Restores a deleted item under its old id and name, unless those have been taken since."""
        with self._folder() as folder:
            kept = self._existing(folder / self.deleted_name, deleted_id)
            item = self._as_seen(kept, revision)
            item.id = deleted_id.rpartition("-")[0]
            if not item.id or item.id in _files(folder):
                item.id = _derived_id(item.name, f"{deleted_id} {time.time_ns()}")
            item.name = self._free_name(folder, item.name)
            self._write(folder / f"{item.id}.json", item)
            kept.unlink()
            return item
