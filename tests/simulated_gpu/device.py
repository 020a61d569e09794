"""The GPU's queue of work. Nothing in it runs until the host waits, so a missing wait shows."""

import threading
import warnings
from collections import deque
from contextlib import contextmanager

import torch

ILLEGAL_ADDRESS = "an illegal memory access was encountered"


class Fault(Exception):
    """Raised by queued work. As on a real GPU, the CUDA context is of no use afterwards."""


class Gpu:
    def __init__(self):
        self.lock = threading.RLock()
        self._queue, self._running = deque(), False
        self._submitted = self._finished = 0
        self.restart((8, 6))

    def restart(self, capability):
        self._queue.clear()
        self._finished = self._submitted
        self.capability, self.fault = capability, None
        self.capture = None  # the graph that is being captured
        self.computes = True  # if not, only memory is counted, so any size of model is quick
        self.warns_of_waits = False
        self.milliseconds = 0.0  # the clock that events read
        self.history = None  # if it is a list, it gets the name and addresses of all work that runs

    @property
    def capturing(self):
        return self.capture is not None and self.capture.thread is threading.current_thread()

    @property
    def idle(self):
        """Whether work that only touches VRAM may as well run at once."""
        return not (self._queue or self._running or self.capturing)

    def check(self):
        if self.fault:
            raise torch.AcceleratorError(f"CUDA error: {self.fault}")

    def submit(self, work):
        """Adds it to the graph that this thread is capturing, or else to the queue."""
        self.check()
        if self.capturing:
            self.capture.work.append(work)
        else:
            self.enqueue(work)

    def enqueue(self, work):
        """Returns the number to give to `wait`, for this work and all before it."""
        with self.lock:
            self._queue.append(work)
            self._submitted += 1
            return self._submitted

    def wait(self, until=None):
        if self.capturing:
            raise torch.AcceleratorError("CUDA error: operation not permitted when capturing")
        if until is None and self.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        with self.lock, torch.inference_mode():
            while self._queue and (until is None or self._finished < until):
                self._finished += 1
                self._run(self._queue.popleft())
        self.check()

    def _run(self, work):
        self._running = True
        try:
            if not self.fault:
                work()
        except Fault as fault:
            self.fault = str(fault)
        finally:
            self._running = False

    def note(self, name, addresses, milliseconds):
        self.milliseconds += milliseconds
        if self.history is not None:
            self.history.append((name, addresses))

    @contextmanager
    def counting_only(self):
        """Work that is submitted meanwhile leaves out its floating-point arithmetic."""
        computed, self.computes = self.computes, False
        try:
            yield
        finally:
            self.computes = computed


gpu = Gpu()
