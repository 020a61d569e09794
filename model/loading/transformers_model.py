"""Any causal model that transformers can build, with the weights that our own reader gives it."""

from types import ModuleType
from typing import Any

import torch
import transformers
from torch import nn

from .. import report
from ..backends import is_out_of_memory
from ..backends.transformers import Transformers
from ..checkpoints.record import Checkpoint, some, unknown_weights
from ..errors import GIVE_A_WRITER, ModelError, Unsupported
from ..networks.formats import INT4, INT8, Linear, narrowed
from ..networks.quantised import Int4Linear, Int8Linear
from ..quiet import quiet_transformers
from .placement import Plan

_QUANTISED = {INT8: Int8Linear, INT4: Int4Linear}


def load(checkpoint: Checkpoint, plan: Plan, kernels: ModuleType | None) -> Transformers:
    """`kernels` is the CPU kernels' `layers` module, where they can be used."""
    network = build(checkpoint, plan.format.float_type(checkpoint.dtype))
    parts = checkpoint.config, plan.arithmetic, plan.limits
    if kernels or plan.format.dtype != plan.arithmetic:
        try:
            store_narrow(network, plan)
            if not kernels:
                return Transformers(network.to(plan.device), *parts)
            kernels.use_kernels(network)
            return Transformers(network, *parts).with_kernel_layers(kernels.cores_for)
        except (AttributeError, RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
        del network  # it reaches into its layers' weights
        report.notice(f"This kind of model keeps its weights in {plan.arithmetic}.")
        network = build(checkpoint, plan.arithmetic)
    return Transformers(network.to(plan.device), *parts)


def build(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    settings, stored = checkpoint.standard_form(checkpoint)
    kind = settings["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise Unsupported(f"the model type {kind!r}, whose code is not part of transformers")
    config_class = transformers.CONFIG_MAPPING[kind]
    if config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(f"a network that does not continue text ({kind!r})", GIVE_A_WRITER)
    if kind == "rwkv":  # it would fetch and compile a CUDA kernel wherever ninja is installed
        transformers.models.rwkv.modeling_rwkv.is_ninja_available = lambda: False

    weights = {}
    for done, (name, weight) in enumerate(stored.items()):
        report.progress(report.Stage.LOADING, done + 1, len(stored))
        tensor = weight.read()
        weights[name] = (
            narrowed(tensor, dtype) if tensor.dim() == 2 and tensor.is_floating_point() else tensor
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
        cause = " ".join(str(error).split())[:300]
        raise ModelError(
            f"transformers cannot build this model ({cause}). Check that config.json is its own."
        ) from None
    if faults["missing_keys"]:
        raise ModelError(
            f"The checkpoint lacks {some(faults['missing_keys'])}. Give a complete one."
        )
    if extra := [
        n for n in faults["unexpected_keys"] if not n.endswith(("attention.bias", "masked_bias"))
    ]:
        raise unknown_weights(extra)
    return network.eval().requires_grad_(False)


def store_narrow(network: Any, plan: Plan) -> None:
    """Leave the matrices in their narrow type, and compute everything in the plan's."""

    def in_arithmetic(weight: torch.Tensor) -> nn.Parameter:
        return nn.Parameter(weight.to(plan.arithmetic), requires_grad=False)

    head = network.get_output_embeddings()
    for name, layer in list(network.named_modules()):
        if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
            continue  # a LoRA's own
        if type(layer) is nn.Linear:
            bias = None if layer.bias is None else in_arithmetic(layer.bias)
            if plan.format in _QUANTISED and layer is not head:  # it loses the most by rounding
                network.set_submodule(name, _QUANTISED[plan.format](layer.weight, bias))
            else:
                weight = nn.Parameter(layer.weight.contiguous(), requires_grad=False)
                network.set_submodule(name, Linear.of(weight, bias))
        elif type(layer) is nn.Embedding:
            layer.register_forward_hook(lambda _, __, rows: rows.to(plan.arithmetic))
        else:
            for key, parameter in layer.named_parameters(recurse=False):
                setattr(layer, key, in_arithmetic(parameter))
