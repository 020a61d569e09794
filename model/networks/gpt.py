"""The transformer: GPT-2's block and every variant of it that `GPTConfig` describes.

Modules have Megatron's names. Shapes: R rows, T new tokens, S tokens that can be seen, H query
heads, G key/value heads, D head size, C width. The cache is [layers, 2, R, G, S, D].
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.layer_norm import LayerNorm
from mpu_compat.layers import VocabParallelEmbedding

from .base import Network
from .config import Activation, GPTConfig
from .dropout import Dropout
from .formats import Head, Linear
from .masks import attention_mask
from .positions import alibi_slopes

Rotation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
}


class AttentionInputs(NamedTuple):
    """What one layer's attention needs beside the hidden states."""

    positions: Tensor  # [R, T]
    rotate: Rotation | None
    mask: Tensor | None
    cache: Tensor | None  # [2, R, G, S, D]


def _norm(config: GPTConfig, size: int) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(size, config.eps)
    if config.has_bias("norm"):
        return LayerNorm(size, config.eps)
    return nn.LayerNorm(size, config.eps, bias=False)  # apex's has no such form


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        mixed = config.query_width + 2 * config.kv_width  # all queries, all keys, all values
        self.query_key_value = Linear(config.width, mixed, config.has_bias("query_key_value"))
        self.dense = Linear(config.query_width, config.width, config.has_bias("dense"))
        self.drop = Dropout("attention")
        if config.qk_norm:
            self.q_layernorm = _norm(config, config.head_size)
            self.k_layernorm = _norm(config, config.head_size)

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        config, (positions, rotate, mask, cache) = self.config, inputs
        heads = self.query_key_value(x).unflatten(-1, (-1, config.head_size)).transpose(1, 2)
        query, key, value = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if config.qk_norm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        if rotate:
            query, key = rotate(query), rotate(key)
        if cache is not None:
            untouched = not (config.qk_norm or rotate)  # then one view holds both: a launch less
            fresh = heads[:, config.heads :] if untouched else torch.cat([key, value], dim=1)
            fresh = fresh.unflatten(1, (2, -1)).transpose(0, 1)  # [2, R, G, T, D]
            cache.scatter_(3, positions[None, :, None, :, None].expand_as(fresh), fresh)
            key, value = cache
        attended = attend(query, key, value, mask, self.drop.rate)
        output: Tensor = self.dense(attended.transpose(1, 2).flatten(2))
        return output


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """[R, H, T, D]. No mask means plain causal attention over the new tokens alone."""
    rows, heads, _, size = query.shape
    groups = key.shape[1]
    if mask is None:
        if groups < heads:
            key, value = (part.repeat_interleave(heads // groups, dim=1) for part in (key, value))
        return F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True)
    # A group's heads count as more tokens of one head, so that the cache is never copied.
    grouped = query.reshape(rows, groups, -1, size)
    return F.scaled_dot_product_attention(grouped, key, value, mask, dropout).reshape(query.shape)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activate, self.gated = ACTIVATIONS[config.activation], config.gated
        bias = config.has_bias("mlp")
        self.dense_h_to_4h = Linear(config.width, (1 + config.gated) * config.inner, bias)
        self.dense_4h_to_h = Linear(config.inner, config.width, bias)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.dense_h_to_4h(x)
        if self.gated:
            gate, linear = inner.chunk(2, dim=-1)
            inner = self.activate(gate) * linear
        else:
            inner = self.activate(inner)
        output: Tensor = self.dense_4h_to_h(inner)
        return output


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.parallel_residual = config.parallel_residual
        self.input_layernorm = _norm(config, config.width)
        self.attention = Attention(config)
        self.post_attention_layernorm = _norm(config, config.width)
        self.mlp = MLP(config)
        self.drop = Dropout()

    def forward(self, x: Tensor, inputs: AttentionInputs, last: int) -> Tensor:
        attended = x + self.drop(self.attention(self.input_layernorm(x), inputs))
        read = x if self.parallel_residual else attended
        change = self.mlp(self.post_attention_layernorm(read[:, -last:]))
        output: Tensor = attended[:, -last:] + self.drop(change)
        return output


class Transformer(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_layernorm = _norm(config, config.width)


class GPT(Network):
    frequencies: Tensor | None
    slopes: Tensor | None

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings = VocabParallelEmbedding(config.vocab, config.width)
        if config.positions == "learned":
            self.position_embeddings = VocabParallelEmbedding(config.context, config.width)
        if config.embedding_norm:
            self.embedding_layernorm = _norm(config, config.width)
        self.drop = Dropout()
        self.transformer = Transformer(config)
        self.head = Head(Linear.of(self.word_embeddings.weight, None))
        frequencies = config.rotary.frequencies() if config.rotary else None
        slopes = alibi_slopes(config.heads) if config.positions == "alibi" else None
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("slopes", slopes, persistent=False)

    def stack(self) -> nn.ModuleList:
        return self.transformer.layers

    def look_up(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        x: Tensor = self.word_embeddings(tokens).to(dtype)
        if self.config.positions == "learned":
            x = x + self.position_embeddings(positions).to(dtype)
        return x

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, cache: Tensor | None, last: int
    ) -> Tensor:
        config, count, dtype = self.config, tokens.shape[1], self.arithmetic
        span = count if cache is None else cache.shape[4]
        rotate = self.rotation(positions, dtype)
        masks = {
            sparsity: attention_mask(config, sparsity, self.slopes, positions, span, dtype)
            for sparsity in set(map(config.sparsity_of, range(config.layers)))
        }
        x = self.look_up(tokens, positions, dtype)
        if config.embedding_norm:
            x = self.embedding_layernorm(x)
        x = self.drop(x)
        for layer, block in enumerate(self.transformer.layers):
            own_cache = None if cache is None else cache[layer]
            inputs = AttentionInputs(positions, rotate, masks[config.sparsity_of(layer)], own_cache)
            x = block(x, inputs, last if layer == config.layers - 1 else count)
        hidden: Tensor = self.transformer.final_layernorm(x)
        return hidden

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> Rotation | None:
        if (rotary := self.config.rotary) is None or self.frequencies is None:
            return None
        angles = positions[:, None, :, None].float() * self.frequencies  # [R, 1, T, pairs]
        cos, sin = ((wave * rotary.gain).to(dtype) for wave in (angles.cos(), angles.sin()))
        return partial(rotary.rotate, cos=cos, sin=sin)
