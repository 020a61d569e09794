"""Position encodings that are not learned: RoPE with its scalings, ALiBi and sinusoids."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class LinearScaling:
    """Linear RoPE scaling (position interpolation), which divides every frequency by `factor`."""

    factor: float

    def interpolation_weights(self, rotary: "Rotary", frequencies: Tensor) -> Tensor:
        return torch.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling, which divides the low frequencies by `factor`.

    A pair of channels is fully scaled if it makes fewer than `few_turns` rotations over the trained
    context, unchanged if it makes more than `many_turns`, and blended in between.
    """

    factor: float
    trained_context: int
    few_turns: float
    many_turns: float

    def interpolation_weights(self, rotary: "Rotary", frequencies: Tensor) -> Tensor:
        turns = self.trained_context * frequencies / math.tau
        return ((self.many_turns - turns) / (self.many_turns - self.few_turns)).clamp(0, 1)


@dataclass(frozen=True)
class YarnScaling:
    """YaRN's RoPE scaling. It is like Llama 3's, but the blend is linear in the pair's index."""

    factor: float
    trained_context: int
    few_turns: float
    many_turns: float
    whole_pairs: bool = True  # the limits are rounded outwards

    def interpolation_weights(self, rotary: "Rotary", frequencies: Tensor) -> Tensor:
        def pair_that_makes(turns: float) -> float:
            slowness = self.trained_context / (turns * math.tau)
            return rotary.channels / 2 * math.log(slowness, rotary.base)

        first, last = pair_that_makes(self.many_turns), pair_that_makes(self.few_turns)
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary.channels - 1)
        pairs = torch.arange(len(frequencies), device=frequencies.device)
        return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)


Scaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True)
class Rotary:
    """RoPE, which rotates the first `channels` of each query and key head in pairs."""

    channels: int
    base: float = 10_000.0
    interleaved: bool = False  # channel 2i pairs with 2i + 1; otherwise i with i + channels / 2
    scaling: Scaling | None = None
    gain: float = 1.0  # scales the rotated channels: YaRN's attention factor

    def frequencies(self) -> Tensor:
        """Returns each pair's frequency in radians per position, as float32 on the CPU."""
        exponents = torch.arange(0, self.channels, 2, device="cpu").float() / self.channels
        plain: Tensor = 1 / self.base**exponents
        if self.scaling is None:
            return plain
        weights = self.scaling.interpolation_weights(self, plain)
        return plain / self.scaling.factor * weights + plain * (1 - weights)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [..., head size]; `cos` and `sin` are [..., pairs], with the gain in them."""
        pair_axis, shape = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        a, b = x[..., : self.channels].unflatten(-1, shape).unbind(pair_axis)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).flatten(-2)
        if self.channels == x.shape[-1]:
            return rotated
        return torch.cat([rotated, x[..., self.channels :]], dim=-1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Returns fairseq's embedding of each position: all the sines, then all the cosines."""
    half = width // 2
    rates = torch.exp(torch.arange(half, device=positions.device) * -(math.log(10000) / (half - 1)))
    angles = positions[..., None] * rates
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=-1), (0, width % 2))


def alibi_slopes(heads: int) -> Tensor:
    """Returns each head's ALiBi penalty per position of distance, as float32 on the CPU."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [8 * head / power for head in range(1, power + 1)]
    exponents += [4 * (2 * extra + 1) / power for extra in range(heads - power)]
    return torch.tensor([2**-exponent for exponent in exponents], device="cpu")
