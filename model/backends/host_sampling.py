"""The sampler of `sampling.py` for one row, in numpy.

It avoids sorting the vocabulary, and avoids waking torch's threads, which would compete with the
CPU kernels' threads. Probabilities here are unnormalised: the likeliest token has 1.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..settings import Settings
from .draws import LEAST_TEMPERATURE, Choice, Draw, Edits, Floats, flags_of

Places = NDArray[np.intp]
_NEGLIGIBLE = 1e-30  # relative to the likeliest token's probability
_BLOCK = 256  # tokens


def choose_on_host(logits: Floats, draw: Draw) -> Choice | None:
    if not np.isfinite(logits.max()):
        return None
    scores = logits.copy()
    _apply_penalties_and_bans(scores, draw.edits)
    allowed = None
    if draw.edits.allowed is not None:  # often they are few, and the rest is then quick
        allowed = np.flatnonzero(flags_of(draw.edits.allowed, len(scores)))
        scores = scores[allowed]
    if draw.settings.takes_likeliest:
        token = int(scores.argmax())
    else:
        token = _drawn(scores, draw.settings, draw.uniform)
    token = token if allowed is None else int(allowed[token])
    if draw.alternatives is None:
        return Choice(token)
    return with_logprobs(logits, token, draw.alternatives)


def apply_edits(scores: Floats, edits: Edits) -> None:
    _apply_penalties_and_bans(scores, edits)
    if edits.allowed is not None:
        np.putmask(scores, ~flags_of(edits.allowed, len(scores)), -np.inf)


def _apply_penalties_and_bans(scores: Floats, edits: Edits) -> None:
    if len(edits.scaled):
        old = scores[edits.scaled]
        scores[edits.scaled] = np.where(old < 0, old * edits.factor, old / edits.factor)
    if len(edits.shifted):
        scores[edits.shifted] += edits.amounts
    scores[edits.banned] = -np.inf


def passing(scores: Floats, settings: Settings) -> Places:
    """Returns the ids that pass the sampling filters, in ascending order."""
    candidates, probabilities = _top_k_probabilities(scores.copy(), settings)
    kept = _kept(probabilities, settings)
    kept = np.flatnonzero(probabilities) if kept is None else kept
    return kept if candidates is None else candidates[kept]


def _drawn(scores: Floats, settings: Settings, uniform: float) -> int:
    candidates, probabilities = _top_k_probabilities(scores, settings)
    if (kept := _kept(probabilities, settings)) is not None:
        pick = _pick(probabilities, kept, uniform)[0]
    else:  # a cumulative sum over the whole vocabulary is slow, so pick a block first
        sums = np.add.reduceat(
            probabilities, np.arange(0, len(probabilities), _BLOCK), dtype=np.float64
        )
        block, uniform = _pick(sums, np.flatnonzero(sums), uniform)
        probabilities = probabilities[block * _BLOCK : (block + 1) * _BLOCK]
        pick = block * _BLOCK + _pick(probabilities, np.flatnonzero(probabilities), uniform)[0]
    return int(pick if candidates is None else candidates[pick])


def _top_k_probabilities(scores: Floats, settings: Settings) -> tuple[Places | None, Floats]:
    """Returns the ids that pass top-k (None for all) and their probabilities.

    `scores` may be overwritten.
    """
    candidates = None
    if 0 < settings.top_k < len(scores):
        candidates = largest(scores, settings.top_k)
        scores = scores[candidates]
    scores -= scores.max()
    scores /= max(settings.temperature, LEAST_TEMPERATURE)
    return candidates, np.exp(scores, out=scores)  # the likeliest has 1


def _kept(probabilities: Floats, settings: Settings) -> Places | None:
    """Returns the indices that pass top-p, min-p and typical-p, or None if all three are off."""
    least = max(settings.min_p, _NEGLIGIBLE)
    typical = 0 < settings.typical_p < 1
    if 0 < settings.top_p < 1:
        total = float(probabilities.sum())
        # The tokens below this bound together have less mass than top-p cuts off.
        bound = max(least, (1 - settings.top_p) * total / len(probabilities))
        kept = np.flatnonzero(probabilities >= np.float32(bound))
        ordered = np.sort(probabilities[kept])[::-1]
        enough = np.searchsorted(np.cumsum(ordered, dtype=np.float64), settings.top_p * total)
        kept = kept[probabilities[kept] >= ordered[min(int(enough), len(ordered) - 1)]]
    elif least > _NEGLIGIBLE or typical:
        kept = np.flatnonzero(probabilities >= np.float32(least))
    else:
        return None
    return kept[_typical(probabilities[kept], settings.typical_p)] if typical else kept


def _typical(probabilities: Floats, p: float) -> NDArray[np.bool_]:
    logs, total = np.log(probabilities), probabilities.sum(dtype=np.float64)
    distances = np.abs(logs - np.float32((probabilities * logs).sum(dtype=np.float64) / total))
    for reach in (2, 4, 6, 8, 12, np.inf):  # avoids sorting the many distant tokens
        near = np.flatnonzero(distances <= reach)
        if probabilities[near].sum(dtype=np.float64) >= p * total:
            break
    near = near[distances[near].argsort()]
    enough = np.searchsorted(np.cumsum(probabilities[near], dtype=np.float64), p * total)
    kept: NDArray[np.bool_] = distances <= distances[near[min(int(enough), len(near) - 1)]]
    return kept


def _pick(probabilities: NDArray[Any], kept: Places, uniform: float) -> tuple[int, float]:
    """Returns the entry of `kept` that `uniform` selects, and how far into it, from 0 to 1."""
    running = np.cumsum(probabilities[kept], dtype=np.float64)
    target = uniform * running[-1]
    at = min(int(np.searchsorted(running, target, "right")), len(kept) - 1)
    return int(kept[at]), float(1 - (running[at] - target) / probabilities[kept[at]])


def largest(scores: Floats, k: int) -> Places:
    """Returns the ids of the k largest scores, including ties, in ascending order."""
    ids = None
    if len(scores) >= 256 * k:
        # The k-th largest of 4k group maxima is a cheap lower bound on the k-th largest score.
        maxima = scores[: len(scores) - len(scores) % (4 * k)].reshape(4 * k, -1).max(axis=1)
        ids = np.flatnonzero(scores >= np.partition(maxima, -k)[-k])
        scores = scores[ids]
    kept = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return kept if ids is None else ids[kept]


def log_total(logits: Floats) -> float:
    """Returns the log-sum-exp, which turns logits into log-probabilities when subtracted."""
    peak = logits.max()
    shifted = logits - peak
    return float(peak) + float(np.log(np.exp(shifted, out=shifted).sum()))


def with_logprobs(logits: Floats, token: int, top: int) -> Choice:
    total, top = log_total(logits), min(top, len(logits))
    best = sorted(largest(logits, top).tolist(), key=lambda i: -logits[i])[:top] if top else []
    return Choice(
        token, float(logits[token]) - total, tuple((i, float(logits[i]) - total) for i in best)
    )
