"""What a long job must ask of Windows. On other systems these functions do nothing.

Standard library only: the launcher uses this before anything is installed.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_KEEP_STATE, _SYSTEM_REQUIRED = 0x80000000, 1  # ES_CONTINUOUS, ES_SYSTEM_REQUIRED
_POWER_THROTTLING, _EXECUTION_SPEED = 4, 1
_THIS_PROCESS = ctypes.c_void_p(-1)

kernel32: Any = None
if sys.platform == "win32":
    kernel32 = ctypes.WinDLL("kernel32")


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX, whose page-file fields really describe the commit limit."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("free_physical", ctypes.c_uint64),
        ("commit_limit", ctypes.c_uint64),
        ("free_commit", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


@contextmanager
def staying_awake() -> Iterator[None]:
    """Keeps the computer from going to sleep inside the block. The screen may still turn off."""
    if kernel32 is None:
        yield
        return
    set_state = kernel32.SetThreadExecutionState
    previous = set_state(ctypes.c_uint32(_KEEP_STATE | _SYSTEM_REQUIRED))
    try:
        yield
    finally:
        set_state(ctypes.c_uint32(_KEEP_STATE | previous))


def keep_full_speed() -> None:
    """Opts out of the power throttling that slows a process whose window is in the background."""
    if ask := getattr(kernel32, "SetProcessInformation", None):
        state = (ctypes.c_uint32 * 3)(1, _EXECUTION_SPEED, 0)  # version, control mask, state mask
        ask(_THIS_PROCESS, _POWER_THROTTLING, state, ctypes.sizeof(state))


def free_commit() -> int | None:
    """Returns how many more bytes Windows can commit, in RAM and the page file together."""
    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    if kernel32 is None or not kernel32.GlobalMemoryStatusEx(ctypes.pointer(status)):
        return None
    return int(status.free_commit)


def as_in_explorer(path: Path) -> Path:
    """Returns where a file or folder really is.

    The Microsoft Store's Python keeps what it writes under AppData in a folder of its own, and
    other programs do not find it by the path that was used to write it.
    """
    return path if kernel32 is None else Path(os.path.realpath(path))
