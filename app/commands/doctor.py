"""Diagnoses this machine: what is installed, what will be used, and how to fix each fault.

It must work when torch does not import, so torch is imported only inside functions.
"""

import importlib
import platform
import sys
from dataclasses import asdict, dataclass
from typing import Any

from app.facts import size
from model.errors import UnsuitableProcessor
from model.machine import gpus
from model.machine.memory import free_memory
from mpu_compat.apex_kind import apex_kind
from mpu_compat.messages import Message
from mpu_compat.yttm import real_package

FORMAT_VERSION = 1
_APEXES = {
    "absent": "not installed, and not needed",
    "unrelated": "an unrelated web toolkit of the same name; never imported",
    "python-only": "NVIDIA's, without its compiled module; not used",
    "compiled": "NVIDIA's, compiled",
}


@dataclass(frozen=True)
class Fault:
    problem: str
    fix: str  # one command


def _install_torch(*flags: str) -> str:
    build = gpus.shared_build(gpus.best_gpu())
    return gpus.pip_command("install", *flags, *gpus.pip_arguments(build))


def _update_driver() -> str:
    if sys.platform == "win32":
        return "explorer https://www.nvidia.com/drivers"
    return "sudo ubuntu-drivers install"


def torch_import_fault() -> Fault | None:
    try:
        importlib.import_module("torch")
    except Exception as error:
        cause = Message(
            "torch does not load ({}: {}).", type(error).__name__, str(error).strip()[:300]
        )
        if "dll" in str(error).lower() or (sys.platform == "win32" and isinstance(error, OSError)):
            problem = Message(
                "{} On Windows this means that the Visual C++ runtime is missing.", cause
            )
            return Fault(problem, "winget install Microsoft.VCRedist.2015+.x64")
        return Fault(cause, _install_torch("--force-reinstall"))
    return None


def _examine_torch() -> dict[str, Any]:
    import torch

    from mpu_compat.gpu import gpu_failure
    from mpu_compat.layer_norm import proven_fused_class

    device = torch.device("cuda", 0)
    failure = gpu_failure(device)
    cuda = torch.version.cuda
    return {
        "version": str(torch.__version__),
        "build": f"cu{cuda.replace('.', '')}" if cuda else "cpu",
        "gpu_works": failure is None,
        "gpu_failure": failure,
        "apex_works": failure is None and proven_fused_class(device) is not None,
    }


def _cuda_kernel_fault() -> Fault | None:
    from model.loading import gpu_backends

    if not (cause := gpu_backends.kernel_failure()):
        return None
    slower = "Models run on torch's operations instead, which is slower."
    if isinstance(cause, gpu_backends.NoRoom):
        advice = "Close the programs that use the GPU; this command lists them."
        return Fault(
            f"There is too little free VRAM to try the CUDA kernels. {advice}", "nvidia-smi"
        )
    if isinstance(cause, gpu_backends.Crashed):
        advice = "A newer driver may help; then load a model with --backend kernels to try again."
        problem = f"The CUDA kernels crashed on this GPU ({cause}). {slower} {advice}"
        return Fault(problem, _update_driver())
    if isinstance(cause, gpu_backends.WrongResults):
        advice = "Undo any overclocking, and try a newer driver."
        problem = f"The CUDA kernels give wrong results on this GPU ({cause}). {slower} {advice}"
        return Fault(problem, _update_driver())
    problem = f"The CUDA kernels cannot be compiled or loaded ({cause}). {slower}"
    if "CUDA_ERROR" in cause:  # a driver error; the compiler itself comes with torch
        return Fault(problem, _update_driver())
    return Fault(problem, _install_torch("--force-reinstall"))


def _cpu_kernel_fault() -> Fault | None:
    try:
        importlib.import_module("model.backends.cpu.backend")
    except UnsuitableProcessor as error:
        return Fault(f"The fast CPU path cannot load: {error}.", "")
    except Exception as error:
        fix = gpus.pip_command("install --force-reinstall numba llvmlite threadpoolctl")
        return Fault(f"The fast CPU path cannot load ({str(error)[:200]}).", fix)
    return None


