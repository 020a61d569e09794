"""The transformer: GPT-2's block and every variant of it that `GPTConfig` describes.

Modules have Megatron's names. Shapes: R rows, T new tokens, S tokens that can be seen, H query
heads, G key/value heads, D head size, C width. The KV cache is [layers, 2, R, G, S, D].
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
from .formats import Head, Linear, soft_capped
from .masks import attention_mask
from .positions import Rotary, alibi_slopes, sinusoids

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
    return nn.LayerNorm(size, config.eps, bias=False)  # apex's LayerNorm requires a bias


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        qkv = config.qkv_width
        self.query_key_value = Linear(config.width, qkv, config.has_bias("query_key_value"))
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
            untouched = not (config.qk_norm or rotate)  # then a view of both saves a launch
            fresh = heads[:, config.heads :] if untouched else torch.cat([key, value], dim=1)
            fresh = fresh.unflatten(1, (2, -1)).transpose(0, 1)  # [2, R, G, T, D]
            cache.scatter_(3, positions[None, :, None, :, None].expand_as(fresh), fresh)
            key, value = cache
        attended = attend(config, query, key, value, mask, self.drop.rate)
        output: Tensor = self.dense(attended.transpose(1, 2).flatten(2))
        return output


def attend(
    config: GPTConfig,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
) -> Tensor:
    """Returns [R, H, T, D]. No mask means plain causal attention over the new tokens alone."""
    rows, heads, _, size = query.shape
    groups = key.shape[1]
    fused = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=config.attention_scale)
    if mask is None:
        if groups < heads:
            key, value = (part.repeat_interleave(heads // groups, dim=1) for part in (key, value))
        return fused(query, key, value, is_causal=True)
    # Fold each group's query heads into the token axis, so that the KV cache is never copied.
    grouped = query.reshape(rows, groups, -1, size)
    if not config.attention_cap:
        return fused(grouped, key, value, mask).reshape(query.shape)
    scores = soft_capped((grouped * config.score_scale @ key.mT).float(), config.attention_cap)
    probabilities = F.dropout((scores + mask).softmax(dim=-1), dropout).to(value.dtype)
    return (probabilities @ value).reshape(query.shape)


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
        self.config = config
        self.input_layernorm = _norm(config, config.width)
        self.attention = Attention(config)
        if not config.shared_norm:
            self.post_attention_layernorm = _norm(config, config.width)
        self.mlp = MLP(config)
        self.attention_output_layernorm, self.mlp_output_layernorm = (
            _norm(config, config.width) if config.output_norms else nn.Identity() for _ in range(2)
        )
        self.drop = Dropout()

    def forward(self, x: Tensor, inputs: AttentionInputs, last: int) -> Tensor:
        normed = self.input_layernorm(x)
        attended = x + self.drop(self.attention_output_layernorm(self.attention(normed, inputs)))
        if self.config.shared_norm:
            normed = normed[:, -last:]
        else:
            mlp_input = x if self.config.parallel_residual else attended
            normed = self.post_attention_layernorm(mlp_input[:, -last:])
        change = self.mlp_output_layernorm(self.mlp(normed))
        output: Tensor = attended[:, -last:] + self.drop(change)
        return output


class Transformer(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_layernorm = _norm(config, config.width)


class GPT(Network):
    frequencies: Tensor | None  # [each of `config.rotaries`, pairs of channels]
    slopes: Tensor | None
    sinusoids: Tensor | None

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config, self._rotaries = config, config.rotaries
        self.word_embeddings = VocabParallelEmbedding(config.vocab, config.width)
        positions = config.position_offset + config.context
        if config.positions == "learned":
            self.position_embeddings = VocabParallelEmbedding(positions, config.width)
        if config.embedding_norm:
            self.embedding_layernorm = _norm(config, config.width)
        self.drop = Dropout()
        self.transformer = Transformer(config)
        bias = nn.Parameter(torch.zeros(config.vocab)) if config.has_bias("head") else None
        self.head = Head(Linear.of(self.word_embeddings.weight, bias), cap=config.logit_cap)

        for name in ("frequencies", "slopes", "sinusoids"):
            self.register_buffer(name, None, persistent=False)
        if self._rotaries:
            self.frequencies = torch.stack([rotary.frequencies() for rotary in self._rotaries])
        if config.positions == "alibi":
            self.slopes = alibi_slopes(config.heads)
        if config.positions == "sinusoidal":
            self.sinusoids = sinusoids(torch.arange(positions, device="cpu"), config.width)

    def stack(self) -> nn.ModuleList:
        return self.transformer.layers

    def position_rows(self) -> Tensor | None:
        """Returns what is added to a token's embedding at each position, [context, C]."""
        learned = self.config.positions == "learned"
        rows = self.position_embeddings.weight if learned else self.sinusoids
        return None if rows is None else rows[self.config.position_offset :]

    def rope_frequencies(self) -> dict[Rotary, Tensor]:
        return {} if self.frequencies is None else dict(zip(self._rotaries, self.frequencies))

    def look_up(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        x: Tensor = self.word_embeddings(tokens).to(dtype)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if (rows := self.position_rows()) is not None:
            x = x + F.embedding(positions, rows).to(dtype)
        return x

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, cache: Tensor | None, last: int
    ) -> Tensor:
        config, count, dtype = self.config, tokens.shape[1], self.arithmetic
        span = count if cache is None else cache.shape[4]
        rotations = self.rotations(positions, dtype)
        masks = {
            sparsity: attention_mask(config, sparsity, self.slopes, positions, span, dtype)
            for sparsity in set(map(config.sparsity_of, range(config.layers)))
        }
        x = self.look_up(tokens, positions, dtype)
        if config.embedding_norm:
            x = self.embedding_layernorm(x)
        x = self.drop(x)
        for layer, block in enumerate(self.transformer.layers):
            inputs = AttentionInputs(
                positions,
                rotations.get(config.rotary_of(layer)),
                masks[config.sparsity_of(layer)],
                None if cache is None else cache[layer],
            )
            x = block(x, inputs, last if layer == config.layers - 1 else count)
        hidden: Tensor = self.transformer.final_layernorm(x)
        return hidden

    def rotations(self, positions: Tensor, dtype: torch.dtype) -> dict[Rotary | None, Rotation]:
        """Returns a function for each RoPE that applies it to heads at these positions."""
        rotations: dict[Rotary | None, Rotation] = {}
        for rotary, frequencies in self.rope_frequencies().items():
            angles = positions[:, None, :, None].float() * frequencies  # [R, 1, T, pairs]
            cos, sin = ((part * rotary.gain).to(dtype) for part in (angles.cos(), angles.sin()))
            rotations[rotary] = partial(rotary.rotate, cos=cos, sin=sin)
        return rotations
