"""Merges tensor-parallel shards into whole weights, with the rows in our network's order."""

from functools import partial

import torch
from torch import Tensor

from mpu_compat.files.stored import aligned_empty

from ...errors import ModelError
from ...networks.config import GPTConfig
from ..record import HEAD, Tensors, Weight
from .recipe import Recipe

_OUTPUTS = ("attention.dense.", "mlp.dense_4h_to_h.")  # split by columns; the others by rows


def merged(ranks: list[Tensors], config: GPTConfig, recipe: Recipe, sort_heads: bool) -> Tensors:
    """Merges the ranks lazily. A shard of the wrong shape is left for `check_weights` to find."""
    weights = {}
    for name in ranks[0]:
        parts = [rank[name] for rank in ranks]
        if not parts[0].shape:
            weights[name] = parts[0]
        elif "query_key_value" in name:
            weights[name] = _query_key_value(parts, config, recipe, sort_heads)
        elif "dense_h_to_4h" in name and recipe.gated:
            weights[name] = _gated(parts, recipe.gate_second)
        elif "dense_h_to_4h" in name or name in ("word_embeddings.weight", HEAD):
            weights[name] = _joined(parts, 0)
        elif any(f"{part}weight" in name for part in _OUTPUTS):
            weights[name] = _joined(parts, len(parts[0].shape) - 1)
        elif any(f"{part}bias" in name for part in _OUTPUTS) and recipe.output_biases_add:
            weights[name] = _summed(parts, 1)
        elif "layernorm." in name:
            weights[name] = _norm(name, parts, recipe)
        else:
            weights[name] = parts[0]  # the same in every rank
    if recipe.one_norm_per_layer:
        first = {name: weight for name, weight in weights.items() if ".input_layernorm." in name}
        weights |= {n.replace(".input_", ".post_attention_"): w for n, w in first.items()}
    return weights


def _joined(parts: list[Weight], axis: int, sections: list[int] | None = None) -> Weight:
    """Concatenates shards. With `sections`, all first sections come first, then all second ones."""
    first = parts[0]
    if len(parts) == 1:
        return first
    sizes = sections or [first.shape[axis]]
    shape = tuple(n * len(parts) if i == axis else n for i, n in enumerate(first.shape))

    def read() -> Tensor:
        whole = aligned_empty(shape, first.dtype)
        targets = whole.split([size * len(parts) for size in sizes], axis)
        for rank, part in enumerate(parts):
            for target, size, piece in zip(targets, sizes, part.read().split(sizes, axis)):
                target.narrow(axis, rank * size, size).copy_(piece)
        return whole

    return Weight(shape, first.dtype, read)


def _summed(parts: list[Weight], factor: float) -> Weight:
    if len(parts) == 1:
        return parts[0]
    return parts[0].computed(lambda own: sum((p.read() for p in parts[1:]), own) * factor)


def _norm(name: str, parts: list[Weight], recipe: Recipe) -> Weight:
    weight = _summed(parts, 1 / len(parts)) if recipe.ranks_drift else parts[0]
    spared = recipe.norms_less_one == "all but the last" and "final_" in name
    if recipe.norms_less_one != "none" and name.endswith(".weight") and not spared:
        return weight.computed(lambda gains: gains + 1)
    return weight


def _gated(parts: list[Weight], gate_second: bool) -> Weight:
    weight = _joined(parts, 0, _divided([parts[0].shape[0]] * 2, 2))
    if gate_second:
        return weight.then(lambda rows: rows.unflatten(0, (2, -1)).flip(0), weight.shape)
    return weight


def _query_key_value(
    parts: list[Weight], config: GPTConfig, recipe: Recipe, sort_heads: bool
) -> Weight:
    if recipe.qkv_order == "by kind":
        widths = [config.query_width, config.kv_width, config.kv_width]
        return _joined(parts, 0, _divided(widths, len(parts)))
    weight = _joined(parts, 0)  # a shard may hold only part of a query group, so join first
    if recipe.qkv_order == "by channel":
        return weight.then(lambda rows: rows.unflatten(0, (-1, 3)).transpose(0, 1), weight.shape)
    return weight.then(partial(_ungrouped, config=config), weight.shape) if sort_heads else weight


def _ungrouped(rows: Tensor, config: GPTConfig) -> Tensor:
    size = config.head_size
    groups = rows.unflatten(0, (config.kv_heads, -1))
    kinds = groups.split([config.heads // config.kv_heads * size, size, size], dim=1)
    return torch.cat([kind.flatten(0, 1) for kind in kinds])


def _divided(sizes: list[int], count: int) -> list[int]:
    if any(size % count for size in sizes):
        raise ModelError("The checkpoint's shards do not divide evenly. Give a complete one.")
    return [size // count for size in sizes]