def _gpu_fault(gpu: gpus.InstalledGpu, torch: dict[str, Any]) -> Fault | None:
    if torch["gpu_works"]:
        return None
    windows = sys.platform == "win32"
    if gpus.all_hidden():
        fix = "set CUDA_VISIBLE_DEVICES=" if windows else "unset CUDA_VISIBLE_DEVICES"
        return Fault(f"CUDA_VISIBLE_DEVICES hides the {gpu.name}.", fix)
    if problem := gpus.gpu_problem(gpu):
        return Fault(problem, "" if gpus.build_for(gpu) == "cpu" else _update_driver())
    wanted = gpus.shared_build(gpu)
    problem = f"The {gpu.name} cannot be used: {torch['gpu_failure']}."
    if torch["build"] == wanted:
        return Fault(problem, _install_torch("--force-reinstall"))
    return Fault(f"{problem} It needs the {wanted} build, not {torch['build']}.", _install_torch())


def _apex_fault(kind: str, torch: dict[str, Any] | None) -> Fault | None:
    problem = {
        "unrelated": "The installed apex is not NVIDIA's. Only other scripts break on it.",
        "python-only": "apex lacks its compiled module. Only other scripts break on it.",
    }.get(kind)
    if kind == "compiled" and torch and torch["gpu_works"] and not torch["apex_works"]:
        problem = "apex was compiled for another torch or GPU. Solotron does not need it."
    return Fault(problem, gpus.pip_command("uninstall -y apex")) if problem else None


def examine() -> dict[str, Any]:
    gpu, apex, broken = gpus.best_gpu(), apex_kind(), torch_import_fault()
    torch = None
    if not broken:
        try:
            torch = _examine_torch()
        except Exception as error:
            broken = Fault(f"torch is damaged ({error}).", _install_torch("--force-reinstall"))
    on_gpu = torch and torch["gpu_works"]
    slow_cpu = _cpu_kernel_fault() if torch else None
    slow_gpu = _cuda_kernel_fault() if on_gpu else None
    unused_gpu = gpu and torch and _gpu_fault(gpu, torch)
    faults = [broken, unused_gpu, slow_gpu, slow_cpu, _apex_fault(apex, torch)]
    real = real_package() is not None
    if on_gpu:
        backend = "CUDA graphs" if slow_gpu else "CUDA kernels"
    else:
        backend = "plain torch" if slow_cpu else "CPU kernels"
    return {
        "version": FORMAT_VERSION,
        "python": {"version": platform.python_version(), "path": sys.executable},
        "system": platform.platform(),
        "torch": torch,
        "card": gpu and asdict(gpu),
        "free_memory": free_memory(),
        "apex": apex,
        "youtokentome": real,
        "will_use": torch
        and {
            "device": "cuda" if on_gpu else "cpu",
            "backend": backend,
            "layer_norm": "apex" if torch["apex_works"] else "torch",
            "bpe": "youtokentome" if real else "built-in",
        },
        "faults": [asdict(fault) for fault in faults if isinstance(fault, Fault)],
    }


def table(found: dict[str, Any]) -> list[tuple[str, str]]:
    torch, gpu, use = found["torch"], found["card"], found["will_use"]
    rows = [
        ("Python", "{version}, {path}".format(**found["python"])),
        ("System", f"{found['system']}, {size(found['free_memory'])} of memory free"),
        ("torch", f"{torch['version']}, the {torch['build']} build" if torch else "does not load"),
    ]
    if gpu:
        capability, driver = (".".join(map(str, gpu[k] or "?")) for k in ("capability", "driver"))
        free = f", {gpu['free_mib']} MiB free" if gpu["free_mib"] is not None else ""
        rows.append(("GPU", f"{gpu['name']}, capability {capability}, driver {driver}{free}"))
    else:
        rows.append(("GPU", "nvidia-smi shows none"))
    if torch:
        rows.append(("GPU test", "passed" if torch["gpu_works"] else f"no: {torch['gpu_failure']}"))
    rows += [
        ("apex", _APEXES[found["apex"]]),
        ("youtokentome", "installed" if found["youtokentome"] else "not installed, and not needed"),
    ]
    if use:
        wording = "{device} with {backend}, {layer_norm}'s LayerNorm, the {bpe} BPE reader"
        rows.append(("Will use", wording.format(**use)))
    for fault in found["faults"]:
        rows += [("Fault", fault["problem"]), ("  Fix", fault["fix"] or "none: it is the hardware")]
    return rows if found["faults"] else [*rows, ("Faults", "none")]
