"""The threads that run the CPU kernels.

Helpers stay in compiled code between jobs that follow closely, so handing one over needs neither
the interpreter's lock nor a system call. Nobody waits for a helper that has not come.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from . import kernels

Table = NDArray[np.int64]
_MAX_THREADS = 16
_MIN_SHARED_WORK = 100_000  # multiplications

_lock = threading.Lock()
_mailbox: Table = np.zeros(2, np.int64)
_posted: list[Table] = []  # kept alive while a late helper may still look at one
_alarms: list[threading.Event] = []
_taken_from_torch = ContextVar("threads taken from torch", default=0)


def _help(me: int, alarm: threading.Event) -> None:
    while alarm.wait():
        kernels.run(_mailbox, _mailbox, me)
        alarm.clear()


def run(program: Table, places: Table, work: int, scratch_floats: int) -> None:
    """Use as many threads as torch would. `work` is about how many multiplications there are."""
    threads = min(_taken_from_torch.get() or torch.get_num_threads(), _MAX_THREADS)
    if threads == 1 or work < _MIN_SHARED_WORK:
        kernels.run(_mailbox, kernels.new_job(program, places, 1, scratch_floats), 0)
        return
    with _lock:
        while len(_alarms) < threads - 1:
            _alarms.append(threading.Event())
            arguments = (len(_alarms), _alarms[-1])
            threading.Thread(target=_help, args=arguments, name="kernels", daemon=True).start()
        for alarm in _alarms[: threads - 1]:
            if not alarm.is_set():
                alarm.set()
        if not _mailbox[1]:
            _posted[:] = [job for job in _posted if job.ctypes.data == _mailbox[0]]
        _posted.append(kernels.new_job(program, places, threads, scratch_floats))
        kernels.run(_mailbox, _posted[-1], 0)


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def taking_all_cores() -> Iterator[None]:
    """Keep torch to one thread, or its idle ones would spin against the helpers.

    `torch.set_num_threads` would do it too, but starts a new pool of threads at every call.
    """
    mark = _taken_from_torch.set(torch.get_num_threads())
    try:
        with _openmp().limit(limits=1):
            yield
    finally:
        _taken_from_torch.reset(mark)
