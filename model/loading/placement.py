"""Where a model runs and in which types, decided before a weight is read.

Windows spills a full card into system memory instead of failing, so the need is estimated.
"""

import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from model import cards, report
from model.checkpoints.record import Checkpoint
from model.errors import ModelError
from model.settings import PRECISIONS

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}
NAMES = {dtype: name for name, dtype in TYPES.items()}
CPU = torch.device("cpu")
_MAX_ROWS = {"cpu": 8, "cuda": 16}
_WORKSPACE = {"cpu": 128 << 20, "cuda": 512 << 20}  # activations, logits, libraries


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    capability: tuple[int, int]
    free: int


@dataclass(frozen=True)
class Plan:
    device: torch.device
    storage: torch.dtype  # of the matrices
    arithmetic: torch.dtype
    max_rows: int


def gpu_failure(device: torch.device) -> str | None:
    """Why torch cannot compute there. `is_available()` is true even on a build for other cards."""
    if torch.version.cuda is None:
        return "this torch is a CPU build"
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(8, 8, device=device)
            if (ones @ ones).sum().item() != 512:
                return "a test calculation gave a wrong result"
    except Exception as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


def find_gpu(device: str) -> Gpu | None:
    if device == "cpu" or (device == "auto" and os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")):
        return None
    target = torch.device("cuda", int(device.partition(":")[2] or 0))
    failure = gpu_failure(target)
    if failure is None:
        free = torch.cuda.mem_get_info(target)[0]
        name = torch.cuda.get_device_name(target)
        # On Windows only the driver's own figure counts other programs.
        seen = [card.free_mib for card in cards.installed_cards() if card.name == name]
        if len(seen) == 1 and seen[0] is not None:
            free = min(free, seen[0] << 20)
        return Gpu(target, torch.cuda.get_device_capability(target), free)

    card = cards.best_card()
    if card is None:
        why = f"No NVIDIA card can be used: {failure}, and nvidia-smi shows none."
    else:
        fix = cards.pip_command("install", *cards.pip_arguments(cards.build_for(card)))
        why = cards.card_problem(card) or (
            f"The {card.name} cannot be used: {failure}. To fix that, run:\n  {fix}\n"
        )
    if device != "auto":
        raise ModelError(f"{why} Use --device cpu to run without it.")
    if card:
        report.notice(f"Running on the CPU. {why.rstrip()}")
    return None


def free_memory() -> int:
    free = psutil.virtual_memory().available
    try:  # a container's limit
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    except (OSError, ValueError):
        return free


def _arithmetic(storage: torch.dtype, gpu: Gpu | None) -> torch.dtype:
    if gpu is None or gpu.capability < (7, 0):  # Pascal does float16 at 1/64 rate
        return torch.float32
    if storage == torch.bfloat16:
        return storage if gpu.capability >= (8, 0) else torch.float32
    return torch.float16 if storage == torch.int8 else storage


def _choices(stored: torch.dtype, gpu: Gpu | None, kernels: bool) -> list[torch.dtype]:
    """What `auto` tries, best first."""
    stored = stored if stored in NAMES else torch.float32
    half = stored if stored.itemsize == 2 else torch.float16
    if gpu is None:
        return [stored if kernels else torch.float32, half, torch.int8]
    if gpu.capability < (7, 0):
        return [torch.float32, half, torch.int8]
    return [half if gpu.capability >= (8, 0) else torch.float16, torch.int8]


def _fit(checkpoint: Checkpoint, storage: torch.dtype, gpu: Gpu | None, free: int) -> Plan | None:
    device, arithmetic = gpu.device if gpu else CPU, _arithmetic(storage, gpu)
    spare = free - checkpoint.memory(storage) - _WORKSPACE[device.type]
    row = max(1, checkpoint.config.cache_values * arithmetic.itemsize)
    if spare < row:
        return None
    rows = max(1, int(spare / row / 1.5))  # growing the cache holds the old one for a moment
    return Plan(device, storage, arithmetic, min(rows, _MAX_ROWS[device.type]))


def check_choices(device: str, precision: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise ModelError(f"There is no device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if precision not in PRECISIONS:
        raise ModelError(f"There is no precision {precision!r}. Use {', '.join(PRECISIONS)}.")


def plan(checkpoint: Checkpoint, gpu: Gpu | None, precision: str, kernels: bool = True) -> Plan:
    """`kernels` says whether the CPU can use narrow weights at full speed."""
    free = gpu.free if gpu else free_memory()
    choices = (
        _choices(checkpoint.dtype, gpu, kernels) if precision == "auto" else [TYPES[precision]]
    )
    where = f"the {'card' if gpu else 'computer'} has {free / 2**30:.1f} GiB free"
    for storage in choices:
        if fitted := _fit(checkpoint, storage, gpu, free):
            if storage != choices[0]:
                report.notice(f"Using {NAMES[storage]} weights to fit the model: {where}.")
            elif gpu and fitted.max_rows < 4:
                report.notice(f"Writing {fitted.max_rows} samples at a time at most: {where}.")
            return fitted
    need = checkpoint.memory(choices[-1]) + checkpoint.config.cache_values * 4
    problem = f"The model needs {need / 2**30:.1f} GiB in {NAMES[choices[-1]]}, and {where}."
    if gpu:
        report.notice(f"{problem} Running on the CPU.")
        return plan(checkpoint, None, precision, kernels)
    if swapping := _fit(checkpoint, choices[-1], None, free + psutil.swap_memory().free):
        report.notice(f"{problem} It will be slow until you close other programs.")
        return swapping
    narrower = "" if choices[-1] == torch.int8 else ", or use --precision int8"
    raise ModelError(f"{problem} Close other programs{narrower}.")
