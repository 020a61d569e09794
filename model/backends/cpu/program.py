"""The GPT network as a table of the kernels' operations, over buffers of its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpu_compat.files.stored import aligned_empty

from ...networks.config import Activation
from ...networks.formats import BF16, FP16, FP32, INT4, INT8
from ...networks.gpt import GPT
from . import kernels, matmul, simd, tiles, vectors

Operation = list[int]
_KINDS = {
    FP32: simd.FLOAT32,
    FP16: simd.FLOAT16,
    BF16: simd.BFLOAT16,
    INT8: simd.INT8,
    INT4: simd.INT4,
}
_ACTIVATIONS: dict[Activation, int] = {
    "gelu_tanh": vectors.GELU_TANH,
    "gelu": vectors.GELU,
    "silu": vectors.SILU,
    "relu": vectors.RELU,
    "squared_relu": vectors.SQUARED_RELU,
}


def _operation(*fields: Tensor | int | None) -> Operation:
    numbers = [f.data_ptr() if isinstance(f, Tensor) else int(f or 0) for f in fields]
    return numbers + [0] * (kernels.FIELDS - len(numbers))


def product(
    layer: Any,
    x: Tensor | int,
    out: Tensor | int,
    packed: Tensor | int,
    activation: int = vectors.LINEAR,
) -> list[Operation]:
    weight, bias = layer.weight, layer.bias
    assert weight.is_contiguous() and (bias is None or bias.dtype == torch.float32)
    outputs, size = layer.output_size, layer.input_size
    scale = layer.scale if layer.format == INT8 else None
    fields = (x, out, size, outputs, _KINDS[layer.format], weight, scale, bias, activation, packed)
    plain = scale is None and bias is None and activation == vectors.LINEAR
    codes = [kernels.PACK, kernels.MATMUL] + ([] if plain else [kernels.FINISH])
    return [_operation(code, *fields) for code in codes]


class Program:
    """Put the tokens' embeddings in `x` and their `waves`; the hidden states come out in `x`."""

    def __init__(self, network: GPT, max_tokens: int) -> None:
        self._config = config = network.config
        self._slopes = network.slopes
        self.widest = max(config.width, config.query_width, config.inner)

        def buffer(size: int) -> Tensor:
            return aligned_empty((max_tokens + tiles.BLOCK, size), torch.float32)

        self.x, self._normed, self._change = (buffer(config.width) for _ in range(3))
        self.waves = buffer(config.rotary.channels if config.rotary else 0)
        self._mixed = buffer(config.query_width + 2 * config.kv_width)
        self._attended = buffer(config.query_width)
        self._packed = buffer(matmul.packed_floats(self.widest))
        self._inner, self._gates = buffer(config.inner), buffer(2 * config.inner * config.gated)

        table = []
        if config.embedding_norm:
            table.append(self._norm(network.embedding_layernorm, self.x))
        for layer, block in enumerate(network.transformer.layers):
            table += self._until_cached(layer, block)
            needed_for_cache = len(table)
            table += self._rest_of_block(layer, block)
        table.append(self._norm(network.transformer.final_layernorm, self.x))
        self.whole = np.array(table, np.int64)
        self.cache_only = self.whole[:needed_for_cache]

    def _norm(self, norm: Any, out: Tensor) -> Operation:
        return self._norms(norm, self.x, out, 1)

    def _norms(self, norm: Any, x: Tensor, out: Tensor, count: int) -> Operation:
        eps, centred = int(np.float32(norm.eps).view(np.int32)), self._config.norm == "layer"
        shape = (x.stride(0), count, len(norm.weight))
        bias = norm.bias if centred else None
        return _operation(kernels.NORMALISE, x, out, *shape, norm.weight, bias, eps, centred)

    def _attention(self, code: int, layer: int) -> Operation:
        config, pattern = self._config, self._config.pattern_of(layer)
        shape = config.heads, config.kv_heads, config.head_size
        return _operation(code, self._mixed, self._attended, *shape, layer, *pattern, self._slopes)

    def _until_cached(self, layer: int, block: Any) -> list[Operation]:
        config, mixed, attention = self._config, self._mixed, block.attention
        table = [self._norm(block.input_layernorm, self._normed)]
        table += product(attention.query_key_value, self._normed, mixed, self._packed)
        if config.qk_norm:
            keys = mixed[:, config.query_width :]
            table.append(self._norms(attention.q_layernorm, mixed, mixed, config.heads))
            table.append(self._norms(attention.k_layernorm, keys, keys, config.kv_heads))
        if rotary := config.rotary:
            heads = mixed.stride(0), config.heads + config.kv_heads, config.head_size
            pairs = rotary.channels // 2, rotary.interleaved
            table.append(_operation(kernels.ROTATE, mixed, *heads, *pairs, self.waves))
        return [*table, self._attention(kernels.REMEMBER, layer)]

    def _rest_of_block(self, layer: int, block: Any) -> list[Operation]:
        config, normed, packed = self._config, self._normed, self._packed
        add_change = _operation(kernels.ADD, self.x, self._change, config.width)
        second_norm = self._norm(block.post_attention_layernorm, normed)
        table = [self._attention(kernels.ATTEND, layer)]
        table += product(block.attention.dense, self._attended, self._change, packed)
        table += (
            [second_norm, add_change] if config.parallel_residual else [add_change, second_norm]
        )

        activation, inner = _ACTIVATIONS[config.activation], self._inner
        if config.gated:
            table += product(block.mlp.dense_h_to_4h, normed, self._gates, packed)
            table.append(_operation(kernels.GATE, self._gates, inner, config.inner, activation))
        else:
            table += product(block.mlp.dense_h_to_4h, normed, inner, packed, activation)
        return [*table, *product(block.mlp.dense_4h_to_h, inner, self._change, packed), add_change]
