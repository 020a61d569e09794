"""Reads and writes RoPE's keys, and the tensor of divisors that stands for Llama 3's scaling."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import Unsupported
from ...networks.positions import LinearScaling, Llama3Scaling, Rotary, YarnScaling
from ..options import Options
from .architectures import Architecture
from .keys import Keys

_CHANNELS, _KIND, _FACTOR = "rope.dimension_count", "rope.scaling.type", "rope.scaling.factor"
_TRAINED, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_LLAMA3_CONTEXT = 8192


def read_rope(
    architecture: Architecture, keys: Keys, head_size: int, context: int, divisors: Tensor | None
) -> Rotary:
    assert architecture.block.rotary
    channels = keys.count(_CHANNELS, head_size)
    least = 2 if architecture.partial_rope else head_size
    if channels % 2 or not least <= channels <= head_size:
        keys.refuse(_CHANNELS)
    # Ollama's own Gemma 3 files call the base `global`, or leave it out.
    usual = keys.number("rope.global.freq_base", 1e6 if architecture.name == "gemma3" else 1e4)
    base, gain = keys.number("rope.freq_base", usual, above=1), keys.number(_GAIN, 1, above=0)
    rotary = replace(architecture.block.rotary, channels=channels, base=base, gain=gain)

    kind = keys.get(_KIND, "linear")
    factor = keys.number(_FACTOR, keys.number("rope.scale_linear", 0)) or 1
    if kind not in ("none", "linear", "yarn"):
        keys.refuse(_KIND)
    if kind == "none" or factor == 1:
        return rotary if divisors is None else _with_divisors(rotary, divisors)
    if divisors is not None:
        keys.refuse(_FACTOR)
    if kind == "linear":
        return replace(rotary, scaling=LinearScaling(factor))
    yarn = YarnScaling(factor, keys.count(_TRAINED, context), 1, 32)
    return replace(rotary, scaling=yarn, gain=gain * _yarn_gain(factor))


def rope_keys(rotary: Rotary) -> Options:
    keys: Options = {_CHANNELS: rotary.channels, "rope.freq_base": float(rotary.base)}
    match rotary.scaling:
        case LinearScaling(factor):
            keys |= {_KIND: "linear", _FACTOR: float(factor)}
        case YarnScaling(factor, trained):
            keys |= {_KIND: "yarn", _FACTOR: float(factor), _TRAINED: trained}
            if not math.isclose(gain := rotary.gain / _yarn_gain(factor), 1):
                keys[_GAIN] = gain
    return keys


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def divisors_of(rotary: Rotary) -> Tensor:
    """Returns the number by which the scaling divides each pair's frequency."""
    return replace(rotary, scaling=None).frequencies() / rotary.frequencies()


def _with_divisors(rotary: Rotary, divisors: Tensor) -> Rotary:
    """Finds the settings of Llama 3's scaling that give these divisors.

    With those, the model can also be written as a Hugging Face folder.
    """
    if divisors.shape == (rotary.channels // 2,) and bool(divisors.isfinite().all()):
        if (factor := float(divisors.max())) == 1 == divisors.min():
            return rotary
        for few, many in ((1.0, 4.0), _limits_of_the_blend(rotary, divisors.double())):
            scaled = replace(rotary, scaling=Llama3Scaling(factor, _LLAMA3_CONTEXT, few, many))
            if 0 < few < many and torch.allclose(divisors_of(scaled), divisors, rtol=1e-5):
                return scaled
    raise Unsupported("a RoPE scaling in rope_freqs.weight that is not Llama 3's")


def _limits_of_the_blend(rotary: Rotary, divisors: Tensor) -> tuple[float, float]:
    """Returns `few_turns` and `many_turns`, between which the blend's weight falls from 1 to 0."""
    turns = rotary.frequencies().double() * _LLAMA3_CONTEXT / math.tau
    weights = (1 - 1 / divisors) / (1 - 1 / divisors.max())
    blended = ((weights > 1e-6) & (weights < 1 - 1e-6)).nonzero().flatten().tolist()
    if len(blended) > 1:
        first, last = blended[0], blended[-1]
        span = (turns[first] - turns[last]) / (weights[last] - weights[first])
    else:  # any blend will do that is too narrow to reach the neighbouring pairs
        first = blended[0] if blended else int((weights > 0.5).long().argmax())
        span = turns[first] * (1 - rotary.base ** (-2 / rotary.channels)) / 2
    many = float(turns[first] + weights[first] * span)
    return many - float(span), many
