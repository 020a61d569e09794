"""fairseq's convolutional language model. Its layers have fairseq's weight names.

Shapes: R rows, T new tokens, C width, H heads, K filter length. The cache is float32
[R, cache values]: for each layer, the convolution's last K inputs.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.layers import VocabParallelEmbedding

from .base import Network
from .config import ConvConfig
from .dropout import Dropout
from .formats import Head, Linear
from .positions import sinusoids

FIRST_POSITION = 2  # fairseq numbers positions from the padding id + 1


class Convolution(nn.Module):
    """The channels of a head share one filter, whose last tap is the current token."""

    def __init__(self, config: ConvConfig, length: int) -> None:
        super().__init__()
        self.config, self.length = config, length
        self.drop = Dropout("weight")
        if config.dynamic:
            self.weight_linear = Linear(config.width, config.heads * length, False)
        else:
            self.weight = nn.Parameter(torch.zeros(config.heads, 1, length))

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        """`state` is [R, K, C]."""
        heads, length = self.config.heads, self.length
        if self.config.dynamic:
            filters = self.weight_linear(x).unflatten(-1, (heads, 1, length))
        else:
            filters = self.weight
        if self.config.softmax:
            filters = filters.softmax(dim=-1)
        filters = self.drop(filters)
        if state is None:
            inputs = F.pad(x, (0, 0, length - 1, 0)).unflatten(2, (heads, -1))
            convolved: Tensor = _TapByTap.apply(inputs, filters.to(x.dtype))  # type: ignore[no-untyped-call]
        else:
            inputs = torch.cat([state[:, 1:].to(x.dtype), x], dim=1)
            state.copy_(inputs[:, -length:])
            taps = inputs.unfold(1, length, 1).unflatten(2, (heads, -1))  # [R, T, H, C / H, K]
            convolved = taps @ filters.mT
        return convolved.flatten(2)


class _TapByTap(torch.autograd.Function):
    """The convolution without K copies of its input, which training would have to keep.

    `inputs` is [R, K - 1 + T, H, C / H], and `filters` [H, 1, K] or [R, T, H, 1, K].
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, filters)
        count = inputs.shape[1] - filters.shape[-1] + 1
        convolved = torch.zeros_like(inputs[:, :count])
        for tap, weight in enumerate(filters.unbind(-1)):
            convolved.addcmul_(inputs[:, tap : tap + count], weight)
        return convolved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, filters = ctx.saved_tensors
        of_inputs, of_taps = torch.zeros_like(inputs), []
        for tap, weight in enumerate(filters.unbind(-1)):
            window = slice(tap, tap + gradient.shape[1])
            of_inputs[:, window].addcmul_(gradient, weight)
            of_taps.append((gradient * inputs[:, window]).sum_to_size(weight.shape))
        return of_inputs, torch.stack(of_taps, dim=-1)


class Layer(nn.Module):
    def __init__(self, config: ConvConfig, length: int) -> None:
        super().__init__()
        width, self.glu = config.width, config.glu
        self.conv_layer_norm = nn.LayerNorm(width)
        self.linear1 = Linear(width, (1 + config.glu) * width)
        self.conv = Convolution(config, length)
        self.linear2 = Linear(width, width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, config.inner), Linear(config.inner, width)
        self.drop, self.drop_input, self.drop_relu = Dropout(), Dropout("input"), Dropout("relu")

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        inner = self.linear1(self.drop_input(self.conv_layer_norm(x)))
        x = x + self.drop(self.linear2(self.conv(F.glu(inner) if self.glu else inner, state)))
        inner = self.drop_relu(self.fc1(self.final_layer_norm(x)).relu())
        output: Tensor = x + self.drop(self.fc2(inner))
        return output


class AdaptiveSoftmax(nn.Module):
    """Returns log-probabilities. `head` has the common tokens and a class per band of rare ones."""

    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        self.common = config.vocab - sum(size for size, _ in config.bands)
        self.head = Linear(config.width, self.common + len(config.bands), False)
        self.tail = nn.ModuleList(
            # fairseq has a dropout in the middle, which sets the weights' names.
            nn.Sequential(
                Linear(config.width, tail_width, False),
                nn.Identity(),
                Linear(tail_width, size, False),
            )
            for size, tail_width in config.bands
        )

    def forward(self, x: Tensor) -> Tensor:
        classes = self.head(x).float().log_softmax(dim=-1)
        parts = [classes[..., : self.common]]
        for band, tail in enumerate(self.tail, self.common):
            parts.append(tail(x).float().log_softmax(dim=-1) + classes[..., band, None])
        return torch.cat(parts, dim=-1)


class LightConv(Network):
    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = VocabParallelEmbedding(config.vocab, config.width)
        if config.positions == "learned":
            places = config.context + FIRST_POSITION
            self.embed_positions = VocabParallelEmbedding(places, config.width)
        self.drop = Dropout()
        self.layers = nn.ModuleList(Layer(config, length) for length in config.kernels)
        if config.bands:
            self.head = Head(AdaptiveSoftmax(config))
        elif config.tied:
            self.head = Head(Linear.of(self.embed_tokens.weight, None))
        else:
            self.head = Head(Linear(config.width, config.vocab, False))

    def stack(self) -> nn.ModuleList:
        return self.layers

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, cache: Tensor | None, last: int
    ) -> Tensor:
        config = self.config
        x: Tensor = self.embed_tokens(tokens).to(self.arithmetic) * math.sqrt(config.width)
        if config.positions == "learned":
            x = x + self.embed_positions(positions + FIRST_POSITION).to(x.dtype)
        elif config.positions == "sinusoidal":
            x = x + sinusoids(positions + FIRST_POSITION, config.width).to(x.dtype)
        x = self.drop(x)
        states = (
            [None] * config.layers
            if cache is None
            else cache.unflatten(1, (-1, config.width)).split(config.kernels, dim=1)
        )
        for layer, state in zip(self.layers, states):
            x = layer(x, state)
        hidden: Tensor = x[:, -last:]
        return hidden
