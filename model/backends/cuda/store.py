"""The disk cache of compiled kernels, autotuning results and crash records.

A file's name is a hash of everything that its contents depend on, and the file begins with a
version and a checksum. A file that is damaged or cannot be written counts as a cache miss.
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


def _path(key: str) -> Path:
    return folder() / hashlib.sha256(key.encode()).hexdigest()[:32]


def read(key: str) -> bytes | None:
    with suppress(OSError):
        stored = _path(key).read_bytes()
        contents = stored[len(_sealed("", b"")) :]
        if stored == _sealed(key, contents):
            return contents
    return None


def write(key: str, contents: bytes) -> None:
    path = _path(key)
    fresh = path.with_suffix(f".{secrets.token_hex(4)}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            fresh.write_bytes(_sealed(key, contents))
            fresh.replace(path)
        finally:
            fresh.unlink(missing_ok=True)


def remove(key: str) -> None:
    with suppress(OSError):
        _path(key).unlink()


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    if (contents := read(key)) is None:
        write(key, contents := make())
    return contents
