"""The fused backend's interface to a GPU. This is the only file that calls the CUDA driver."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from . import store
from .kernels import Launch, Source
from .nvrtc import Compiler
from .recorder import CudaRecorder, Recorder

Argument = Tensor | int | float | None
_OUT_OF_MEMORY = 2  # the driver's code
# CUlaunchConfig: the grid's and the block's sizes, shared memory, the stream, and the attributes.
LAUNCH_CONFIG = struct.Struct("7I P P I 4x")
# A CUlaunchAttribute that turns PROGRAMMATIC_STREAM_SERIALIZATION (6) on.
_START_EARLY = (c_int64 * 9)(6, 1)
_FIRST_DRIVER_TO_CAPTURE_IT = 12030  # CUDA 12.3


def driver_name(platform: str = sys.platform) -> str:
    return "nvcuda.dll" if platform == "win32" else "libcuda.so.1"


def packed(arguments: tuple[Argument, ...]) -> "ctypes.Array[c_int64]":
    """Packs a kernel's arguments: a pointer to each, then the values in 8-byte cells."""
    count = len(arguments)
    cells = (c_int64 * (2 * count))()
    first = ctypes.addressof(cells) + 8 * count
    pointers = range(first, first + 8 * count, 8)
    struct.pack_into(f"{2 * count}q", cells, 0, *pointers, *map(_bits, arguments))
    return cells


def _bits(argument: Argument) -> int:
    if argument is None or isinstance(argument, int):
        return argument or 0
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument.data_ptr()


class CudaGpu:
    """One GPU. Use it inside `active()`; its work is queued on torch's current stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, properties = device, torch.cuda.get_device_properties(device)
        self.processors: int = properties.multi_processor_count
        self.l2_bytes: int = properties.L2_cache_size
        self._architecture = f"sm_{properties.major}{properties.minor}"
        self._compiler = Compiler(torch.version.cuda or "")
        self.identity = (
            f"{properties.name}, NVRTC {self._compiler.version}, torch {torch.__version__}"
        )
        self._driver: Any = ctypes.CDLL(driver_name())
        self._check(self._driver.cuDriverGetVersion(byref(version := c_int())))
        self._starts_early = properties.major >= 9 and version.value >= _FIRST_DRIVER_TO_CAPTURE_IT
        self._cubins: dict[Source, bytes] = {}
        self._kernels: dict[tuple[Source, str], Launch] = {}

    def _check(self, code: int) -> None:
        if code == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("the driver is out of memory")
        if code:
            self._driver.cuGetErrorName(code, byref(name := c_char_p()))
            raise RuntimeError(f"the driver gave {(name.value or b'error').decode()} ({code})")

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def compile(self, sources: Iterable[Source]) -> None:
        """Compiles the sources in parallel, so that `kernel` need not compile them one by one."""
        missing = set(sources) - self._cubins.keys()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._cubins |= zip(missing, pool.map(self._cubin, missing))

    def _cubin(self, source: Source) -> bytes:
        text, compiler, architecture = source.text(), self._compiler, self._architecture
        key = f"{compiler.version} {architecture}\n{text}"
        return store.remembered(key, lambda: compiler.compile(text, architecture)[0])

    def kernel(self, source: Source, name: str) -> Launch:
        if (launch := self._kernels.get((source, name))) is None:
            self.compile([source])
            torch.zeros(1, device=self.device)  # makes torch's CUDA context current here
            module, function = c_void_p(), c_void_p()
            self._check(self._driver.cuModuleLoadData(byref(module), self._cubins[source]))
            self._check(self._driver.cuModuleGetFunction(byref(function), module, name.encode()))
            launch = self._kernels[source, name] = partial(self._launch, function)
        return launch

    def _launch(
        self,
        function: c_void_p,
        blocks: int,
        threads: int,
        *arguments: Argument,
        shared: int = 0,
        early: bool = False,
    ) -> None:
        """Only a kernel that calls `wait_for_earlier_kernels` may be launched `early`."""
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)  # makes no Stream object
        attributes = ctypes.addressof(_START_EARLY), early and self._starts_early
        config = LAUNCH_CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared, stream, *attributes)
        self._check(self._driver.cuLaunchKernelEx(config, function, packed(arguments), None))

    def multiply(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        """Computes `x @ matrix` with cuBLAS. `out` is float32 whatever the inputs' type."""
        if x.dtype == torch.float32:
            torch.mm(x, matrix, out=out)
        else:
            torch.mm(x, matrix, torch.float32, out=out)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def on_host(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns zeros in pinned host memory, which kernels can read and write."""
        return torch.zeros(shape, dtype=dtype, pin_memory=True)

    def recorder(self) -> Recorder:
        return CudaRecorder(self.device)

    def mark(self) -> Callable[[], None]:
        """Records a CUDA event, and returns a function that waits for the work queued before it."""
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    def seconds(
        self, works: list[Callable[[], Tensor]], before: Callable[[], object], rounds: int
    ) -> list[list[float]]:
        """Captures each of `works` as a CUDA graph, and returns its GPU time in each round.

        The graphs take turns, so that a change in the GPU's clock or load affects them alike.
        `before` is queued ahead of each replay and is not timed.
        """
        replays = list(map(self.recorder(), works))
        spans: list[list[tuple[Any, Any]]] = [[] for _ in works]
        for _ in range(rounds):
            for replay, own in zip(replays, spans):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                before()
                start.record()
                replay()
                end.record()
                own.append((start, end))
        self.mark()()
        return [[start.elapsed_time(end) / 1000 for start, end in own] for own in spans]


@cache
def gpu_of(device: torch.device) -> CudaGpu:
    """Returns the device's one `CudaGpu`, so that all models share the loaded kernels."""
    return CudaGpu(device)
