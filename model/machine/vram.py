"""How much VRAM is free, and how torch's allocator is kept within it.

Windows lets a full GPU spill into RAM instead of failing, which makes everything many times slower.
A cap turns that back into an out-of-memory error, from which writing and training recover.

torch is imported only inside functions, because the commands enter `capping` before they load it.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from . import gpus

if TYPE_CHECKING:
    import torch

# While a CUDA graph is captured, no other thread may capture one or empty the allocator's cache.
CAPTURE_LOCK = threading.RLock()
_WORTH_RETRYING = 64 << 20  # bytes that another program must have given up
_caps: ContextVar["dict[torch.device, int] | None"] = ContextVar("caps", default=None)


@contextmanager
def capping() -> Iterator[None]:
    """Makes `measure` also cap torch's allocator inside the `with` block.

    The cap binds the whole process, so it is for the commands and the server. A program that
    imports Solotron may have other uses for its GPU.
    """
    token = _caps.set({})
    try:
        yield
    finally:
        _caps.reset(token)


def release_unused() -> None:
    """Collects garbage and releases the allocator's unused VRAM to the driver."""
    import torch

    gc.collect()
    with CAPTURE_LOCK, suppress(torch.AcceleratorError):  # a lost GPU has nothing to give back
        torch.cuda.empty_cache()


def release_idle_beyond(allowed: float, device: "torch.device") -> None:
    """Empties the allocator's cache if its idle blocks take more than `allowed` bytes.

    A block that a KV cache has outgrown is too small for the next one, so such blocks pile up.
    """
    import torch

    if torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > allowed:
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


def measure(device: "torch.device") -> int:
    """Returns the free VRAM in bytes, after releasing what this process no longer uses."""
    import torch

    release_unused()
    free, total = torch.cuda.mem_get_info(device)
    name = torch.cuda.get_device_name(device)
    # On Windows only the driver's own figure counts other programs.
    seen = [gpu.free_mib for gpu in gpus.installed_gpus() if gpu.name == name]
    if len(seen) == 1 and seen[0] is not None:
        free = min(free, seen[0] << 20)
    if (caps := _caps.get()) is not None:
        caps[device] = min(total, torch.cuda.memory_reserved(device) + free)
        torch.cuda.set_per_process_memory_fraction(caps[device] / total, device)
    return free


def raise_caps() -> bool:
    """Measures again after a shortage. Returns whether other programs have made room since."""
    caps = _caps.get() or {}
    earlier = dict(caps)
    for device in earlier:
        measure(device)
    return any(caps[device] > cap + _WORTH_RETRYING for device, cap in earlier.items())
