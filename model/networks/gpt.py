"""The GPT-2 network over a preallocated cache, with Megatron's layers and weight names.

Positions are data and no shape depends on them, so one step can be replayed as a CUDA graph.
Shapes: R rows, T new tokens, S cache slots in use, H heads, D head size, C width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.networks.config import GPTConfig, Sparsity
from mpu_compat.layer_norm import LayerNorm
from mpu_compat.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding


def sparse_visibility(sparsity: Sparsity, heads: int, positions: Tensor, slots: Tensor) -> Tensor:
    """[R, H, T, S]: which slots the sparse pattern allows, causality aside."""
    own_window = positions[:, None, :, None] // sparsity.window == slots // sparsity.window
    stripe_from_end = (sparsity.window - 1 - slots % sparsity.window) // sparsity.stripe
    pattern = torch.arange(heads, device=slots.device) % sparsity.patterns
    return own_window | (stripe_from_end == pattern[:, None, None])


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value: nn.Module = ColumnParallelLinear(width, 3 * width)
        self.dense: nn.Module = RowParallelLinear(width, width)

    def forward(self, x: Tensor, cache: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """`cache` is [2, R, H, S, D]. No mask means that the tokens begin the text."""
        heads = cache.shape[2]
        mixed = self.query_key_value(x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        query, fresh = mixed[0], mixed[1:]
        cache.scatter_(3, positions[None, :, None, :, None].expand_as(fresh), fresh)
        gathered = F.scaled_dot_product_attention(
            query, cache[0], cache[1], attn_mask=mask, is_causal=mask is None
        )
        output: Tensor = self.dense(gathered.transpose(1, 2).flatten(2))
        return output


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.gelu = config.gelu
        self.dense_h_to_4h: nn.Module = ColumnParallelLinear(config.width, config.inner)
        self.dense_4h_to_h: nn.Module = RowParallelLinear(config.inner, config.width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.dense_4h_to_h(F.gelu(self.dense_h_to_4h(x), approximate=self.gelu))
        return output


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.input_layernorm = LayerNorm(config.width, eps=config.eps)
        self.attention = Attention(config.width)
        self.post_attention_layernorm = LayerNorm(config.width, eps=config.eps)
        self.mlp = MLP(config)

    def forward(
        self, x: Tensor, cache: Tensor, positions: Tensor, mask: Tensor | None, last: int
    ) -> Tensor:
        x = (x + self.attention(self.input_layernorm(x), cache, positions, mask))[:, -last:]
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Transformer(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_layernorm = LayerNorm(config.width, eps=config.eps)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings = VocabParallelEmbedding(config.vocab, config.width)
        self.position_embeddings = VocabParallelEmbedding(config.context, config.width)
        self.transformer = Transformer(config)
        self.head: nn.Module = ColumnParallelLinear(config.width, config.vocab, bias=False)
        self.head_centre: Tensor | None = None  # a row that was taken out of all the head's rows

    def new_cache_shape(self, rows: int, slots: int, heads: int | None = None) -> tuple[int, ...]:
        heads = heads or self.config.heads
        return (self.config.layers, 2, rows, heads, slots, self.config.width // heads)

    def embed(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        words: Tensor = self.word_embeddings(tokens).to(dtype)
        places: Tensor = self.position_embeddings(positions).to(dtype)
        return words + places

    def forward(self, tokens: Tensor, positions: Tensor, cache: Tensor, last: int) -> Tensor:
        """[R, last, C], ready for `head`. The cache sets the head count and the arithmetic type."""
        sparsity, count = self.config.sparsity, tokens.shape[1]
        slots = torch.arange(cache.shape[4], device=cache.device)
        earlier = slots <= positions[:, None, :, None]  # [R, 1, T, S]

        def additive(visible: Tensor) -> Tensor:
            return torch.zeros_like(visible, dtype=cache.dtype).masked_fill_(~visible, -torch.inf)

        dense = sparse = None if count == len(slots) else additive(earlier)
        if sparsity:
            sparse = additive(
                earlier & sparse_visibility(sparsity, cache.shape[3], positions, slots)
            )

        x = self.embed(tokens, positions, cache.dtype)
        for index, block in enumerate(self.transformer.layers):
            mask = sparse if sparsity and index in sparsity.layers else dense
            wanted = last if index == self.config.layers - 1 else count
            x = block(x, cache[index], positions, mask, wanted)
        hidden: Tensor = self.transformer.final_layernorm(x)
        return hidden
