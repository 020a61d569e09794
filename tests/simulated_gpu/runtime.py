"""The functions of `torch.cuda`. All streams share one queue, so their order is not tested."""

import gc
import itertools
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_gpu.device import ILLEGAL_ADDRESS, Fault, gpu
from tests.simulated_gpu.memory import MIB, allocator, new_tensor

_STREAMS = 32  # torch deals so many out in turn, so two owners can get the same one
_numbers, _current = itertools.count(), threading.local()
_cublas_workspaces = {}  # by stream


class Stream:
    def __init__(self, device=None):
        self.cuda_stream = 1 + next(_numbers) % _STREAMS

    def wait_stream(self, other):
        gpu.check()


_DEFAULT_STREAM = Stream()
_DEFAULT_STREAM.cuda_stream = 0


def current_stream(device=None):
    return getattr(_current, "stream", _DEFAULT_STREAM)


@contextmanager
def using_stream(stream):
    previous, _current.stream = current_stream(), stream
    try:
        yield
    finally:
        _current.stream = previous


def cublas_workspace():
    """torch keeps one for each stream, and a graph that multiplies matrices holds its address."""
    stream = current_stream().cuda_stream
    if stream not in _cublas_workspaces:
        with gpu.counting_only():
            _cublas_workspaces[stream] = new_tensor((8 * MIB,), (1,), torch.uint8)
    return _cublas_workspaces[stream]


class Event:
    def __init__(self, enable_timing=False):
        self._number, self._time = 0, None

    def record(self):
        gpu.check()
        self._time = None
        self._number = gpu.enqueue(lambda: setattr(self, "_time", gpu.milliseconds))

    def synchronize(self):
        gpu.wait(self._number)

    def elapsed_time(self, later):
        if self._time is None or later._time is None:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return later._time - self._time


class Graph:
    """The same work on the same addresses, with Python's state frozen in."""

    stream = None

    def replay(self):
        """A graph holds addresses and not tensors, so it may find that they have been freed."""
        stale = [operation for block, operation in self.used.items() if not block()]

        def run(work=self.work, _kept=self.blocks):
            if stale:
                raise Fault(f"{ILLEGAL_ADDRESS} ({stale[0]} in a graph used freed memory)")
            for part in work:
                part()

        gpu.submit(run)

    def __del__(self):
        """Both effects are torch's own: pytorch#193402 and pytorch#161037."""
        if self.stream:
            _cublas_workspaces.pop(self.stream.cuda_stream, None)
            if gpu.capturing:
                gpu.capture.spoiled = True


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    if gpu.capture:
        raise RuntimeError("Only one capture may be underway at a time in the process.")
    gpu.wait()
    allocator.empty_cache()
    graph.pool, graph.stream, graph.thread = pool, stream, threading.current_thread()
    graph.work, graph.blocks, graph.used, graph.spoiled = [], [], {}, False
    allocator.graphs.add(graph)
    gpu.capture = graph
    try:
        with using_stream(stream):
            yield
    finally:
        gpu.capture = None
    if graph.spoiled:
        raise torch.AcceleratorError("CUDA error: operation failed due to an error during capture")


def properties(device=None):
    major, minor = gpu.capability
    return SimpleNamespace(
        name=f"simulated GPU {major}.{minor}",
        major=major,
        minor=minor,
        multi_processor_count=20 if major < 7 else 28,  # a GTX 1080's, and an RTX 3060's
        L2_cache_size=(2 if major < 7 else 3) * MIB,
        memory_clock_rate=5_005_000 if major < 7 else 7_501_000,  # kHz
        memory_bus_width=256 if major < 7 else 192,
        total_memory=allocator.total,
    )


def memory_info(device=None):
    gpu.check()
    return allocator.free, allocator.total


def empty_cache():
    if allocator.reserved > allocator.allocated:  # giving memory back waits for the GPU
        gpu.wait()
    allocator.empty_cache()


def _cap(fraction, device=None):
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    allocator.cap = None if fraction == 1 else int(fraction * allocator.total)


class _OnDevice(nullcontext):
    def __init__(self, device):
        super().__init__()


def install():
    functions = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: gpu.capability >= (8, 0),
        "is_current_stream_capturing": lambda: gpu.capturing,
        "device": _OnDevice,
        "device_of": _OnDevice,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties().name,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "manual_seed_all": lambda seed: None,  # the CPU's generator serves
        "synchronize": lambda device=None: gpu.wait(),
        "set_sync_debug_mode": lambda mode: setattr(gpu, "warns_of_waits", mode == "warn"),
        "Stream": Stream,
        "stream": using_stream,
        "current_stream": current_stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "mem_get_info": memory_info,
        "empty_cache": empty_cache,
        "set_per_process_memory_fraction": _cap,
        "memory_allocated": lambda device=None: allocator.allocated,
        "memory_reserved": lambda device=None: allocator.reserved,
        "max_memory_allocated": lambda device=None: allocator.peak_allocated,
        "max_memory_reserved": lambda device=None: allocator.peak_reserved,
        "reset_peak_memory_stats": lambda device=None: allocator.reset_peaks(),
        "memory_stats": lambda device=None: {"num_ooms": allocator.shortages},
    }
    vars(torch.cuda).update(functions)
    torch._C._cuda_getCurrentRawStream = lambda index: current_stream().cuda_stream
    torch._C._cuda_clearCublasWorkspaces = _cublas_workspaces.clear


def restart(capability):
    _cublas_workspaces.clear()
    if allocator.allocated:
        gc.collect()
    gpu.restart(capability)
    allocator.restart()
    torch.version.cuda = "12.6" if capability < (7, 5) else "13.0"
