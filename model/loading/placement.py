"""Where a model runs and in which types, decided before a weight is read.

Windows spills a full GPU into system memory instead of failing, so the need is estimated.
"""

import os
import re
from dataclasses import dataclass, replace

import torch

from mpu_compat.gpu import gpu_failure
from mpu_compat.messages import Message

from .. import report
from ..backends import Limits, is_gpu_lost
from ..checkpoints.record import Checkpoint
from ..errors import ModelError
from ..load_options import BACKENDS, PRECISIONS
from ..machine import gpus, vram
from ..machine.memory import free_memory, free_with_swap
from ..networks.config import PLANNED_TOKENS, GPTConfig, TransformersConfig
from ..networks.formats import (
    BF16,
    FLOAT_FORMATS,
    FORMATS,
    FP16,
    FP32,
    INT4,
    INT4_OR_INT8,
    INT8,
    WeightFormat,
)
from .footprint import WORKSPACE, fitting_steps, head_copy_bytes, weight_bytes

CPU = torch.device("cpu")
_MAX_ROWS = {"cpu": 8, "cuda": 16}
_SPARE_SLOTS = 4  # so that an idle sequence keeps its KV cache while a full batch runs
_MIN_WINDOW = 512  # tokens; with room for fewer, the CPU is the better place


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
        # Where torch prefers cuDNN's attention, it compiles a plan for every new sequence length,
        # which takes far longer than the attention. The switch holds for the whole process.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return Gpu(target, torch.cuda.get_device_capability(target), vram.measure(target))

    gpu, visible = gpus.best_gpu(), gpus.visible_gpus()
    why: str
    if is_gpu_lost(failure):
        why = Message(
            "The GPU has stopped working for this process ({}). Start Solotron again.", failure
        )
    elif gpu is None:
        why = Message("No NVIDIA GPU can be used: {}, and nvidia-smi shows none.", failure)
    elif target.index >= len(visible):
        why = Message("There is no {} among {:GPU|GPUs}, numbered from 0.", target, len(visible))
        if len(visible) < len(gpus.installed_gpus()):
            why = Message("{} CUDA_VISIBLE_DEVICES hides the rest.", why)
    else:
        gpu = visible[target.index]
        fix = gpus.pip_command("install", *gpus.pip_arguments(gpus.shared_build(gpu)))
        why = gpus.gpu_problem(gpu) or (
            Message("The {} cannot be used: {}. To fix that, run:\n  {}", gpu.name, failure, fix)
        )
    if device != "auto":
        raise ModelError(Message("{}\nUse --device cpu to run without it.", why))
    if gpu or is_gpu_lost(failure):
        report.notice(Message("Running on the CPU. {}", why))
    return None


def arithmetic_for(format: WeightFormat, gpu: Gpu | None) -> torch.dtype:
    if gpu is None or gpu.capability < (7, 0):  # Pascal does float16 at 1/64 rate
        return torch.float32
    if format == BF16 and gpu.capability < (8, 0):
        return torch.float32
    return format.dtype or torch.float16


def _lossless(checkpoint: Checkpoint, stored: WeightFormat) -> WeightFormat:
    """Returns a format that rounds no matrix. Those with LoRA merged in are float32."""
    if all(w.dtype == stored.dtype for w in checkpoint.weights.values() if len(w.shape) == 2):
        return stored
    one_type_only = isinstance(checkpoint.config, TransformersConfig)
    return FP32 if one_type_only else replace(stored, rounds=False)


def _nearest_quantised(checkpoint: Checkpoint) -> WeightFormat:
    """Returns the smallest format that loses next to nothing of a quantised file."""
    in_blocks = (w for name, w in checkpoint.weights.items() if ".layers." in name)
    formats = {weight.format_in(INT4_OR_INT8) for weight in in_blocks if len(weight.shape) == 2}
    return formats.pop() if len(formats) == 1 else INT4_OR_INT8


def _choices(checkpoint: Checkpoint, gpu: Gpu | None, kernels: bool) -> list[WeightFormat]:
    """Returns the weight formats that `auto` tries, best first."""
    if checkpoint.quantised_as:
        return list(dict.fromkeys([_nearest_quantised(checkpoint), INT4]))
    stored = FLOAT_FORMATS.get(checkpoint.dtype, FP32)
    half = stored if stored.bits == 16 else FP16
    if gpu is None:
        return [_lossless(checkpoint, stored) if kernels else FP32, half, INT8, INT4]
    if gpu.capability < (7, 0):  # it computes in float32 anyway, so nothing need be rounded
        return [_lossless(checkpoint, stored), half, INT8, INT4]
    return [half if gpu.capability >= (8, 0) else FP16, INT8, INT4]


