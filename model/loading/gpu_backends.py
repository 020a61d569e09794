"""Builds the fastest GPU backend for one of our networks that passes its check on this GPU."""

from dataclasses import replace
from typing import Any

import torch

from mpu_compat.messages import Message

from .. import report
from ..backends import Backend, Limits, is_out_of_memory
from ..backends.cuda import crashes
from ..backends.cuda.backend import Fused
from ..backends.cuda.check import Mismatch, check
from ..backends.cuda.gpu import gpu_of
from ..backends.cuda.graphs import Graphed, GraphedRecurrent
from ..checkpoints.record import Checkpoint, Weight
from ..errors import GpuLost, ModelError, cause_of
from ..machine import vram
from ..networks.config import GPTConfig
from ..networks.formats import FP16, INT4, INT8
from ..networks.gpt import GPT
from ..networks.positions import Rotary
from . import placement
from .building import build_network
from .placement import Plan

_GPT2_BLOCK = GPTConfig(1, 128, 256, 2, 600, 256)
_LLAMA_BLOCK = replace(
    _GPT2_BLOCK, norm="rms", activation="silu", gated=True, positions=Rotary(64), query_groups=1
)


class Crashed(str):
    """A reason for not using the kernels: they have crashed and corrupted a CUDA context."""


class WrongResults(str):
    """A reason for not using the kernels: they failed the load check."""


class NoRoom(str):
    """A reason for not using the kernels: VRAM ran out. Other reasons are plain strings."""


def build_on_gpu(checkpoint: Checkpoint, plan: Plan, backend: str = "auto") -> Backend:
    """Raises `GpuLost` if the kernels crash."""
    if not isinstance(checkpoint.config, GPTConfig):
        return GraphedRecurrent(build_network(checkpoint, plan), plan.limits)
    network = build_network(checkpoint, replace(plan, arithmetic=torch.float32))
    if backend != "torch" and Fused.supports(checkpoint.config):
        outcome = _try_kernels(network, plan, insist=backend == "kernels")
        if isinstance(outcome, Fused):
            return outcome
        if backend == "kernels":
            raise ModelError(
                Message(
                    "The CUDA kernels cannot be used ({}). Set --backend to auto or torch.", outcome
                )
            )
        if isinstance(outcome, Crashed):
            report.notice(
                Message(
                    "The CUDA kernels crashed on this GPU before ({}). Using plain torch, which "
                    "is slower. To try them again, set --backend to kernels.",
                    outcome,
                )
            )
        else:
            report.notice(
                Message(
                    "The CUDA kernels cannot be used ({}). Using plain torch, which is slower.",
                    outcome,
                )
            )
        vram.release_unused()
    network.compute_in(plan.arithmetic)
    return Graphed(network, plan.limits)


def _try_kernels(network: GPT, plan: Plan, insist: bool = False) -> Fused | str:
    """Returns the checked backend, or why there is none. `insist` overrides an earlier crash."""
    gpu = None
    try:
        gpu = gpu_of(plan.device)
        if not insist and (crash := crashes.earlier_crash(gpu)):
            return Crashed(crash)
        backend = Fused(network, plan.limits, plan.arithmetic, gpu)
        check(backend)
    except Exception as error:
        if gpu and (loss := crashes.loss_of(gpu)):
            raise loss from None
        if isinstance(error, Mismatch):
            return WrongResults(error)
        return NoRoom(cause_of(error)) if is_out_of_memory(error) else cause_of(error)
    crashes.forget(gpu)
    return backend


def kernel_failure() -> str | None:
    """Returns why the kernels do not work on the first GPU, as the load check shows.

    It loads small networks of random weights: both common blocks, in three weight formats.
    """
    try:
        gpu = placement.find_gpu("cuda")
        assert gpu, "a GPU that was asked for by name is found, or raises"
        for config, format in ((_GPT2_BLOCK, FP16), (_GPT2_BLOCK, INT8), (_LLAMA_BLOCK, INT4)):
            plan = Plan(gpu.device, format, torch.float32, Limits())
            network = build_network(_random_checkpoint(config), plan)
            plan = replace(plan, arithmetic=placement.arithmetic_for(format, gpu))
            if isinstance(outcome := _try_kernels(network, plan), str):
                return outcome
    except GpuLost:
        return Crashed(crashes.earlier_crash(gpu_of(torch.device("cuda", 0))) or "just now")
    except Exception as error:
        return NoRoom(cause_of(error)) if is_out_of_memory(error) else cause_of(error)
    return None


def _random_checkpoint(config: GPTConfig) -> Checkpoint:
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in config.shapes().items():
        values = torch.randn(shape, generator=generator) / 8 + name.endswith("layernorm.weight")
        weights[name] = Weight(shape, values.dtype, values.clone)
    no_form: Any = None
    return Checkpoint("random", config, weights, no_form)
