"""Named drafts, one JSON file each. A save never replaces text that its writer has not seen."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, Field, SkipValidation

from app.ui.storage import home
from model import ModelError
from model.whole_files import save_json

FORMAT = 1
MAX_CHARACTERS = 5_000_000


class Draft(BaseModel):
    name: str = Field(min_length=1, max_length=200)
    text: SkipValidation[str]  # pydantic would refuse half a surrogate pair, and lose the rest
    settings: dict[str, Any] = {}
    revision: int = 0  # in a save: the one that the writer opened, or 0 for a new draft
    writer: str = Field("", max_length=64)  # one opening of the draft in one tab
    sequence: int = 0  # counts that writer's saves, which may arrive out of order


@contextmanager
def _folder() -> Iterator[Path]:
    """Locked, since two servers may share it."""
    folder = home() / "drafts"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=10):
            yield folder
    except OSError as error:
        raise ModelError(f"Cannot use {folder}: {error}. Download the text to keep it.") from None


def _path(folder: Path, name: str) -> Path:
    """The digest keeps apart names that Windows would take for one, or for a device."""
    readable = re.sub(r"\W+", "-", name).strip("-")[:40]
    return folder / f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:10]}.json"


def _read(path: Path) -> Draft:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ModelError(f"{path.name} was saved by a newer Solotron. Update to open it.")
        if not isinstance(stored["text"], str):
            raise TypeError
        return Draft(**stored)
    except (ValueError, TypeError, KeyError):
        raise ModelError(f"{path} is damaged. It is left as it is; open it in an editor.") from None


def names() -> list[str]:
    """The latest first."""
    found = []
    with _folder() as folder:
        for path in sorted(folder.glob("*.json"), key=lambda path: -path.stat().st_mtime_ns):
            with suppress(ValueError, TypeError, KeyError):
                found.append(str(json.loads(path.read_bytes())["name"]))
    return list(dict.fromkeys(found))


def load(name: str) -> Draft:
    with _folder() as folder:
        if not (path := _path(folder, name)).is_file():
            raise ModelError(f"There is no draft called {name!r}.")
        return _read(path)


def save(draft: Draft) -> Draft:
    """Returns the draft as stored: under a numbered name, if another writer got there first."""
    if not isinstance(draft.text, str) or len(draft.text) > MAX_CHARACTERS:
        raise ModelError(f"A draft holds {MAX_CHARACTERS:,} characters at most. Download this one.")
    stem = re.sub(r" \(\d+\)$", "", draft.name)[:190]
    with _folder() as folder:
        for number in count(1):
            name = draft.name if number == 1 else f"{stem} ({number})"
            path, revision = _path(folder, name), 0
            if path.exists():
                try:
                    old = _read(path)
                except ModelError:
                    continue
                own = old.writer == draft.writer
                if own and old.sequence >= draft.sequence:
                    return old
                seen = (
                    number == 1
                    and draft.revision
                    and (old.revision == draft.revision or old.text == draft.text)
                )
                if not (own or seen):
                    continue
                revision = old.revision
            # From the clock, so that a draft deleted and made again cannot pass for the old one.
            revision = max(revision + 1, time.time_ns() // 1_000_000)
            stored = draft.model_copy(update={"name": name, "revision": revision})
            save_json(path, {"format": FORMAT, **dict(stored)})
            return stored
    raise AssertionError


def discard(name: str) -> None:
    """Into a folder of its own, from where it can be fetched back by hand."""
    with _folder() as folder:
        if (path := _path(folder, name)).exists():
            (folder / "deleted").mkdir(exist_ok=True)
            path.replace(folder / "deleted" / f"{path.stem}-{time.time_ns()}.json")
