"""NVIDIA GPUs as the driver reports them, and the torch build that each needs.

Standard library only: the launcher uses this before anything is installed.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

from mpu_compat.messages import Message

TORCH_VERSION = "2.13.0"
BUILDS = ("cpu", "cu126", "cu130")


@dataclass(frozen=True)
class InstalledGpu:
    name: str
    capability: tuple[int, int] | None  # drivers before 510 do not report it
    driver: tuple[int, ...]
    free_mib: int | None
    uuid: str = ""  # asked for only when CUDA_VISIBLE_DEVICES names GPUs by it


def _ask(program: str, fields: list[str]) -> list[dict[str, str]]:
    command = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return []
    # The exit code says little: a warning, or one faulty GPU among good ones, makes it non-zero.
    rows = [line.rsplit(",", len(fields) - 1) for line in answer.stdout.splitlines()]
    named = [dict(zip(fields, map(str.strip, row))) for row in rows if len(row) == len(fields)]
    return [row for row in named if _numbers(row["driver_version"])]


def _numbers(text: str) -> tuple[int, ...]:
    parts = text.removesuffix(" MiB").split(".")
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()


def installed_gpus() -> list[InstalledGpu]:
    """Returns the GPUs in the driver's order, or an empty list if there is no GPU or no driver."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    fields = ["name", "compute_cap", "driver_version", "memory.free"]
    if "GPU-" in os.getenv("CUDA_VISIBLE_DEVICES", ""):
        fields.append("uuid")
    gpus = []
    for row in _ask(program, fields) or _ask(program, [f for f in fields if f != "compute_cap"]):
        level, free = _numbers(row.get("compute_cap", "")), _numbers(row["memory.free"])
        capability = (level[0], level[1]) if len(level) == 2 else None
        driver = _numbers(row["driver_version"])
        free_mib = free[0] if free else None
        gpus.append(InstalledGpu(row["name"], capability, driver, free_mib, row.get("uuid", "")))
    return gpus


def _in_cuda_order(gpus: list[InstalledGpu]) -> list[InstalledGpu]:
    """Guesses CUDA's device order.

    By default CUDA puts the fastest GPU first, and this assumes that the one with the highest
    compute capability is the fastest.
    """
    if not gpus or os.getenv("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return gpus
    newest = max(gpus, key=lambda gpu: gpu.capability or (0, 0))
    return sorted(gpus, key=lambda gpu: gpu is not newest)


def visible_gpus() -> list[InstalledGpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES leaves visible, in CUDA's order."""
    gpus, chosen = _in_cuda_order(installed_gpus()), os.getenv("CUDA_VISIBLE_DEVICES")
    if chosen is None or chosen.startswith("MIG-"):
        return gpus
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        named = [
            gpu
            for number, gpu in enumerate(gpus)
            if entry == str(number) or (entry and gpu.uuid.startswith(entry))
        ]
        if not named:  # CUDA stops at the first entry that it does not know
            break
        visible.append(named[0])
    return visible


def best_gpu() -> InstalledGpu | None:
    """Returns CUDA's device 0, or the GPU that would be device 0 if every GPU is hidden."""
    return next(iter(visible_gpus() or _in_cuda_order(installed_gpus())), None)


def all_hidden() -> bool:
    return bool(installed_gpus()) and not visible_gpus()


def build_for(gpu: InstalledGpu | None) -> str:
    if gpu is None or (gpu.capability and gpu.capability < (5, 0)):
        return "cpu"
    capability = gpu.capability or (5, 0)
    if capability >= (10, 0) or (capability >= (7, 5) and gpu.driver >= (580,)):
        return "cu130"
    return "cu126"


def serves(build: str, gpu: InstalledGpu) -> bool:
    capability = gpu.capability or (5, 0)
    return build == build_for(gpu) or (build == "cu126" and (5, 0) <= capability < (10, 0))


def shared_build(gpu: InstalledGpu | None) -> str:
    """The build for `gpu` that serves the most visible GPUs too, and then the most hidden ones.

    CUDA's order of GPUs can only be guessed at, and which are hidden may change tomorrow.
    """
    own = build_for(gpu)
    if gpu is None or not serves("cu126", gpu):
        return own
    groups = (visible_gpus(), installed_gpus())
    return max(own, "cu126", key=lambda b: [sum(serves(b, c) for c in group) for group in groups])


def gpu_problem(gpu: InstalledGpu) -> str | None:
    """Describes a problem that no torch build can fix: a GPU or a driver that is too old."""
    build = build_for(gpu)
    if build == "cpu":
        return Message("The {} is older than any GPU that torch supports.", gpu.name)
    least = (580,) if build == "cu130" else (528, 33) if sys.platform == "win32" else (525, 60)
    if gpu.driver and gpu.driver < least:
        have, need = (".".join(map(str, version)) for version in (gpu.driver, least))
        return Message(
            "The NVIDIA driver {} is too old for the {}. Install driver {} or later from "
            "https://www.nvidia.com/drivers.",
            have,
            gpu.name,
            need,
        )
    return None


def pip_arguments(build: str) -> list[str]:
    """Returns the `pip install` arguments that get a torch build from PyTorch's own index."""
    local = "" if sys.platform == "darwin" else f"+{build}"
    index = f"https://download.pytorch.org/whl/{build}"
    return [f"torch=={TORCH_VERSION}{local}", "--index-url", index]


def pip_command(*arguments: str) -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return " ".join([python, "-m pip", *arguments])
