"""How much RAM this process can still take. It needs no torch."""

from pathlib import Path

import psutil

from . import windows

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    if (commit := windows.free_commit()) is not None:  # with no page file, it is below the free RAM
        return min(free, commit)
    try:
        return min(free, _free_in_container())
    except (OSError, ValueError, KeyError):  # there is no container, or it has no limit
        return free


def _free_in_container() -> int:
    """Cached files count as free, since Linux drops them before it enforces the limit."""
    limit = int((_CGROUP / "memory.max").read_text(encoding="ascii"))
    used = dict(map(str.split, (_CGROUP / "memory.stat").read_text(encoding="ascii").splitlines()))
    return max(0, limit - int(used["anon"]))


def free_with_swap() -> int:
    """On Windows psutil reads the swap from performance counters, which may be switched off."""
    if (commit := windows.free_commit()) is not None:
        return commit
    try:
        return free_memory() + psutil.swap_memory().free
    except (OSError, RuntimeError):
        return free_memory()
