"""Keeps a CPU run within its planned memory.

glibc does not return freed activations to the system, which can double the process's size.
`malloc_trim` returns them but costs time, so it is called only near the planned limit.
"""

import ctypes
import sys
from collections.abc import Callable

import psutil
from torch import nn

from ...machine import vram

_SLACK = 64 << 20  # bytes that may accumulate between trims if the plan was too small


def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def make_room() -> None:
    """Returns the memory of a model that is no longer used, before the next one is loaded."""
    vram.release_unused()
    if trim := _malloc_trim():
        trim(0)


def keep_within(network: nn.Module, planned: int) -> None:
    if (trim := _malloc_trim()) is None:
        return
    process, limit = psutil.Process(), planned - _SLACK

    def check(*_: object) -> None:
        nonlocal limit
        if process.memory_info().rss > limit:
            trim(0)
            limit = max(planned - _SLACK, process.memory_info().rss + _SLACK)

    for layer in network.modules():
        if "Norm" in type(layer).__name__:  # each half of a block begins with one
            layer.register_forward_pre_hook(check)
