"""Adapters for models whose weights transformers rearranges as it loads them.

An adapter uses the names of the loaded modules. A multimodal model's files use other names, and a
mixture of experts stores one matrix per expert where the loaded module has one stacked tensor.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mpu_compat.messages import Message

from ..errors import Unsupported
from . import adapters
from .options import Options
from .record import StandardForm, Tensors, Weight
from .skeleton import as_in_files, skeleton_of

_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<depth>(?:\.base_layer)*)"
    r"\.lora_(?P<factor>[AB])(?:\.default)?\.weight"
)
_CHANGES_HELD = 4  # a layer's experts are read in turn, each from two or three stacks


def as_stored(
    base: StandardForm, config: Options, adapter: Tensors
) -> tuple[StandardForm, Tensors]:
    """Returns the base with its experts' changes added, and the rest of the adapter renamed."""
    settings, weights = base[0], dict(base[1])
    modules = {name: adapters.module_of(name) for name in adapter}
    as_named = all(f"{module}.weight" in weights for module in modules.values())
    if as_named or (network := skeleton_of(settings)) is None:
        return base, adapter
    parameters = dict(network.named_parameters(remove_duplicate=False))

    def in_files(name: str, tensor: Tensor) -> dict[str, Tensor]:
        found = {name: tensor}
        return found if name in weights else as_in_files(network, found)

    rest = dict(adapter)
    change = lru_cache(_CHANGES_HELD)(lambda name, product: in_files(name, product()))
    for name, keys in _stacks(parameters, config, adapter).items():
        down, up = (rest.pop(key) for key in keys)
        holder = network.get_submodule(name.rpartition(".")[0])
        flipped = getattr(holder, "is_transposed", False)
        product = _product(name, parameters[name].shape, down, up, flipped, config)
        for stored, part in in_files(name, parameters[name]).items():
            if stored not in weights or weights[stored].shape != part.shape:
                adapters.misfit(name)
            adding = partial(_add, partial(change, name, product), stored)
            weights[stored] = weights[stored].computed(adding)

    renamed = {}
    for key, weight in rest.items():
        module = modules[key]
        if (parameter := parameters.get(name := f"{module}.weight")) is not None:
            [stored, *others] = in_files(name, parameter)
            if others:
                raise Unsupported(
                    Message("a LoRA on {}, which is stored in parts", module), adapters.MERGE_IT
                )
            if stored in weights:
                key = key.replace(module, stored.removesuffix(".weight"), 1)
        renamed[key] = weight
    return (settings, weights), renamed


def _add(changes: Callable[[], dict[str, Tensor]], name: str, matrix: Tensor) -> Tensor:
    return matrix.add_(changes()[name])


def _stacks(parameters: dict[str, Any], config: Options, adapter: Tensors) -> dict[str, list[str]]:
    """Returns the keys of LoRA's A and B for each stacked tensor in `target_parameters`.

    peft wraps a module once for each of its targets, the first innermost, and a key tells only
    how deep its wrapper lies.
    """
    listed = config.get("target_parameters")
    endings = tuple(f".{name}" for name in listed) if isinstance(listed, list) else ()
    targets = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.dim() == 3 and f".{name}".endswith(endings):
            targets[name.rpartition(".")[0]].append(name)
    factors: dict[str, dict[str, str]] = defaultdict(dict)
    for key in adapter:
        if (found := _FACTOR.fullmatch(key)) and (names := targets.get(found["module"])):
            if (depth := found["depth"].count(".")) >= len(names):
                adapters.misfit(key)
            factors[names[-1 - depth]][found["factor"]] = key
    for name, keys in factors.items():
        if len(keys) < 2:
            adapters.misfit(name)
    return {name: [keys["A"], keys["B"]] for name, keys in factors.items()}


def _product(
    name: str, shape: torch.Size, down: Weight, up: Weight, flipped: bool, config: Options
) -> Callable[[], Tensor]:
    """Returns a function that computes the change to a stack of [experts, outputs, inputs].

    With `flipped`, the stack is [experts, inputs, outputs].
    """
    experts, outputs, inputs = (shape[0], shape[2], shape[1]) if flipped else shape
    rank = down.shape[0] // experts if down.shape else 0
    if not rank or (down.shape, up.shape) != ((experts * rank, inputs), (outputs, rank * experts)):
        adapters.misfit(name)
    scale = adapters.scale_of(config, name, rank)

    def compute() -> Tensor:
        downs = down.read().float().view(experts, rank, inputs)
        ups = up.read().float().view(outputs, rank, experts).permute(2, 0, 1)
        change = torch.bmm(ups * scale, downs)
        return change.transpose(1, 2) if flipped else change

    return compute
