"""Keeping a lean run on the CPU as small as it was planned to be.

glibc keeps the holes that freed activations leave, and with checkpointing they can double the
process. Handing them back costs time, so that is done only past the plan.
"""

import ctypes
import sys

import psutil
from torch import nn

_SLACK = 64 << 20  # if the plan was too small, what may gather before the next try


def keep_within(network: nn.Module, planned: int) -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if trim is None:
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
