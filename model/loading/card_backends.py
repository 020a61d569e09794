"""The fastest way to run one of our networks on a card that proves right there."""

from dataclasses import replace
from typing import Any

import torch

from .. import report
from ..backends import Backend, Limits
from ..backends.cuda.backend import Fused
from ..backends.cuda.card import card_of
from ..backends.cuda.check import check
from ..backends.cuda.graphs import Graphed, GraphedRecurrent
from ..checkpoints.record import Checkpoint, Weight
from ..errors import cause_of
from ..networks.config import GPTConfig
from ..networks.formats import FP16
from ..networks.gpt import GPT
from . import placement
from .building import build_network
from .placement import Plan


def on_card(checkpoint: Checkpoint, plan: Plan) -> Backend:
    if not isinstance(checkpoint.config, GPTConfig):
        return GraphedRecurrent(build_network(checkpoint, plan), plan.limits)
    network = build_network(checkpoint, replace(plan, arithmetic=torch.float32))
    try:
        return _checked_kernels(network, plan)
    except Exception as error:
        cause = cause_of(error)
    report.notice(f"The CUDA kernels cannot be used ({cause}). Using torch's operations, slower.")
    network.compute_in(plan.arithmetic)
    return Graphed(network, plan.limits)


def _checked_kernels(network: GPT, plan: Plan) -> Fused:
    backend = Fused(network, plan.limits, plan.arithmetic, card_of(plan.device))
    check(backend)
    return backend


def kernel_failure() -> str | None:
    """Why the kernels do not work on the first card, as a small network of random weights shows."""
    config, generator = GPTConfig(1, 128, 512, 2, 64, 256), torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in config.shapes().items():
        values = torch.randn(shape, generator=generator) / 8
        weights[name] = Weight(shape, values.dtype, values.clone)
    no_form: Any = None
    try:
        gpu = placement.find_gpu("cuda")
        assert gpu, "a card that was asked for by name is found, or raises"
        plan = Plan(gpu.device, FP16, torch.float32, Limits())
        network = build_network(Checkpoint("random", config, weights, no_form), plan)
        _checked_kernels(network, replace(plan, arithmetic=placement.arithmetic_for(FP16, gpu)))
    except Exception as error:
        return cause_of(error)
    return None
