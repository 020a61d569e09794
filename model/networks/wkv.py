"""RWKV-4's weighted mean over all tokens at once. Shapes: R rows, T new tokens, A channels."""

from typing import Any

import torch
from torch import Tensor

Sums = tuple[Tensor, Tensor, Tensor]  # a numerator and a denominator, both times exp(the third)
NO_WEIGHT = -1e30  # the exponent of an empty sum
_FASTEST_DECAY = 1000.0  # forgets everything in one token, yet stays precise when multiplied by T


def wkv(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, past: Sums
) -> tuple[Tensor, Sums]:
    """Returns each channel's mean of the values so far, weighted by exp(key - decay x age).

    The current token's key gets `bonus` in place of an age. `key` and `value` are [R, T, A], and
    `past` is [R, 1, A]. Each sum is held divided by about its largest weight, so nothing overflows.
    Any such scale would do, so it needs no gradient, and given it the sums are a linear recurrence.
    """
    keys = torch.cat([past[2], key], dim=1)  # the past counts as one more token
    scales = _largest_so_far(keys.detach(), decay.detach())
    kept = (scales[:, :-1] - scales[:, 1:] - decay).exp()
    weights = (keys - scales).exp()
    terms = torch.stack([weights * torch.cat([past[0], value], dim=1), weights])
    terms[1, :, :1] *= past[1]
    sums: Tensor = _Recurrence.apply(kept, terms)  # type: ignore[no-untyped-call]

    own_weight = (key + bonus - scales[:, :-1]).sigmoid()  # against a past weight of 1
    past_weight = (scales[:, :-1] - key - bonus).sigmoid()  # 1 - own_weight would lose small values
    numerator, denominator = sums[:, :, :-1] * past_weight
    mean = torch.addcmul(numerator, own_weight, value) / (denominator + own_weight)
    return mean, (sums[0, :, -1:], sums[1, :, -1:], scales[:, -1:])


def _largest_so_far(keys: Tensor, decay: Tensor) -> Tensor:
    """Returns the running maximum of key - decay x age at each position."""
    places = torch.arange(keys.shape[1], device=keys.device)[:, None]
    faded = places * decay.clamp(max=_FASTEST_DECAY)
    largest = keys + faded
    reach = 1
    while reach < keys.shape[1]:  # on a CPU, many times faster than `cummax`
        largest[:, reach:] = torch.maximum(largest[:, reach:], largest[:, :-reach])
        reach *= 2
    return largest.sub_(faded)


def _accumulate(kept: Tensor, terms: Tensor) -> Tensor:
    """In place, terms[t] += kept[t - 1] x terms[t - 1] for each t in turn, along the axis -2.

    This is a parallel scan: neighbours are summed in pairs, which halves the recurrence's length.
    """
    if (count := terms.shape[-2]) > 1:
        odd = terms[..., 1::2, :].addcmul_(kept[:, 0::2], terms[..., 0:-1:2, :])
        if count > 2:
            _accumulate(kept[:, 1:-1:2] * kept[:, 2::2], odd)
            terms[..., 2::2, :].addcmul_(kept[:, 1::2], terms[..., 1:-1:2, :])
    return terms


class _Recurrence(torch.autograd.Function):
    """`_accumulate`, whose gradient is the same recurrence run backwards."""

    @staticmethod
    def forward(ctx: Any, kept: Tensor, terms: Tensor) -> Tensor:
        sums = _accumulate(kept, terms.clone())
        ctx.save_for_backward(kept, sums)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        kept, sums = ctx.saved_tensors
        of_terms = _accumulate(kept.flip(-2), gradient.flip(-2)).flip(-2)
        return (of_terms[:, :, 1:] * sums[:, :, :-1]).sum(dim=0), of_terms
