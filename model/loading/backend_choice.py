"""Which backend runs a checkpoint."""

import importlib
import threading
from types import ModuleType

import torch

from .. import report
from ..backends import Backend
from ..backends.eager import Eager
from ..backends.recurrent import Recurrent
from ..checkpoints.record import Checkpoint
from ..errors import cause_of
from ..networks.config import TransformersConfig
from ..networks.formats import FP32
from ..networks.gpt import GPT
from . import placement
from .building import build_network
from .placement import Gpu, Plan


def make_backend(checkpoint: Checkpoint, gpu: Gpu | None, precision: str) -> tuple[Backend, Plan]:
    plan = placement.plan(checkpoint, gpu, precision)
    on_kernels = plan.device.type == "cpu" and plan.arithmetic == torch.float32
    if isinstance(checkpoint.config, TransformersConfig):
        from . import transformers_model

        return transformers_model.load(checkpoint, plan, _kernels() if on_kernels else None), plan

    if plan.device.type == "cuda":
        from .card_backends import on_card

        return on_card(checkpoint, plan), plan

    if on_kernels:  # importing them takes as long as reading small weights does
        threading.Thread(target=_kernels, args=(True,), daemon=True).start()
    network = build_network(checkpoint, plan)
    if on_kernels and (layers := _kernels()):
        if isinstance(network, GPT):
            from ..backends.cpu.backend import Kernels

            return Kernels(network, plan.limits), plan
        layers.use_kernels(network)
        return Recurrent(network, plan.limits).with_kernel_layers(layers.cores_for), plan

    if on_kernels and plan.format.bits == 16:  # torch would cast the weights at every step
        wide = placement.plan(checkpoint, None, precision, kernels=False)
        if wide.format == FP32:
            network, plan = network.float(), wide
    if isinstance(network, GPT):
        return Eager(network, plan.limits), plan
    return Recurrent(network, plan.limits), plan


def _kernels(quiet: bool = False) -> ModuleType | None:
    """The CPU kernels' `layers` module, whose first import compiles them; None if it fails."""
    try:
        return importlib.import_module("..backends.cpu.layers", __package__)
    except Exception as error:
        if not quiet:
            cause = cause_of(error)
            report.notice(f"The fast CPU path cannot load ({cause}). Using plain torch, slower.")
        return None
