"""Turns a loss into a perplexity. It needs no torch."""

import math

_LARGEST_LOSS = 700  # the exponential of a little more would overflow


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_LOSS))
