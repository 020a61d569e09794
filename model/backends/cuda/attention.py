"""Attention on the GPU: a CUDA kernel for decoding, and torch's attention for prefill."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...networks.gpt import GPT, attend
from ...networks.masks import attention_mask
from .gpu import CudaGpu
from .kernels import Source, format_number
from .products import NO_NORM, Norm

Attend = Callable[[int, Tensor, Tensor, Tensor | None], Tensor]  # as `Attention.of_rows`
LARGEST_HEAD = 256
_THREADS = 256
LEAST_SPAN = 256  # cached tokens per block; with fewer, merging costs more than it saves
MOST_SPLITS = 16


def padded_size(head_size: int) -> int:
    """Returns the head size in the KV cache, which is padded to a multiple of 8."""
    return -(-head_size // 8) * 8


class Attention:
    def __init__(self, gpu: CudaGpu, network: GPT, arithmetic: torch.dtype) -> None:
        self._gpu, self._network, config = gpu, network, network.config
        source = Source.of("attention", SIZE=config.head_size, FORMAT=format_number(arithmetic))
        self._kernel = gpu.kernel(source, "attend")
        self._options = [
            self._options_of(layer, block.attention)
            for layer, block in enumerate(network.transformer.layers)
        ]
        self._blocks = 2 * gpu.processors  # enough to fill the GPU
        self._partials = gpu.empty(self._blocks, 2 + padded_size(config.head_size))
        self._arrived = gpu.empty(self._blocks, dtype=torch.int32).zero_()

    def _options_of(self, layer: int, attention: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Returns the layer's kernel arguments that come before `cos_sin`, and those after it."""
        config, query, key = self._network.config, NO_NORM, NO_NORM
        if config.qk_norm:
            query = Norm.of(attention.q_layernorm, config.norm)
            key = Norm.of(attention.k_layernorm, config.norm)
        norms = query.kind, query.gain, query.shift, key.gain, key.shift, query.eps
        rotary, pattern = config.rotary_of(layer), config.pattern_of(layer)
        rotation = (rotary.channels // 2, rotary.interleaved) if rotary else (0, 0)
        before = layer, config.heads, config.kv_heads, *norms
        scores = float(config.score_scale), float(config.attention_cap or 0)
        return before, (*rotation, self._network.slopes, *pattern, *scores)

    def _run(
        self, layer: int, places: Tensor, qkv: Tensor, cos_sin: Tensor | None, splits: int
    ) -> Tensor:
        config, (before, after) = self._network.config, self._options[layer]
        out = self._gpu.empty(len(places), config.query_width)
        self._kernel(
            len(places) * config.heads * max(splits, 1),
            _THREADS if splits else 32,
            *(places, qkv, out, *before, cos_sin, *after),
            *(splits, LEAST_SPAN, self._partials, self._arrived),
            early=True,
        )
        return out

    def of_rows(self, layer: int, places: Tensor, qkv: Tensor, cos_sin: Tensor | None) -> Tensor:
        """Returns attention for rows of one token each, which may be from any texts."""
        config = self._network.config
        if len(places) > 1:  # a row may attend to another row, so cache all keys and values first
            self._run(layer, places, qkv, cos_sin, splits=0)
        fitting = self._blocks // (len(places) * config.heads)
        splits = min(max(1, fitting), MOST_SPLITS, -(-config.context // LEAST_SPAN))
        return self._run(layer, places, qkv, cos_sin, splits)

    def of_prompt(self, cache: Tensor, start: int, end: int) -> Attend:
        """Returns a function like `of_rows` that prefills tokens `start` to `end` into `cache`."""
        config, slopes = self._network.config, self._network.slopes
        positions = torch.arange(start, end, device=cache.device)[None]
        masks = {
            sparsity: attention_mask(config, sparsity, slopes, positions, end, cache.dtype)
            for sparsity in set(map(config.sparsity_of, range(config.layers)))
        }
        seen = cache[..., :end, : config.head_size]

        def of_layer(layer: int, places: Tensor, qkv: Tensor, cos_sin: Tensor | None) -> Tensor:
            out = self._run(layer, places, qkv, cos_sin, splits=0)
            heads = out.view(1, -1, config.heads, config.head_size).transpose(1, 2)
            keys, values = seen[layer]
            mask = masks[config.sparsity_of(layer)]
            heads.copy_(attend(config, heads.to(cache.dtype), keys, values, mask))
            return out

        return of_layer
