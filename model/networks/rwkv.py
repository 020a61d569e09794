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
from .dropout import Dropout
from .formats import Head, Linear
from .wkv import NO_WEIGHT, wkv


def _previous(x: Tensor, remembered: Tensor | None) -> Tensor:
    """Token shift: returns each token's predecessor.

    `remembered` is the previous call's last input, [R, 1, C], and is updated in place.
    """
    if remembered is None:
        return F.pad(x[:, :-1], (0, 0, 1, 0))
    previous = torch.cat([remembered.to(x.dtype), x[:, :-1]], dim=1)
    remembered.copy_(x[:, -1:])
    return previous


def _mix(config: RWKVConfig) -> nn.Parameter:
    """Returns a time-mix parameter: the weight of the current token against the previous one."""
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
        past = numerator, denominator, exponent.masked_fill(denominator == 0, NO_WEIGHT)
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
        self.drop = Dropout()

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        parts = [None] * 3 if state is None else state.split(self.state_sizes, dim=-1)
        att_input, sums, ffn_input = parts
        x = self.ln0(x)
        x = x + self.drop(self.att(self.ln1(x), att_input, sums))
        output: Tensor = x + self.drop(self.ffn(self.ln2(x), ffn_input))
        return output


class RWKV(Network):
    def __init__(self, config: RWKVConfig) -> None:
        super().__init__()
        self.config = config
        self.emb = VocabParallelEmbedding(config.vocab, config.width)
        self.blocks = nn.ModuleList(Block(config, layer == 0) for layer in range(config.layers))
        self.ln_out = nn.LayerNorm(config.width)
        self.head = Head(Linear(config.width, config.vocab, False))

    def stack(self) -> nn.ModuleList:
        return self.blocks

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
