"""Records a crash of the CUDA kernels, so that the next start does not use them.

A kernel that touches a bad address ruins the CUDA context: nothing else can run on the GPU until
the process ends, not even the fallback. The record expires when this package, torch or the GPU
changes.
"""

import hashlib
from functools import cache
from pathlib import Path

from mpu_compat.gpu import gpu_failure
from mpu_compat.messages import Message

from ...errors import GpuLost
from .. import is_gpu_lost
from . import store
from .gpu import CudaGpu


@cache
def _package_digest() -> str:
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.glob("kernels/*.cu*")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _key(gpu: CudaGpu) -> str:
    return f"crash {gpu.identity} {_package_digest()}"


def earlier_crash(gpu: CudaGpu) -> str | None:
    """Returns the error that the kernels once caused on this GPU, if they did."""
    stored = store.read(_key(gpu))
    return None if stored is None else stored.decode()


def forget(gpu: CudaGpu) -> None:
    store.remove(_key(gpu))


def loss_of(gpu: CudaGpu) -> GpuLost | None:
    """Returns `GpuLost`, and records the crash, if the kernels' error left the GPU unusable."""
    failure = gpu_failure(gpu.device)
    if failure is None or not is_gpu_lost(failure):
        return None
    store.write(_key(gpu), failure.encode())
    return GpuLost(
        Message(
            "The CUDA kernels crashed ({}). Start Solotron again: it will then use the GPU "
            "without them.",
            failure,
        )
    )
