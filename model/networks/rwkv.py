"""RWKV-4, with RWKV-LM's weight names.

Shapes: R rows, T new tokens, C width, A attention width. The cache is float32 [R, cache values]:
for each layer, the last input of both halves, and the three numbers per channel that `wkv` carries.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.layers import VocabParallelEmbedding

from .base import Network
from .config import RWKVConfig
from .formats import Head, Linear

Sums = tuple[Tensor, Tensor, Tensor]  # a numerator and a denominator, both times exp(the third)
_NO_WEIGHT = -1e30  # the exponent of an empty sum


def _added(left: Sums, right: Sums) -> Sums:
    """Scaled by the larger exponent, so nothing overflows. Any scale would do: it needs no grad."""
    exponent = torch.maximum(left[2], right[2]).detach()
    left_share, right_share = (left[2] - exponent).exp(), (right[2] - exponent).exp()
    numerator = left[0] * left_share + right[0] * right_share
    return numerator, left[1] * left_share + right[1] * right_share, exponent


def wkv(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, past: Sums
) -> tuple[Tensor, Sums]:
    """Each channel's mean of the values so far, weighted by exp(key - decay x age).

    The current token's key gets `bonus` in place of an age. `key` and `value` are [R, T, A], and
    `past` is [R, 1, A]. The running sums take log2(T) passes over all tokens instead of T steps:
    after the pass with a given reach, each place holds the sum of twice that many terms.
    """
    ones = torch.ones_like(value)
    sums = [torch.cat(pair, dim=1) for pair in zip(past, (value, ones, key))]
    reach = 1
    while reach <= key.shape[1]:
        older = [part[:, :-reach] for part in sums]
        newer = [part[:, reach:] for part in sums]
        joined = _added(
            (older[0], older[1], older[2] - reach * decay), (newer[0], newer[1], newer[2])
        )
        sums = [torch.cat([part[:, :reach], rest], dim=1) for part, rest in zip(sums, joined)]
        reach *= 2
    before = sums[0][:, :-1], sums[1][:, :-1], sums[2][:, :-1]
    numerator, denominator, _ = _added(before, (value, ones, key + bonus))
    return numerator / denominator, (sums[0][:, -1:], sums[1][:, -1:], sums[2][:, -1:])


def _previous(x: Tensor, remembered: Tensor | None) -> Tensor:
    """Each token's predecessor. `remembered` is [R, 1, C], and becomes the last token."""
    if remembered is None:
        return F.pad(x[:, :-1], (0, 0, 1, 0))
    previous = torch.cat([remembered.to(x.dtype), x[:, :-1]], dim=1)
    remembered.copy_(x[:, -1:])
    return previous


def _mix(config: RWKVConfig) -> nn.Parameter:
    """How much of the current token, against the previous one, a projection reads."""
    return nn.Parameter(torch.full((1, 1, config.width), 0.5))


class TimeMix(nn.Module):
    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        width, inner = config.width, config.attention_width
        self.time_decay = nn.Parameter(torch.zeros(inner))
        self.time_first = nn.Parameter(torch.zeros(inner))
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (_mix(config) for _ in range(3))
        self.key, self.value, self.receptance = (Linear(width, inner, False) for _ in range(3))
        self.output = Linear(inner, width, False)

    def forward(self, x: Tensor, remembered: Tensor | None, sums: Tensor | None) -> Tensor:
        previous = _previous(x, remembered)
        key = self.key(previous.lerp(x, self.time_mix_k)).float()
        value = self.value(previous.lerp(x, self.time_mix_v)).float()
        gate = self.receptance(previous.lerp(x, self.time_mix_r)).sigmoid()

        held = key.new_zeros(len(key), 1, 3 * key.shape[2]) if sums is None else sums
        numerator, denominator, exponent = held.chunk(3, dim=-1)
        past = numerator, denominator, exponent.masked_fill(denominator == 0, _NO_WEIGHT)
        decay = self.time_decay.float().exp()
        mean, present = wkv(decay, self.time_first.float(), key, value, past)
        if sums is not None:
            sums.copy_(torch.cat(present, dim=-1))
        output: Tensor = self.output(gate * mean.to(x.dtype))
        return output


class ChannelMix(nn.Module):
    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.time_mix_k, self.time_mix_r = _mix(config), _mix(config)
        self.key = Linear(config.width, config.inner, False)
        self.receptance = Linear(config.width, config.width, False)
        self.value = Linear(config.inner, config.width, False)

    def forward(self, x: Tensor, remembered: Tensor | None) -> Tensor:
        previous = _previous(x, remembered)
        inner = self.key(previous.lerp(x, self.time_mix_k)).relu().square()
        gate = self.receptance(previous.lerp(x, self.time_mix_r)).sigmoid()
        output: Tensor = gate * self.value(inner)
        return output


class Block(nn.Module):
    def __init__(self, config: RWKVConfig, first: bool) -> None:
        super().__init__()
        self.state_sizes = [config.width, 3 * config.attention_width, config.width]
        self.ln0 = nn.LayerNorm(config.width) if first else nn.Identity()
        self.ln1, self.ln2 = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.att, self.ffn = TimeMix(config), ChannelMix(config)

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        parts = [None] * 3 if state is None else state.split(self.state_sizes, dim=-1)
        att_input, sums, ffn_input = parts
        x = self.ln0(x)
        x = x + self.att(self.ln1(x), att_input, sums)
        output: Tensor = x + self.ffn(self.ln2(x), ffn_input)
        return output


class RWKV(Network):
    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.config = config
        self.emb = VocabParallelEmbedding(config.vocab, config.width)
        self.blocks = nn.ModuleList(Block(config, layer == 0) for layer in range(config.layers))
        self.ln_out = nn.LayerNorm(config.width)
        self.head = Head(Linear(config.width, config.vocab, False))

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, cache: Tensor | None, last: int
    ) -> Tensor:
        layers = len(self.blocks)
        states = [None] * layers if cache is None else cache[:, None].chunk(layers, dim=-1)
        x = self.emb(tokens).to(self.arithmetic)
        for block, state in zip(self.blocks, states):
            x = block(x, state)
        hidden: Tensor = self.ln_out(x[:, -last:])
        return hidden
