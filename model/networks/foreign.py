"""Stores the large matrices of a transformers model in a 16-bit or quantised format."""

import copy
import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .formats import INT4, INT8, Linear, WeightFormat
from .quantised import Int4Linear, Int8Linear, QuantisedLinear

_QUANTISED = {INT8: Int8Linear, INT4: Int4Linear}


def _is_embedding(layer: nn.Module) -> bool:
    """Accepts `nn.Embedding`, and subclasses that take only ids, such as scaled embeddings."""
    return isinstance(layer, nn.Embedding) and (
        type(layer) is nn.Embedding
        or list(inspect.signature(type(layer).forward).parameters) == ["self", "input_ids"]
    )


def _look_up(embedding: nn.Embedding, arithmetic: torch.dtype, input_ids: Tensor) -> Tensor:
    """Casts only the rows that are needed, and runs the layer's own code on a table of those."""
    rows = F.embedding(input_ids, embedding.weight, embedding.padding_idx).to(arithmetic)
    if type(embedding) is nn.Embedding:
        return rows
    small: Any = copy.copy(embedding)
    small._parameters, small.padding_idx = {"weight": rows.flatten(0, -2)}, None
    places = torch.arange(input_ids.numel(), device=input_ids.device).view(input_ids.shape)
    return type(embedding).forward(small, places)


def store_in_format(network: Any, format: WeightFormat, arithmetic: torch.dtype) -> None:
    """Quantises linear layers if `format` asks for it, and casts small weights to `arithmetic`.

    Embeddings and unquantised linear layers keep their stored type. It may be called again to
    change the compute type.
    """

    def in_arithmetic(weight: Tensor) -> nn.Parameter:
        return nn.Parameter(weight.to(arithmetic), requires_grad=False)

    head = network.get_output_embeddings()
    for name, layer in list(network.named_modules()):
        is_lora = any(weight.requires_grad for weight in layer.parameters(recurse=False))
        if is_lora or isinstance(layer, Linear | QuantisedLinear):
            continue
        if type(layer) is nn.Linear:
            bias = None if layer.bias is None else in_arithmetic(layer.bias)
            if format in _QUANTISED and layer is not head:  # quantising hurts the head the most
                network.set_submodule(name, _QUANTISED[format](layer.weight, bias))
            else:  # the same parameter, so that a head stays tied to the embedding when both move
                weight: Any = layer.weight
                weight.data = weight.data.contiguous()
                network.set_submodule(name, Linear.of(weight, bias))
        elif _is_embedding(layer):
            layer.forward = partial(_look_up, layer, arithmetic)
        else:
            for key, parameter in layer.named_parameters(recurse=False):
                setattr(layer, key, in_arithmetic(parameter))


def bytes_in_format(
    network: Any, format: WeightFormat, stored: torch.dtype, arithmetic: torch.dtype
) -> int:
    """Returns the size of the weights after `store_in_format`. The network may be on `meta`."""
    head, sizes = network.get_output_embeddings(), {}
    for layer in network.modules():
        for name, weight in layer.named_parameters(recurse=False):
            is_linear = type(layer) is nn.Linear and name == "weight"
            if is_linear and format in _QUANTISED and layer is not head:
                sizes[id(weight), "quantised"] = format.matrix_bytes(*weight.shape)
            elif is_linear or _is_embedding(layer):
                sizes[id(weight), "stored"] = weight.numel() * format.float_type(stored).itemsize
            else:
                sizes[id(weight), "cast"] = weight.numel() * arithmetic.itemsize
    return sum(sizes.values()) + sum(buffer.nbytes for buffer in network.buffers())
