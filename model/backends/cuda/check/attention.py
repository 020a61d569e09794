"""Checks one layer's attention on a random KV cache, at lengths that cover each code path."""

import torch
from torch import Tensor

from ....networks.gpt import attend
from ....networks.masks import attention_mask
from ..attention import LEAST_SPAN, MOST_SPLITS, padded_size
from ..backend import ROW_COUNTS, Fused
from ..sampler import NOWHERE
from .comparing import EXACT, ROUNDED, Mismatch, Noise, compare


def check_attention(backend: Fused, noise: Noise) -> None:
    """Checks one layer for each combination of attention pattern and RoPE."""
    config = backend.network.config
    kinds = {(config.pattern_of(n), config.rotary_of(n)): n for n in range(config.layers)}
    for ((window, _, _), _), layer in kinds.items():
        # Past this length each block's span exceeds the minimum, and a sliding window has moved.
        longest = max(LEAST_SPAN * MOST_SPLITS, window if window < backend.context else 0)
        length = min(backend.context, longest + LEAST_SPAN + 45)
        shape = 2, 1, config.kv_heads, length, padded_size(config.head_size)
        cache = noise(*shape, dtype=backend.arithmetic)
        cache[..., config.head_size :] = 0
        last, edges = length - 1, {0, 1, LEAST_SPAN - 1, LEAST_SPAN, window, length // 2}
        for positions in ([last], [last - 1, last], sorted(at for at in edges if at < length)):
            _check_rows(backend, noise, layer, cache, [at for at in positions if at >= 0])
        if length > 1 and window != 1:
            _check_overflow(backend, noise, layer, cache)


def _attended(backend: Fused, layer: int, cache: Tensor, at: list[int], qkv: Tensor) -> Tensor:
    """Runs the attention kernel for the positions `at`. Any further rows of `qkv` are padding.

    `cache` is one layer's KV cache, [2, 1, G, S, padded D].
    """
    start = cache.data_ptr() - layer * cache.nbytes  # the address that layer 0 would have
    table = [(start, cache.shape[3], position, 0) for position in at]
    places = torch.tensor(table + [(*NOWHERE, 0)] * (len(qkv) - len(at))).to(cache.device)
    cos_sin = backend.kernels.embedded(places)[1].get(backend.network.config.rotary_of(layer))
    return backend.kernels.attention.of_rows(layer, places, qkv, cos_sin)[: len(at)]


def _check_overflow(backend: Fused, noise: Noise, layer: int, cache: Tensor) -> None:
    """Checks that inf and NaN reach the output, since that is how an overflow is detected."""
    config = backend.network.config
    qkv = noise(1, config.qkv_width)
    damaged = qkv.clone()
    damaged.view(torch.int32)[:, -config.kv_width :] = 0x7FFFFFFF  # the NaN that a GPU makes
    results = [_attended(backend, layer, cache, [1], damaged)]
    for key in (torch.inf, -torch.inf):
        cache[0, :, :, 0, 0] = key
        results.append(_attended(backend, layer, cache, [1], qkv))
    if torch.cat(results).isfinite().any():
        raise Mismatch("their attention hides an overflow")


def _check_rows(backend: Fused, noise: Noise, layer: int, cache: Tensor, at: list[int]) -> None:
    network, config, count = backend.network, backend.network.config, len(at)
    rows = min(rows for rows in ROW_COUNTS if rows >= count)
    qkv = noise(rows, config.qkv_width) + 0.5
    if config.attention_cap:  # make the scores large enough to be capped
        qkv[:, : config.query_width] *= config.attention_cap / 4
    ours = _attended(backend, layer, cache, at, qkv)

    positions, seen = torch.tensor([at]).to(cache.device), cache[..., : config.head_size]
    query, key, value = _heads(backend, layer, qkv[None, :count], positions)
    written = seen[:, :, :, positions[0]].float()
    compare("their KV cache", written, torch.stack([key, value]), ROUNDED)
    sparsity, length = config.sparsity_of(layer), cache.shape[3]
    mask = attention_mask(config, sparsity, network.slopes, positions, length, torch.float32)
    keys, values = seen.float()
    exact = attend(config, query, keys, values, mask)[0].transpose(0, 1).flatten(1)
    compare("their attention", ours, exact, EXACT, exact.square().mean(1, keepdim=True).sqrt())


def _heads(backend: Fused, layer: int, qkv: Tensor, positions: Tensor) -> list[Tensor]:
    """Returns the queries, keys and values, each [1, heads, tokens, D]."""
    network, config = backend.network, backend.network.config
    heads = qkv.unflatten(-1, (-1, config.head_size)).transpose(1, 2)
    query, key, value = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
    if config.qk_norm:
        attention = network.stack()[layer].get_submodule("attention")
        query = attention.get_submodule("q_layernorm")(query)
        key = attention.get_submodule("k_layernorm")(key)
    if rotate := network.rotations(positions, torch.float32).get(config.rotary_of(layer)):
        query, key = rotate(query), rotate(key)
    return [query, key, value]
