"""Compiled kernels and the outcomes of timings, kept between runs.

A file is named after all that its contents depend on, and begins with a version and their checksum.
One that is damaged, or cannot be written, only costs the time to make it again.
"""

import hashlib
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

_HEADER = b"solotron kernels 1\n"


def folder() -> Path:
    home = os.getenv("SOLOTRON_HOME") or platformdirs.user_cache_dir("solotron", appauthor=False)
    return Path(home, "kernels")


def _sealed(key: str, contents: bytes) -> bytes:
    return _HEADER + hashlib.sha256(key.encode() + contents).digest() + contents


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    path = folder() / hashlib.sha256(key.encode()).hexdigest()[:32]
    with suppress(OSError):
        stored = path.read_bytes()
        contents = stored[len(_sealed("", b"")) :]
        if stored == _sealed(key, contents):
            return contents
    contents, fresh = make(), path.with_suffix(f".{secrets.token_hex(4)}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            fresh.write_bytes(_sealed(key, contents))
            fresh.replace(path)
        finally:
            fresh.unlink(missing_ok=True)
    return contents
