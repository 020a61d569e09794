"""Compiling with numba's cache, which by itself would run whatever bytes its files hold."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit

_HEADER = b"solotron cpu kernels 1\n"


def compile_cached(function: Callable[..., None], signature: str, **options: Any) -> Any:
    """Files that differ from their checksum are discarded, and made again."""
    try:
        folder = Path(njit(cache=True)(function).stats.cache_path)
        checksum_file = folder / "kernels.sha256"
        stored = checksum_file.read_bytes() if checksum_file.exists() else b""
        if stored != _checksum(folder):
            for file in _cached_files(folder):
                file.unlink(missing_ok=True)
        compiled = njit(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # there is nowhere to keep them
        return njit(signature, **options)(function)
    with suppress(OSError):
        if stored != (checksum := _checksum(folder)):
            checksum_file.write_bytes(checksum)
    return compiled


def _cached_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.nb[ci]"))


def _checksum(folder: Path) -> bytes:
    contents = b"".join(file.read_bytes() for file in _cached_files(folder))
    return _HEADER + hashlib.sha256(contents).digest()
