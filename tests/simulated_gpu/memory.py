"""VRAM, and a model of how torch's caching allocator reserves it.

Every allocation has addresses of its own, which are never used again. It begins full of NaN,
between two guards, and its pages are locked once it is freed. So a read of what was never written,
a write past the end and a use after free all show.
"""

import ctypes
import mmap
import weakref
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

import torch

from tests.simulated_gpu.building import library
from tests.simulated_gpu.device import ILLEGAL_ADDRESS, gpu

MIB, GIB = 1 << 20, 1 << 30
_ADDRESSES = 1 << 42
_GUARD = b"\xff" * 512  # these bytes are NaN in every floating-point type
_NO_RESERVE = 0x4000

_range = mmap.mmap(-1, _ADDRESSES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
_FIRST = ctypes.addressof(ctypes.c_char.from_buffer(_range))
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_protect(_FIRST, _ADDRESSES, 0)


@cache
def hooks():
    home = Path(torch.__file__).parent
    source = f"// torch {torch.__version__}\n"
    source += Path(__file__).with_name("hooks.cpp").read_text(encoding="utf-8")
    linking = f"-L{home}/lib", "-lc10", "-ltorch_cpu"
    built = library(source, ("-std=c++20", f"-I{home}/include"), linking)
    built.label_as_cuda.argtypes = built.is_pinned.argtypes = [ctypes.c_void_p]
    built.is_pinned.restype = ctypes.c_bool
    return built


def reachable(address):
    """Whether a kernel may be given this pointer."""
    return _FIRST <= address < _FIRST + _ADDRESSES or hooks().is_pinned(address)


def _rounded(size, step):
    return -(-size // step) * step


class Block:
    """The bytes of one allocation. They last while a tensor or a graph's pool holds them."""

    live: ClassVar = weakref.WeakValueDictionary()  # by address
    _next = 64 * GIB  # far from the ends of the range, so that a wild index stays in it

    def __init__(self, size):
        first, length = Block._next, _rounded(size + 2 * len(_GUARD), mmap.PAGESIZE)
        Block._next += length + mmap.PAGESIZE
        assert _protect(_FIRST + first, length, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        self.address = _FIRST + first + len(_GUARD)
        guards = (first, first + len(_GUARD) + size) if gpu.computes else ()
        if guards:
            ctypes.memset(_FIRST + first, 0xFF, size + 2 * len(_GUARD))
        Block.live[self.address] = self
        weakref.finalize(self, _free, first, length, guards).atexit = False


def _free(first, length, guards):
    def release():
        if any(_range[at : at + len(_GUARD)] != _GUARD for at in guards):
            gpu.fault = f"{ILLEGAL_ADDRESS} (a write outside a buffer)"
        _range.madvise(mmap.MADV_DONTNEED, first, length)
        _protect(_FIRST + first, length, 0)

    with gpu.lock:  # work that was queued before the free may still use it
        release() if gpu.idle else gpu.enqueue(release)


@dataclass(eq=False)
class Segment:
    """What the allocator took from the driver at once. Gaps within one are not modelled."""

    size: int
    pool: object  # of graphs, or None
    used: int = 0


class Allocator:
    def __init__(self):
        self.graphs = weakref.WeakSet()  # each keeps its pool reserved
        self._segments = []
        self.allocated = self.reserved = 0
        self.restart()

    def restart(self):
        self.total, self.others = 8 * GIB, GIB  # the GPU's VRAM, and other programs' share of it
        self.spills = False  # as on Windows, where a full GPU borrows RAM instead of failing
        self.cap, self.shortages = None, 0
        self.empty_cache()
        self.reset_peaks()

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    @property
    def free(self):
        return max(0, self.total - self.others - self.reserved)

    def leave_free(self, size):
        """Other programs take the rest."""
        self.total = max(self.total, self.reserved + size)
        self.others = self.total - self.reserved - size

    def empty_cache(self):
        with gpu.lock:
            pools = {graph.pool for graph in self.graphs}
            self._segments = [s for s in self._segments if s.used or s.pool in pools]
            self.reserved = sum(segment.size for segment in self._segments)

    def take(self, size, owner):
        """Counts `size` bytes for as long as `owner` lives."""
        size, pool = _rounded(size, 512), gpu.capture.pool if gpu.capturing else None
        fitting = [
            segment
            for segment in self._segments
            if segment.size - segment.used >= size
            and segment.pool == pool
            and (segment.size == 2 * MIB) == (size <= MIB)
        ]
        segment = min(fitting, key=lambda s: s.size - s.used, default=None)
        segment = segment or self._reserve(size, pool)
        self._count(segment, size)
        weakref.finalize(owner, self._count, segment, -size).atexit = False

    def _count(self, segment, size):
        with gpu.lock:
            segment.used += size
            self.allocated += size
            self.peak_allocated = max(self.peak_allocated, self.allocated)

    def _reserve(self, size, pool):
        size = 20 * MIB if MIB < size < 10 * MIB else _rounded(size, 2 * MIB)
        if not self._fits(size) and not gpu.capturing:
            self.empty_cache()
        if not self._fits(size):
            self.shortages += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._segments.append(Segment(size, pool))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._segments[-1]

    def _fits(self, size):
        capped = self.cap is not None and self.reserved + size > self.cap
        return not capped and (self.spills or size <= self.free)


allocator = Allocator()


class _Allocation(ctypes.Array):
    """What a tensor's storage holds on to."""

    _type_, _length_ = ctypes.c_char, _ADDRESSES


def new_tensor(shape, strides, dtype):
    count = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides)) if all(shape) else 0
    with gpu.lock:
        gpu.check()
        block = Block(count * dtype.itemsize)
        allocation = _Allocation.from_address(block.address)
        allocation.block = block
        if count:
            allocator.take(count * dtype.itemsize, allocation)
        if gpu.capturing:
            gpu.capture.blocks.append(block)
    tensor = torch.frombuffer(allocation, dtype=dtype, count=max(1, count))
    hooks().label_as_cuda(tensor.as_strided_(shape, strides)._cdata)
    return tensor


@cache
def _all_as(dtype):
    with torch.inference_mode(False):
        return torch.frombuffer(_range, dtype=dtype)


def host_view(tensor):
    """A CPU tensor over the same bytes. It does not keep them alive."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    offset = (tensor.data_ptr() - _FIRST) // tensor.itemsize
    return _all_as(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
