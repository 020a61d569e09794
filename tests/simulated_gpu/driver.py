"""NVRTC and the CUDA driver. A launch runs the kernel's real source on the CPU: see `emulate.h`."""

import ctypes
import platform
import re
import zlib
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from model.backends.cuda import gpu as cuda_gpu
from tests.simulated_gpu import memory
from tests.simulated_gpu.building import library
from tests.simulated_gpu.device import ILLEGAL_ADDRESS, Fault, gpu

_HEADER = Path(__file__).with_name("emulate.h").read_text(encoding="utf-8")
_FLAGS = ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fno-gnu-unique"]
_FLAGS += ["-fsanitize=alignment,bounds", *["-mf16c"] * (platform.machine() == "x86_64")]
_FAULTS = (  # in the order of `Fault` in the header
    None,
    "the launch timed out and was terminated (stuck at a barrier)",
    "misaligned address",
    f"{ILLEGAL_ADDRESS} (past shared memory or an array)",
    ILLEGAL_ADDRESS,
    "invalid launch",
)
_LAUNCH_FAILED = 719
_modules, _functions = [None], [None]  # a handle is a place in one of these


class Compiler:
    """It passes the source on. g++ builds only what is launched, since tuning loads far more."""

    def __init__(self, cuda):
        self.version = f"{cuda} (simulated)"

    def compile(self, text, architecture):
        if error := re.search("#error.*", text):
            raise RuntimeError(f"NVRTC {self.version} failed: {error[0]}")
        return text.encode(), ""


@cache
def built(text):
    kernels = re.findall(r"(?m)^KERNEL\((.+?)\) (\w+)\(", text)
    exports = "".join(f"\nEXPORT({name}, {threads})" for threads, name in kernels)
    return library(_HEADER + text + exports, _FLAGS, ["-Wl,-Bsymbolic"])


def _load_module(module, image):
    _modules.append(image.decode())
    module._obj.value = len(_modules) - 1
    return _LAUNCH_FAILED if gpu.fault else 0


def _get_function(function, module, name):
    text = _modules[module.value]
    _functions.append((text, name.decode(), zlib.crc32(text.encode())))
    function._obj.value = len(_functions) - 1
    return 0


def _launch(config, function, pointers, _extra):
    blocks, _, _, threads, _, _, shared, *_ = cuda_gpu.LAUNCH_CONFIG.unpack(config)
    text, name, checksum = _functions[function.value]
    count = len(pointers) // 2
    addresses = [value for value in pointers[count:] if value >> 32 > 0]
    computes = gpu.computes or name == "sample"  # or nothing would ever be chosen
    made_up = zlib.crc32(f"{blocks} {threads}".encode(), checksum) / 2**32

    def run():
        gpu.note(name, addresses, milliseconds=made_up)
        if not all(map(memory.reachable, addresses)):
            raise Fault(f"{ILLEGAL_ADDRESS} ({name} was given a pointer into unpinned RAM)")
        if computes:
            kernel, backwards = getattr(built(text), f"launch_{name}"), int(gpu.milliseconds) % 2
            if fault := kernel(blocks, threads, shared, pointers, count, backwards):
                raise Fault(f"{_FAULTS[fault]}, in {name}")

    if gpu.fault:
        return _LAUNCH_FAILED
    gpu.submit(run)
    return 0


def _get_version(version):
    version._obj.value = 12060
    return 0


def _name_error(code, name):
    name._obj.value = b"CUDA_ERROR_LAUNCH_FAILED"


def install():
    driver = SimpleNamespace(
        cuModuleLoadData=_load_module,
        cuModuleGetFunction=_get_function,
        cuDriverGetVersion=_get_version,
        cuLaunchKernelEx=_launch,
        cuGetErrorName=_name_error,
    )
    cuda_gpu.Compiler = Compiler
    cuda_gpu.ctypes = SimpleNamespace(CDLL=lambda name: driver, addressof=ctypes.addressof)
    cuda_gpu.CudaGpu.seconds = gpu.counting_only()(
        cuda_gpu.CudaGpu.seconds
    )  # nobody reads what is timed
