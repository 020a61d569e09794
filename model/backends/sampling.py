"""Choosing the next token of each row, under that row's own settings.

The torch functions are the definition, and run on a GPU with one transfer for the whole step. On
the CPU, numpy does the same without sorting the vocabulary and without waking torch's threads,
which would spin against the kernels'. Both walk the tokens in id order until the row's own random
number is used up, so a row's choice does not depend on its neighbours.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..settings import Settings

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
NO_IDS: Ids = np.zeros(0, np.int64)
NO_AMOUNTS: Floats = np.zeros(0, np.float32)
LEAST_TEMPERATURE = 1e-5  # below it, dividing could overflow
_NEGLIGIBLE = 1e-30  # of the likeliest token's share
_BLOCK = 256  # tokens


@dataclass(slots=True)
class Edits:
    """All that a row's history does to its logits, in the order of these fields."""

    scaled: Ids  # divided by `factor`, or multiplied if negative; once, however often listed
    factor: float
    shifted: Ids  # each listed once
    amounts: Floats  # added to those
    banned: Ids


@dataclass(slots=True)
class Draw:
    """What one row brings to a step."""

    settings: Settings  # only the filters are read: the penalties are in `edits`
    edits: Edits
    uniform: float  # in [0, 1)
    alternatives: int | None = None  # asks for log-probabilities, and this many likeliest tokens


@dataclass(slots=True)
class Choice:
    """Log-probabilities are the model's own, before any setting; None when not asked for."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


def choose(logits: Tensor, draws: list[Draw]) -> list[Choice | None]:
    """A choice for each row of `logits`, or None where they are not finite."""
    if not draws:
        return []
    if logits.device.type == "cpu":
        return [_choose_on_cpu(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
    return unpack(choose_on_device(logits, draws).tolist(), draws)


def _send(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def edited(logits: Tensor, edits: list[Edits]) -> Tensor:
    def places(ids: list[Ids]) -> Tensor:
        return _send(
            np.concatenate([row + i * logits.shape[1] for i, row in enumerate(ids)]), logits
        )

    scores = logits.flatten().clone()
    if any(counts := [len(row.scaled) for row in edits]):
        at = places([row.scaled for row in edits])
        factors = _send(np.repeat([row.factor for row in edits], counts), logits, torch.float32)
        old = scores[at]
        scores[at] = torch.where(old < 0, old * factors, old / factors)
    if any(len(row.shifted) for row in edits):
        amounts = _send(np.concatenate([row.amounts for row in edits]), logits)
        scores[places([row.shifted for row in edits])] += amounts
    return scores.index_fill_(0, places([row.banned for row in edits]), -torch.inf).view_as(logits)


def keep_top_k(scores: Tensor, ks: list[int]) -> Tensor:
    ks = [k if k < scores.shape[1] else 0 for k in ks]
    if not any(ks):
        return scores
    column = _send(ks, scores)[:, None]
    least = scores.topk(max(ks)).values.gather(1, (column - 1).clamp(min=0))
    return scores.masked_fill((scores < least) & (column > 0), -torch.inf)


def keep_top_p(scores: Tensor, ps: list[float]) -> Tensor:
    if not any(0 < p < 1 for p in ps):
        return scores
    column = _send([p if 0 < p < 1 else np.inf for p in ps], scores, torch.float64)[:, None]
    ordered = scores.sort(descending=True).values
    short = (ordered.softmax(-1, dtype=torch.float64).cumsum(-1) < column).sum(-1, keepdim=True)
    least = ordered.gather(-1, short.clamp(max=scores.shape[1] - 1))
    return scores.masked_fill(scores < least, -torch.inf)


def keep_min_p(scores: Tensor, ps: list[float]) -> Tensor:
    if not any(ps):
        return scores
    column = _send(ps, scores, torch.float32)[:, None]
    return scores.masked_fill((scores - scores.amax(-1, keepdim=True)).exp() < column, -torch.inf)


def filtered(logits: Tensor, draws: list[Draw]) -> Tensor:
    """[rows, vocab] scores after the edits and filters, in transformers' order."""
    scores = edited(logits, [draw.edits for draw in draws])
    rows = [None if draw.settings.takes_likeliest else draw.settings for draw in draws]
    if not any(rows):
        return scores
    temperatures = [max(row.temperature, LEAST_TEMPERATURE) if row else 1 for row in rows]
    scores = scores / _send(temperatures, scores, torch.float32)[:, None]
    scores = keep_top_k(scores, [row.top_k if row else 0 for row in rows])
    scores = keep_top_p(scores, [row.top_p if row else 0 for row in rows])
    return keep_min_p(scores, [row.min_p if row else 0 for row in rows])


