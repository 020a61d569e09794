"""Chooses and builds the backend that runs a checkpoint."""

import importlib
import threading
from contextlib import suppress
from types import ModuleType

from mpu_compat.messages import Message

from .. import report
from ..backends import Backend
from ..backends.eager import Eager
from ..backends.recurrent import Recurrent
from ..checkpoints.record import Checkpoint
from ..errors import ModelError, cause_of
from ..machine import vram, windows
from ..networks.config import TransformersConfig
from ..networks.formats import FLOAT_FORMATS, FP32
from ..networks.gpt import GPT
from . import placement
from .building import build_network
from .placement import Gpu, Plan

_CPU_LAYERS = "..backends.cpu.layers"  # its first import compiles the CPU kernels


def make_backend(
    checkpoint: Checkpoint, gpu: Gpu | None, precision: str, backend: str = "auto"
) -> tuple[Backend, Plan]:
    """With the backend `auto`, unusable kernels fall back to torch with a notice."""
    plan = placement.plan(checkpoint, gpu, precision, kernels=backend != "torch")
    on_gpu = plan.device.type == "cuda"
    if backend == "kernels" and on_gpu:
        from ..backends.cuda.backend import Fused

        if not Fused.supports(checkpoint.config):
            raise _no_kernels()
    if isinstance(checkpoint.config, TransformersConfig):
        return _in_transformers(checkpoint, gpu, plan, backend)
    if on_gpu:
        from .gpu_backends import build_on_gpu

        return build_on_gpu(checkpoint, plan, backend), plan
    return _on_cpu(checkpoint, plan, precision, backend)


def _no_kernels() -> ModelError:
    return ModelError("The kernels cannot run this kind of model here. Set --backend to auto.")


def _in_transformers(
    checkpoint: Checkpoint, gpu: Gpu | None, plan: Plan, backend: str
) -> tuple[Backend, Plan]:
    from . import transformers_model

    layers = _cpu_layers(backend) if plan.device.type == "cpu" else None
    with suppress(transformers_model.NeedsOneType):
        return transformers_model.load(checkpoint, plan, layers), plan
    if backend == "kernels":
        raise _no_kernels()
    report.notice(
        Message(
            "This kind of model cannot use the chosen precision, so its weights stay in {}.",
            FLOAT_FORMATS[plan.arithmetic].name,
        )
    )
    vram.release_unused()
    on_gpu = gpu if plan.device.type == "cuda" else None
    plan = placement.plan(checkpoint, on_gpu, FLOAT_FORMATS[plan.arithmetic].name)
    if plan.format.dtype != plan.arithmetic:  # it no longer fits the GPU
        plan = placement.plan(checkpoint, None, FP32.name)
    return transformers_model.load(checkpoint, plan, None), plan


def _on_cpu(
    checkpoint: Checkpoint, plan: Plan, precision: str, backend: str
) -> tuple[Backend, Plan]:
    if backend != "torch":  # importing the kernels takes as long as reading a small model
        threading.Thread(target=_import_early, daemon=True).start()
    network = build_network(checkpoint, plan)
    if layers := _cpu_layers(backend):
        from ..backends.cpu.backend import Kernels

        if Kernels.supports(checkpoint.config):
            return Kernels(network, plan.limits), plan
        if not isinstance(network, GPT):
            layers.use_kernels(network)
            return Recurrent(network, plan.limits).with_kernel_layers(layers.cores_for), plan
        if backend == "kernels":
            raise _no_kernels()

    if backend == "auto" and plan.format.bits == 16:  # torch would cast the weights at every step
        torch_plan = placement.plan(checkpoint, None, precision, kernels=False)
        if torch_plan.format == FP32:
            network, plan = network.float(), torch_plan
    return (Eager if isinstance(network, GPT) else Recurrent)(network, plan.limits), plan


def _import_early() -> None:
    with suppress(Exception):  # `_cpu_layers` gets the same error, and reports it
        importlib.import_module(_CPU_LAYERS, __package__)


def _cpu_layers(backend: str) -> ModuleType | None:
    """Returns the CPU kernels' `layers` module, or None if torch is to do the work."""
    windows.keep_full_speed()
    if backend == "torch":
        return None
    try:
        return importlib.import_module(_CPU_LAYERS, __package__)
    except Exception as error:
        problem = Message("The fast CPU path cannot load ({}).", cause_of(error))
    if backend == "kernels":
        raise ModelError(Message("{} Set --backend to auto or torch.", problem))
    report.notice(Message("{} Using plain torch, which is slower.", problem))
    return None
