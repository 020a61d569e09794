"""Rounding that looks at what a layer is given. The network reads a few random tokens for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mpu_compat.layers import linear

from ..networks.formats import Head
from ..networks.gpt import GPT
from ..networks.quantised import Int4Linear, Int8Linear

_TOKENS = 64
_LEAST_IMPORTANCE = 0.05  # of the mean: so few tokens leave many inputs silent by chance


def read_random_tokens(network: Any) -> Tensor:
    """Their hidden states, [tokens, width]."""
    config, generator = network.config, torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab, (1, min(_TOKENS, config.context)), generator=generator)
    hidden: Tensor = network(tokens.to(network.device))[0]
    return hidden.float().nan_to_num(0, 0, 0)


class PendingInt4(nn.Module):
    """Stands in for a layer until its first input comes, and only then reads the layer's weights.

    One pass of the network thus loads it, a matrix at a time, and rounds each so as to spare the
    inputs that are large. On GPT-2 that removes nearly half of the divergence.
    """

    def __init__(
        self,
        read: Callable[[], tuple[Tensor, Tensor | None]],
        replace: Callable[[nn.Module], None],
    ) -> None:
        super().__init__()
        self._read, self._replace = read, replace

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._read()
        squares = x.flatten(0, -2).double().nan_to_num(0, 0, 0).square().mean(dim=0)
        importance = (squares / (squares.mean() + 1e-30)).float() + _LEAST_IMPORTANCE
        self._replace(Int4Linear(weight, bias, x.device, importance))
        return linear(x, weight.to(x.device), bias)


def is_gpt2(network: nn.Module) -> bool:
    """A head loses the most by rounding, and the remedy below is measured on this kind alone."""
    return isinstance(network, GPT) and network.config.is_like_gpt2


def quantise_head(network: Any, hidden: Tensor) -> None:
    """A few of the hidden state's dimensions are huge, and would multiply the rounding errors.

    So only what must be rounded is. The mean hidden state goes through the exact weights into a
    bias, and the mean row of the weights stays exact too. The final LayerNorm is changed to divide
    each dimension by as much as its column is multiplied, so that the columns which matter most
    get the most of each row's 8 bits.
    """
    norm, head = network.transformer.final_layernorm, network.head.linear.weight
    mean, some_rows = hidden.mean(dim=0), head[:: max(1, len(head) // 1024)].float()
    centre = some_rows.mean(dim=0)
    gain = ((hidden.std(dim=0, correction=0) + 1e-6) / (some_rows.std(dim=0) + 1e-6)).sqrt()
    # No column may grow far past the typical one, or it alone would set every row's scale.
    room = (some_rows.std(dim=0).median() + 1e-6) / (some_rows.std(dim=0) + 1e-6)
    gain = torch.minimum(gain / gain.median(), 2 * room).clamp(1, 1000)

    bias = mean.new_empty(len(head))
    for band, band_bias in zip(head.split(256), bias.split(256)):
        torch.mv(band.float(), mean, out=band_bias)
    rounded = Int8Linear(head, bias, head.device, lambda band: band.sub_(centre).mul_(gain))
    network.head = Head(rounded, centre * gain)
    norm.weight.data = (norm.weight / gain).to(norm.weight.dtype)
    norm.bias.data = ((norm.bias - mean) / gain).to(norm.bias.dtype)
