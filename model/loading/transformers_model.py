"""Any causal model that transformers can build, with the weights that our own reader gives it."""

from types import ModuleType
from typing import Any

import torch
import transformers

from mpu_compat.messages import Message

from .. import report
from ..backends import is_out_of_memory
from ..backends.transformers import Transformers
from ..checkpoints.checks import unknown_weights
from ..checkpoints.record import Checkpoint
from ..errors import GIVE_A_WRITER, ModelError, Unsupported, on_one_line, some
from ..networks.foreign import store_in_format
from ..networks.formats import cast_if_safe
from ..quiet import quiet_transformers
from .placement import Plan


class NeedsOneType(Exception):
    """The network uses its layers' weights directly, so they must be in the compute dtype."""


def load(checkpoint: Checkpoint, plan: Plan, kernels: ModuleType | None) -> Transformers:
    """`kernels` is the CPU kernels' `layers` module, where they are to be used."""
    network = build(checkpoint, plan.format.float_type(checkpoint.dtype))
    parts = checkpoint.config, plan.arithmetic, plan.limits
    if not kernels and plan.format.dtype == plan.arithmetic:
        return Transformers(network.to(plan.device), *parts)
    try:
        store_in_format(network, plan.format, plan.arithmetic)
        if not kernels:
            return Transformers(network.to(plan.device), *parts)
        kernels.use_kernels(network)
        return Transformers(network, *parts).with_kernel_layers(kernels.cores_for)
    except (AttributeError, RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise NeedsOneType from None


def build(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    settings, stored = checkpoint.standard_form(checkpoint)
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            Message("the model type {}, whose code is not part of transformers", repr(kind))
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(
            Message("a network that does not continue text ({})", repr(kind)), GIVE_A_WRITER
        )
    if kind == "rwkv":  # it would fetch and compile a CUDA kernel wherever ninja is installed
        transformers.models.rwkv.modeling_rwkv.is_ninja_available = lambda: False

    weights = {}
    for done, (name, weight) in enumerate(stored.items()):
        report.progress(report.Stage.LOADING, done + 1, len(stored))
        tensor = weight.read()
        weights[name] = (
            cast_if_safe(tensor, dtype)
            if tensor.dim() == 2 and tensor.is_floating_point()
            else tensor
        )
    try:
        with quiet_transformers():
            network, faults = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
                config_class
            ].from_pretrained(
                None,
                config=config_class.from_dict(dict(settings)),
                state_dict=weights,
                dtype=dtype,
                output_loading_info=True,
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = on_one_line(error, 300)
        raise ModelError(
            Message(
                "transformers cannot build this model ({}). Check that config.json is its own.",
                cause,
            )
        ) from None
    if faults["missing_keys"]:
        raise ModelError(
            Message("The checkpoint lacks {}. Give a complete one.", some(faults["missing_keys"]))
        )
    if extra := [
        n for n in faults["unexpected_keys"] if not n.endswith(("attention.bias", "masked_bias"))
    ]:
        raise unknown_weights(extra)
    return network.eval().requires_grad_(False)
