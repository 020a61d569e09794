"""Temporary folders for what is unpacked from archives."""

import os
import re
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

_PREFIX = "solotron-unpacked-"
_ABANDONED_SECONDS = 24 * 3600


class Scratch:
    """A folder that lasts as long as this object."""

    def __init__(self) -> None:
        for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):  # what a killed run left
            with suppress(OSError):
                if old.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(old)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def as_packed(text: str) -> str:
    """Paths in a scratch folder lose that part, which means nothing to the user."""
    if _PREFIX not in text:
        return text
    start = re.escape(os.path.join(tempfile.gettempdir(), _PREFIX))
    return re.sub(rf"{start}\w+[\\/]", "", text)
