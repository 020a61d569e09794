"""The GPT network as a table of the kernels' operations, over buffers of its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpu_compat.files.stored import aligned_empty

from ...networks.config import Activation
from ...networks.formats import BF16, FP16, FP32, INT4, INT8
from ...networks.gpt import GPT
from . import matmul, operations, simd, tiles, vectors
from .int4 import TiledInt4
from .operations import Add, Attention, Gate, Norm, Product, Rope, bits_of, row_of

Row = list[int]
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


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def product(
    layer: Any, x: int, out: int, packed: int, activation: int = vectors.LINEAR
) -> list[Row]:
    """Returns the operations of a linear layer. `x`, `out` and `packed` are addresses."""
    assert layer.weight.is_contiguous() and isinstance(layer, TiledInt4) == (layer.format == INT4)
    assert layer.bias is None or layer.bias.dtype == torch.float32
    record = Product(
        x=x,
        out=out,
        inputs=layer.input_size,
        outputs=layer.output_size,
        kind=_KINDS[layer.format],
        weights=_address(layer.weight),
        scale=_address(layer.scale if layer.format == INT8 else None),
        bias=_address(layer.bias),
        activation=activation,
        packed=packed,
    )
    codes = [operations.PACK, operations.MATMUL]
    if record.scale or record.bias or activation != vectors.LINEAR:
        codes.append(operations.FINISH)
    return [row_of(code, record) for code in codes]


class Program:
    """The caller fills `x` with embeddings, and `cos_sin`. The hidden states come out in `x`."""

    def __init__(self, network: GPT, max_tokens: int) -> None:
        self._config = config = network.config
        self._slopes = network.slopes
        self.widest = max(config.width, config.query_width, config.inner)

        def buffer(size: int) -> Tensor:
            return aligned_empty((max_tokens + tiles.BLOCK, size), torch.float32)

        self.x, self._normed, self._change = (buffer(config.width) for _ in range(3))
        self.cos_sin = {rotary: buffer(rotary.channels) for rotary in config.rotaries}
        self._qkv = buffer(config.qkv_width)
        self._attended = buffer(config.query_width)
        self._packed = buffer(matmul.packed_floats(self.widest))
        self._inner, self._gates = buffer(config.inner), buffer(2 * config.inner * config.gated)

        table = []
        if config.embedding_norm:
            table.append(self._norm(network.embedding_layernorm, self.x, self.x))
        for layer, block in enumerate(network.transformer.layers):
            table += self._until_cached(layer, block)
            needed_for_cache = len(table)
            table += self._rest_of_block(layer, block)
        table.append(self._norm(network.transformer.final_layernorm, self.x, self.x))
        self.whole = np.array(table, np.int64)
        self.cache_only = self.whole[:needed_for_cache]

    def _product(
        self, layer: Any, x: Tensor, out: Tensor, activation: int = vectors.LINEAR
    ) -> list[Row]:
        return product(layer, _address(x), _address(out), _address(self._packed), activation)

    def _norm(self, norm: Any, x: Tensor, out: Tensor, heads: int = 1) -> Row:
        centred = self._config.norm == "layer"
        record = Norm(
            x=_address(x),
            out=_address(out),
            stride=x.stride(0),
            vectors=heads,
            size=len(norm.weight),
            weight=_address(norm.weight),
            bias=_address(norm.bias if centred else None),
            eps=bits_of(norm.eps),
            centred=centred,
        )
        return row_of(operations.NORMALISE, record)

    def _attention(self, layer: int) -> Attention:
        config = self._config
        window, stripe, patterns = config.pattern_of(layer)
        return Attention(
            qkv=_address(self._qkv),
            out=_address(self._attended),
            heads=config.heads,
            kv_heads=config.kv_heads,
            size=config.head_size,
            layer=layer,
            window=window,
            stripe=stripe,
            patterns=patterns,
            slopes=_address(self._slopes),
            scale=bits_of(config.score_scale),
            cap=bits_of(config.attention_cap or 0),
        )

    def _until_cached(self, layer: int, block: Any) -> list[Row]:
        config, qkv, attention = self._config, self._qkv, block.attention
        table = [self._norm(block.input_layernorm, self.x, self._normed)]
        table += self._product(attention.query_key_value, self._normed, qkv)
        if config.qk_norm:
            keys = qkv[:, config.query_width :]
            table.append(self._norm(attention.q_layernorm, qkv, qkv, config.heads))
            table.append(self._norm(attention.k_layernorm, keys, keys, config.kv_heads))
        if rotary := config.rotary_of(layer):
            rope = Rope(
                x=_address(qkv),
                stride=qkv.stride(0),
                heads=config.heads + config.kv_heads,
                size=config.head_size,
                pairs=rotary.channels // 2,
                interleaved=rotary.interleaved,
                cos_sin=_address(self.cos_sin[rotary]),
            )
            table.append(row_of(operations.ROTATE, rope))
        return [*table, row_of(operations.STORE_KV, self._attention(layer))]

    def _rest_of_block(self, layer: int, block: Any) -> list[Row]:
        config = self._config
        table = [row_of(operations.ATTEND, self._attention(layer))]
        table += self._product(block.attention.dense, self._attended, self._change)
        addition, mlp_norm = self._add_change(block.attention_output_layernorm), []
        if not config.shared_norm:
            mlp_norm = [self._norm(block.post_attention_layernorm, self.x, self._normed)]
        table += mlp_norm + addition if config.parallel_residual else addition + mlp_norm
        return table + self._mlp(block.mlp) + self._add_change(block.mlp_output_layernorm)

    def _mlp(self, mlp: Any) -> list[Row]:
        config, inner = self._config, self._inner
        activation = _ACTIVATIONS[config.activation]
        if config.gated:
            gate = Gate(_address(self._gates), _address(inner), config.inner, activation)
            table = self._product(mlp.dense_h_to_4h, self._normed, self._gates)
            table.append(row_of(operations.GATE, gate))
        else:
            table = self._product(mlp.dense_h_to_4h, self._normed, inner, activation)
        return table + self._product(mlp.dense_4h_to_h, inner, self._change)

    def _add_change(self, output_norm: Any) -> list[Row]:
        change, config = self._change, self._config
        table = [self._norm(output_norm, change, change)] if config.output_norms else []
        return [
            *table,
            row_of(operations.ADD, Add(_address(self.x), _address(change), config.width)),
        ]
