"""Where a model runs and in which types, decided before a weight is read.

Windows spills a full card into system memory instead of failing, so the need is estimated.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from mpu_compat.gpu import gpu_failure

from .. import cards, report
from ..backends import Limits
from ..checkpoints.record import Checkpoint
from ..errors import ModelError
from ..networks.config import GPTConfig, TransformersConfig
from ..networks.formats import BF16, FLOAT_FORMATS, FORMATS, FP16, FP32, INT4, INT8, WeightFormat
from ..settings import PRECISIONS

CPU = torch.device("cpu")
_MAX_ROWS = {"cpu": 8, "cuda": 16}
_SPARE_SLOTS = 4  # so that a text keeps its cache while a full batch runs
_LEAST_WINDOW = 512  # tokens; with room for fewer, the CPU is the better place
_WORKSPACE = {"cpu": 128 << 20, "cuda": 512 << 20}  # activations, logits, libraries


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    capability: tuple[int, int]
    free: int


@dataclass(frozen=True)
class Plan:
    device: torch.device
    format: WeightFormat
    arithmetic: torch.dtype
    limits: Limits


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

    card, visible = cards.best_card(), cards.visible_cards()
    if card is None:
        why = f"No NVIDIA card can be used: {failure}, and nvidia-smi shows none."
    elif target.index >= len(visible):
        why = f"There is no {target} among {len(visible)} cards, numbered from 0."
        if len(visible) < len(cards.installed_cards()):
            why += " CUDA_VISIBLE_DEVICES hides the rest."
    else:
        card = visible[target.index]
        fix = cards.pip_command("install", *cards.pip_arguments(cards.shared_build(card)))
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


def arithmetic_for(format: WeightFormat, gpu: Gpu | None) -> torch.dtype:
    if gpu is None or gpu.capability < (7, 0):  # Pascal does float16 at 1/64 rate
        return torch.float32
    if format == BF16 and gpu.capability < (8, 0):
        return torch.float32
    return format.dtype or torch.float16


def _lossless(checkpoint: Checkpoint, stored: WeightFormat) -> WeightFormat:
    """Matrices that an adapter changed are float32, among others that may be narrower."""
    if all(w.dtype == stored.dtype for w in checkpoint.weights.values() if len(w.shape) == 2):
        return stored
    one_type_only = isinstance(checkpoint.config, TransformersConfig)
    return FP32 if one_type_only else replace(stored, rounds=False)


def _choices(checkpoint: Checkpoint, gpu: Gpu | None, kernels: bool) -> list[WeightFormat]:
    """What `auto` tries, best first."""
    stored = FLOAT_FORMATS.get(checkpoint.dtype, FP32)
    half = stored if stored.bits == 16 else FP16
    if gpu is None:
        return [_lossless(checkpoint, stored) if kernels else FP32, half, INT8, INT4]
    if gpu.capability < (7, 0):  # it computes in float32 anyway, so nothing need be rounded
        return [_lossless(checkpoint, stored), half, INT8, INT4]
    return [half if gpu.capability >= (8, 0) else FP16, INT8, INT4]


def _fit(checkpoint: Checkpoint, format: WeightFormat, gpu: Gpu | None, free: int) -> Plan | None:
    device, arithmetic = gpu.device if gpu else CPU, arithmetic_for(format, gpu)
    spare = free - checkpoint.memory(format) - _WORKSPACE[device.type]
    row = max(1, checkpoint.config.cache_values * arithmetic.itemsize)
    if spare < row:
        if not (gpu and format == INT4 and isinstance(checkpoint.config, GPTConfig)):
            return None
        tokens = spare // (checkpoint.config.values_per_token * arithmetic.itemsize) // 256 * 256
        limits = Limits(1, 1, spare, tokens)  # nothing is narrower, so the cache takes what is left
        return Plan(device, format, arithmetic, limits) if tokens >= _LEAST_WINDOW else None
    budget = max(row, spare / 1.5)  # growing a cache holds the old one for a moment
    fitting, most = int(budget / row), _MAX_ROWS[device.type]
    limits = Limits(min(fitting, most), min(fitting, most + _SPARE_SLOTS), budget)
    return Plan(device, format, arithmetic, limits)


def check_choices(device: str, precision: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise ModelError(f"There is no device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if precision not in PRECISIONS:
        raise ModelError(f"There is no precision {precision!r}. Use {', '.join(PRECISIONS)}.")


def plan(checkpoint: Checkpoint, gpu: Gpu | None, precision: str, kernels: bool = True) -> Plan:
    """`kernels` says whether the CPU can use narrow weights at full speed."""
    free = gpu.free if gpu else free_memory()
    choices = _choices(checkpoint, gpu, kernels) if precision == "auto" else [FORMATS[precision]]
    where = f"the {'card' if gpu else 'computer'} has {free / 2**30:.1f} GiB free"
    for format in choices:
        if fitted := _fit(checkpoint, format, gpu, free):
            if format != choices[0]:
                report.notice(f"Using {format.name} weights to fit the model: {where}.")
            elif gpu and fitted.limits.rows < 4:
                report.notice(f"Writing {fitted.limits.rows} samples at a time at most: {where}.")
            if (tokens := fitted.limits.tokens) < checkpoint.config.context:
                report.notice(f"The model will see only the latest {tokens} tokens: {where}.")
            return fitted
    need = checkpoint.memory(choices[-1]) + checkpoint.config.cache_values * 4
    problem = f"The model needs {need / 2**30:.1f} GiB in {choices[-1].name}, and {where}."
    if gpu:
        report.notice(f"{problem} Running on the CPU.")
        return plan(checkpoint, None, precision, kernels)
    if swapping := _fit(checkpoint, choices[-1], None, free + psutil.swap_memory().free):
        report.notice(f"{problem} It will be slow until you close other programs.")
        return swapping
    narrower = {INT4: "", INT8: ", or use --precision int4"}.get(
        choices[-1], ", or use --precision int8"
    )
    raise ModelError(f"{problem} Close other programs{narrower}.")
