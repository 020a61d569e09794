"""A simulated GPU: the product runs unchanged, with `device="cuda"`, on a CPU build of torch.

    python start.py test --simulated-gpu                           every test marked `gpu`
    python -m tests.simulated_gpu 6.1 app generate --device cuda   any module, as a GTX 1080

It needs Linux and g++. Once it is installed, it stays for the rest of the process.

device.py       the queue of work, which runs as late as CUDA allows, and the faults
memory.py       VRAM, and the byte counts of torch's caching allocator
operations.py   torch's operations on CUDA tensors, computed by its CPU kernels
runtime.py      the functions of `torch.cuda`: streams, events and graphs
driver.py       NVRTC and the driver, whose launches run the real source through `emulate.h`
"""

from functools import cache

from model.backends.cuda.gpu import gpu_of
from tests.simulated_gpu import driver, operations, runtime
from tests.simulated_gpu.device import gpu


@cache
def _install():
    operations.install()
    runtime.install()
    driver.install()


def plug_in(capability):
    """Returns a GPU of that compute capability, such as "6.1", as a new process would find it."""
    _install()
    gpu_of.cache_clear()
    runtime.restart(tuple(map(int, capability.split("."))))
    return gpu
