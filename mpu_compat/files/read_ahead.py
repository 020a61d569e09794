"""Reading a safetensors file's tensors on the core that is idle while torch is imported.

This is only a head start: whatever is wrong with the file is left for the real reader to report.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from mpu_compat.files.safetensors_index import read_index

_MAX_BYTES = 1 << 30
_MAX_HEADER_BYTES = 1 << 20

_readers: dict[str, threading.Thread] = {}
_pieces: dict[tuple[str, int, int], mmap.mmap] = {}  # by path, start and size


def fresh_pages(size: int, huge: bool) -> mmap.mmap:
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux" and huge:
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _read(path: str, unwanted: threading.Event) -> None:
    with suppress(Exception), open(path, "rb") as file:
        total = os.fstat(file.fileno()).st_size
        # Read ahead only if memory is plentiful, or the automatic choice of precision could change.
        if total > min(_MAX_BYTES, psutil.virtual_memory().available // 6):
            return
        header, _ = read_index(file, _MAX_HEADER_BYTES)
        for size in (end - at for at, end in sorted(e["data_offsets"] for e in header.values())):
            start = file.tell()
            if unwanted.is_set() or start + size > total:
                return
            if not size:
                continue
            pages = fresh_pages(size, huge=True)
            # Touch the pages first: page faults inside the read call would block the import's mmap
            # calls.
            ctypes.memset((ctypes.c_char * size).from_buffer(pages), 0, size)
            if file.readinto(pages) == size:
                _pieces[path, start, size] = pages


@contextmanager
def reading(file: Path) -> Iterator[None]:
    path, unwanted = os.path.abspath(file), threading.Event()
    _readers[path] = threading.Thread(target=_read, args=(path, unwanted), daemon=True)
    _readers[path].start()
    try:
        yield
    finally:
        unwanted.set()
        _readers.pop(path).join()
        _pieces.clear()


def take(file: Path, start: int, size: int) -> mmap.mmap | None:
    """Returns this range of the file if it was read ahead, else None. The caller then owns it."""
    if reader := _readers.get(str(file)):
        reader.join()
    return _pieces.pop((str(file), start, size), None)