def choose_on_device(logits: Tensor, draws: list[Draw]) -> Tensor:
    """One row of numbers for each: finite or not, the token, then any log-probabilities."""
    scores = filtered(logits, draws)
    tokens = scores.argmax(-1, keepdim=True)
    if not all(draw.settings.takes_likeliest for draw in draws):
        # A number that is never reached leaves the likeliest token.
        uniforms = [np.inf if draw.settings.takes_likeliest else draw.uniform for draw in draws]
        shares = scores.softmax(-1, dtype=torch.float64)
        reached = shares.cumsum(-1) > _send(uniforms, logits, torch.float64)[:, None]
        reached &= shares > 0
        first = reached.byte().argmax(-1, keepdim=True)
        tokens = torch.where(reached.any(-1, keepdim=True), first, tokens)
    columns = [logits.amax(-1, keepdim=True).isfinite(), tokens]
    if asked := [draw.alternatives for draw in draws if draw.alternatives is not None]:
        logprobs = logits.log_softmax(-1)
        best = logprobs.topk(min(max(asked), logits.shape[1]))
        columns += [logprobs.gather(-1, tokens), best.indices, best.values]
    return torch.cat([column.double() for column in columns], dim=-1)


def unpack(table: list[list[float]], draws: list[Draw]) -> list[Choice | None]:
    choices: list[Choice | None] = []
    for (finite, token, *more), draw in zip(table, draws, strict=True):
        if not finite:
            choices.append(None)
        elif draw.alternatives is None:
            choices.append(Choice(int(token)))
        else:
            logprob, *best = more
            pairs = tuple(zip(map(int, best[: len(best) // 2]), best[len(best) // 2 :]))
            choices.append(Choice(int(token), logprob, pairs[: draw.alternatives]))
    return choices


def _choose_on_cpu(logits: Floats, draw: Draw) -> Choice | None:
    if not np.isfinite(logits.max()):
        return None
    token = _token_on_cpu(logits, draw)
    if draw.alternatives is None:
        return Choice(token)
    return _with_logprobs(logits, token, min(draw.alternatives, len(logits)))


def _token_on_cpu(logits: Floats, draw: Draw) -> int:
    scores, edits, settings = logits.copy(), draw.edits, draw.settings
    if len(edits.scaled):
        old = scores[edits.scaled]
        scores[edits.scaled] = np.where(old < 0, old * edits.factor, old / edits.factor)
    if len(edits.shifted):
        scores[edits.shifted] += edits.amounts
    scores[edits.banned] = -np.inf
    if settings.takes_likeliest:
        return int(scores.argmax())

    candidates = None
    if 0 < settings.top_k < len(scores):
        candidates = _largest(scores, settings.top_k)
        scores = scores[candidates]
    scores -= scores.max()
    scores /= max(settings.temperature, LEAST_TEMPERATURE)
    shares = np.exp(scores, out=scores)  # the likeliest has 1
    least = max(settings.min_p, _NEGLIGIBLE)
    if 0 < settings.top_p < 1:
        total = float(shares.sum())
        # All the tokens below this bound together weigh less than what top-p cuts off.
        bound = max(least, (1 - settings.top_p) * total / len(shares))
        ordered = np.sort(shares[shares >= np.float32(bound)])[::-1]
        enough = np.searchsorted(np.cumsum(ordered, dtype=np.float64), settings.top_p * total)
        least = ordered[min(int(enough), len(ordered) - 1)]
    if least > _NEGLIGIBLE:
        pick = _pick(shares, np.flatnonzero(shares >= np.float32(least)), draw.uniform)[0]
    else:  # adding up a whole vocabulary in order is slow, so first pick a block of it
        sums = np.add.reduceat(shares, np.arange(0, len(shares), _BLOCK), dtype=np.float64)
        block, uniform = _pick(sums, np.flatnonzero(sums), draw.uniform)
        shares = shares[block * _BLOCK : (block + 1) * _BLOCK]
        pick = block * _BLOCK + _pick(shares, np.flatnonzero(shares), uniform)[0]
    return int(pick if candidates is None else candidates[pick])


def _pick(shares: NDArray[Any], kept: NDArray[np.intp], uniform: float) -> tuple[int, float]:
    """Which of `kept` the random number falls in, and how far into its share."""
    running = np.cumsum(shares[kept], dtype=np.float64)
    target = uniform * running[-1]
    at = min(int(np.searchsorted(running, target, "right")), len(kept) - 1)
    return int(kept[at]), float(1 - (running[at] - target) / shares[kept[at]])


def _largest(scores: Floats, k: int) -> NDArray[np.intp]:
    """The ids of the k largest scores and of their equals, in id order."""
    ids = None
    if len(scores) >= 256 * k:  # k of the maxima of any 4k groups reach this, so the k best do too
        maxima = scores[: len(scores) - len(scores) % (4 * k)].reshape(4 * k, -1).max(axis=1)
        ids = np.flatnonzero(scores >= np.partition(maxima, -k)[-k])
        scores = scores[ids]
    kept = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return kept if ids is None else ids[kept]


def _with_logprobs(logits: Floats, token: int, top: int) -> Choice:
    peak = logits.max()
    shifted = logits - peak
    total = float(peak) + float(np.log(np.exp(shifted, out=shifted).sum()))
    best = sorted(_largest(logits, top).tolist(), key=lambda i: -logits[i])[:top] if top else []
    return Choice(
        token, float(logits[token]) - total, tuple((i, float(logits[i]) - total) for i in best)
    )