def _bytes_without_caches(checkpoint: Checkpoint, format: WeightFormat, gpu: Gpu | None) -> int:
    device = gpu.device if gpu else CPU
    weights = weight_bytes(checkpoint, format, arithmetic_for(format, gpu))
    return weights + head_copy_bytes(checkpoint.config, format, device) + WORKSPACE[device.type]


def _fit(checkpoint: Checkpoint, format: WeightFormat, gpu: Gpu | None, free: int) -> Plan | None:
    config, device = checkpoint.config, gpu.device if gpu else CPU
    arithmetic = arithmetic_for(format, gpu)
    spare = free - _bytes_without_caches(checkpoint, format, gpu)
    row = max(1, config.cache_values * arithmetic.itemsize)
    if spare >= row:
        budget = max(row, spare / 1.5)  # the rest allows for fragmentation between KV caches
        fitting, most = int(budget / row), _MAX_ROWS[device.type]
        limits = Limits(min(fitting, most), min(fitting, most + _SPARE_SLOTS), budget)
    elif gpu and format == INT4 and isinstance(config, GPTConfig):
        limits = Limits(1, 1, spare)  # no format is smaller, so one KV cache takes what is left
    else:
        return None
    if gpu and isinstance(config, GPTConfig | TransformersConfig):
        # One sequence must always fit, so that the scheduler can make the others wait for it.
        tokens = int(limits.cache_bytes * min(config.context, PLANNED_TOKENS) / row)
        if tokens < config.context:
            if tokens < _MIN_WINDOW:
                return None
            limits = replace(limits, tokens=tokens // 256 * 256)
    if gpu:
        limits = fitting_steps(config, limits, spare - limits.cache_bytes)
    return Plan(device, format, arithmetic, limits)


def tell_of_second_rounding(checkpoint: Checkpoint) -> None:
    """Warns if int4 cannot keep the levels of a quantised file."""
    if checkpoint.quantised_as and _nearest_quantised(checkpoint) != INT4:
        report.notice(second_rounding(checkpoint))


def second_rounding(checkpoint: Checkpoint) -> Message:
    return Message(
        "The weights are quantised already ({}), and int4 rounds some or all of them a "
        "second time. Expect worse text than from the file as it is.",
        checkpoint.quantised_as,
    )


def check_choices(device: str, precision: str, backend: str = "auto") -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", device):
        raise ModelError(
            Message("There is no device {}. Use auto, cpu, cuda or cuda:N.", repr(device))
        )
    if precision not in PRECISIONS:
        raise ModelError(
            Message("There is no precision {}. Use {}.", repr(precision), ", ".join(PRECISIONS))
        )
    if backend not in BACKENDS:
        raise ModelError(
            Message("There is no backend {}. Use {}.", repr(backend), ", ".join(BACKENDS))
        )


def plan(checkpoint: Checkpoint, gpu: Gpu | None, precision: str, kernels: bool = True) -> Plan:
    """Chooses the device, weight format and limits that fit in the free memory.

    `kernels` says whether the CPU kernels may be used, which run 16-bit weights at full speed.
    """
    free = gpu.free if gpu else free_memory()
    choices = _choices(checkpoint, gpu, kernels) if precision == "auto" else [FORMATS[precision]]
    where = Message("the computer has {:.1f} GiB free", free / 2**30)
    if gpu:
        where = Message("the GPU has {:.1f} GiB free", free / 2**30)
    for format in choices:
        if fitted := _fit(checkpoint, format, gpu, free):
            if format != choices[0]:
                report.notice(Message("Using {} weights to fit the model: {}.", format.name, where))
            elif gpu and fitted.limits.rows < 4:
                report.notice(
                    Message(
                        "At most {:sample|samples} can be generated at once: {}.",
                        fitted.limits.rows,
                        where,
                    )
                )
            if format == INT4:
                tell_of_second_rounding(checkpoint)
            if (tokens := fitted.limits.tokens) < checkpoint.config.context:
                report.notice(
                    Message("The model will see only the latest {} tokens: {}.", tokens, where)
                )
            return fitted
    one_cache = checkpoint.config.cache_values * arithmetic_for(choices[-1], gpu).itemsize
    need = _bytes_without_caches(checkpoint, choices[-1], gpu) + one_cache
    problem = Message(
        "The model needs {:.1f} GiB in {}, and {}.", need / 2**30, choices[-1].name, where
    )
    if gpu:
        report.notice(Message("{} Running on the CPU.", problem))
        return plan(checkpoint, None, precision, kernels)
    if swapping := _fit(checkpoint, choices[-1], None, free_with_swap()):
        if swapping.format == INT4:
            tell_of_second_rounding(checkpoint)
        report.notice(Message("{} It will be slow until you close other programs.", problem))
        return swapping
    if choices[-1] == INT4:
        raise ModelError(Message("{} Close other programs.", problem))
    smaller = "int4" if choices[-1] == INT8 else "int8"
    raise ModelError(Message("{} Close other programs, or use --precision {}.", problem, smaller))
