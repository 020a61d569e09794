"""Attention masks. The letters in the shapes are defined in `gpt.py`."""

import torch
from torch import Tensor

from .config import GPTConfig, SlidingWindow, Sparsity


def sparse_visibility(sparsity: Sparsity, heads: int, positions: Tensor, keys: Tensor) -> Tensor:
    """Returns [R, H, T, S]: whether the sparse pattern allows each key, ignoring causality."""
    own_window = positions[:, None, :, None] // sparsity.window == keys // sparsity.window
    stripe_from_end = (sparsity.window - 1 - keys % sparsity.window) // sparsity.stripe
    pattern = torch.arange(heads, device=keys.device) % sparsity.patterns
    return own_window | (stripe_from_end == pattern[:, None, None])


def attention_mask(
    config: GPTConfig,
    sparsity: Sparsity | SlidingWindow | None,
    slopes: Tensor | None,
    positions: Tensor,
    span: int,
    dtype: torch.dtype,
) -> Tensor | None:
    """Returns an additive mask [R, G or 1, T x heads in a group, S], with any ALiBi bias.

    Returns None if plain causal attention over the new tokens is enough.
    """
    is_plain = sparsity is None and slopes is None and not config.attention_cap
    if is_plain and positions.shape[1] == span:
        return None
    keys, queries = torch.arange(span, device=positions.device), positions[:, None, :, None]
    visible = keys <= queries  # [R, 1, T, S]
    if isinstance(sparsity, SlidingWindow):
        visible = visible & (keys > queries - sparsity.window)
    elif sparsity:
        visible = visible & sparse_visibility(sparsity, config.heads, positions, keys)
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
    if slopes is not None:
        mask = mask + (slopes[:, None, None] * (keys - queries)).to(dtype)
    if mask.shape[1] == 1:
        mask = mask.expand(-1, config.heads // config.kv_heads, -1, -1)
        return mask.reshape(len(mask), 1, -1, span)
    return mask.reshape(len(mask), config.kv_heads, -1, span)
