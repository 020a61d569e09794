"""Decides whether a difference between two models' losses on the same text is more than chance."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .findings import NEGLIGIBLE, Learned, Verdict

_MOST_PARTS, _LEAST_PART, _FEWEST_PARTS = 32, 8, 4
FEWEST_TOKENS = _FEWEST_PARTS * _LEAST_PART
_WIDEST_SAME = 0.1  # with a wider margin, a useful difference could be hidden in it
_USUAL_SPREAD = 2.5  # the margin for one token, where it cannot be measured


def count_of_parts(tokens: int) -> int:
    return max(1, min(_MOST_PARTS, tokens // _LEAST_PART))


def in_parts(losses: ArrayLike, count: int, sizes: ArrayLike | None = None) -> list[float]:
    """Returns the summed loss of each of `count` consecutive, equal parts of a text.

    Neighbouring tokens are not independent, but long parts nearly are. With `sizes`, the tokens'
    lengths in bytes, the parts of two tokenizers cover the same text.
    """
    totals = np.cumsum(np.append(0, losses))
    ends = np.arange(len(totals)) if sizes is None else np.cumsum(np.append(0, sizes))
    parts: list[float] = np.diff(
        np.interp(np.linspace(0, ends[-1], count + 1), ends, totals)
    ).tolist()
    return parts


def margin_of(base: Sequence[float], other: Sequence[float], tokens: int) -> float:
    """Returns half the 95% interval of the mean difference per token, by a paired t-test."""
    if len(base) != len(other) or len(base) < _FEWEST_PARTS:
        return _USUAL_SPREAD / math.sqrt(max(1, tokens))
    freedom = len(base) - 1
    quantile = 1.96 + 2.4 / freedom + 3.8 / freedom**2  # Student's, to within 2%
    spread = statistics.stdev(after - before for before, after in zip(base, other))
    return quantile * spread * math.sqrt(len(base)) / tokens


def judged(base_loss: float, loss: float, margin: float, tokens: int, held_out: bool) -> Learned:
    verdict: Verdict = "unmeasured"
    if tokens >= FEWEST_TOKENS and abs(loss - base_loss) > max(margin, NEGLIGIBLE):
        verdict = "better" if loss < base_loss else "worse"
    elif tokens >= FEWEST_TOKENS and margin <= _WIDEST_SAME:
        verdict = "same"
    return Learned(
        verdict=verdict,
        base_loss=base_loss,
        loss=loss,
        margin=margin,
        tokens=tokens,
        held_out=held_out,
    )
