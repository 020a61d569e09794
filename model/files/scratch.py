"""Temporary folders for what is unpacked from archives."""

import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mpu_compat.messages import Message

_PREFIX, _LOCK = "solotron-unpacked-", ".lock"
_ABANDONED_SECONDS = 24 * 3600


class Scratch:
    """A temporary folder that is deleted with this object.

    A lock file tells other processes that the folder is still in use.
    """

    def __init__(self) -> None:
        from filelock import FileLock  # it is slow to import, and every command imports this file

        for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):  # left by killed processes
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    with FileLock(old / _LOCK, timeout=0):  # a Timeout is an OSError
                        pass
                    shutil.rmtree(old)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = FileLock(self.path / _LOCK, thread_local=False)
        lock.acquire()
        weakref.finalize(self, _remove, self.path, lock.release)


def _remove(folder: Path, unlock: Callable[[], None]) -> None:
    unlock()
    shutil.rmtree(folder, ignore_errors=True)


def as_packed(text: str) -> str:
    """Removes the temporary folder from any paths in `text`, since it means nothing to the user."""
    if _PREFIX not in text:
        return text
    if isinstance(text, Message) and text.arguments:
        return Message(text.template, *map(_argument_as_packed, text.arguments))
    start = re.escape(os.path.join(tempfile.gettempdir(), _PREFIX))
    return re.sub(rf"{start}\w+[\\/]", "", text)


def _argument_as_packed(argument: object) -> object:
    return as_packed(str(argument)) if _PREFIX in str(argument) else argument
