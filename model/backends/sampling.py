"""Choosing the next token of each row.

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

from model.settings import Settings

Ids = NDArray[np.int64]
NO_IDS: Ids = np.zeros(0, np.int64)
_LEAST_TEMPERATURE = 1e-5  # below it, dividing could overflow


@dataclass(frozen=True)
class Draw:
    """What one row brings to a step."""

    seen: Ids  # the text in the window, prompt included
    written: Ids
    banned: Ids
    chance: float  # uniform in [0, 1)


@dataclass(frozen=True)
class Choice:
    """Log-probabilities are the model's own, before any setting; None when not asked for."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


def repeating_ids(seen: Ids, size: int) -> Ids:
    """The tokens that would complete a run of `size` that has occurred before."""
    if size == 0 or len(seen) < size:
        return NO_IDS
    ends = np.arange(size - 1, len(seen))
    for back in range(1, size):
        ends = ends[seen[ends - back] == seen[-back]]
        if not len(ends):
            break
    return seen[ends]


def _subtracted(draw: Draw, settings: Settings) -> tuple[Ids, NDArray[np.float32]]:
    ids, counts = np.unique(draw.written, return_counts=True)
    return ids, (settings.presence_penalty + settings.frequency_penalty * counts).astype(np.float32)


def keep_top_k(scores: Tensor, k: int) -> Tensor:
    if not 0 < k < scores.shape[-1]:
        return scores
    return scores.masked_fill(scores < scores.topk(k).values[..., -1:], -torch.inf)


def keep_top_p(scores: Tensor, p: float) -> Tensor:
    if not 0 < p < 1:
        return scores
    ordered = scores.sort(descending=True).values
    short = (ordered.softmax(-1, dtype=torch.float64).cumsum(-1) < p).sum(-1, keepdim=True)
    least = ordered.gather(-1, short.clamp(max=scores.shape[-1] - 1))
    return scores.masked_fill(scores < least, -torch.inf)


def keep_min_p(scores: Tensor, p: float) -> Tensor:
    if p == 0:
        return scores
    return scores.masked_fill((scores - scores.amax(-1, keepdim=True)).exp() < p, -torch.inf)


def filtered(logits: Tensor, draws: list[Draw], settings: Settings) -> Tensor:
    """[rows, vocab] scores after the penalties and filters, in transformers' order."""

    def send(array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(logits.device, non_blocking=True)

    def flat(ids: list[Ids]) -> Tensor:
        return send(np.concatenate([row + i * logits.shape[1] for i, row in enumerate(ids)]))

    scores = logits.flatten().clone()
    if (penalty := settings.repetition_penalty) != 1:
        at = flat([draw.seen for draw in draws])
        old = scores[at]
        scores[at] = torch.where(old < 0, old * penalty, old / penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        ids, amounts = zip(*(_subtracted(draw, settings) for draw in draws))
        scores[flat(list(ids))] -= send(np.concatenate(amounts))
    scores = scores.index_fill_(0, flat([d.banned for d in draws]), -torch.inf).view(logits.shape)
    if settings.takes_likeliest:
        return scores
    scores = keep_top_k(scores / max(settings.temperature, _LEAST_TEMPERATURE), settings.top_k)
    return keep_min_p(keep_top_p(scores, settings.top_p), settings.min_p)


def choose_on_device(
    logits: Tensor, draws: list[Draw], settings: Settings, top: int | None
) -> Tensor:
    """One row of numbers for each: finite or not, the token, then any log-probabilities."""
    scores = filtered(logits, draws, settings)
    tokens = scores.argmax(-1, keepdim=True)
    if not settings.takes_likeliest:
        shares = scores.softmax(-1, dtype=torch.float64)
        chances = torch.tensor([[draw.chance] for draw in draws], dtype=torch.float64)
        reached = (shares.cumsum(-1) > chances.to(logits.device, non_blocking=True)) & (shares > 0)
        first = reached.byte().argmax(-1, keepdim=True)
        tokens = torch.where(reached.any(-1, keepdim=True), first, tokens)
    columns = [logits.amax(-1, keepdim=True).isfinite(), tokens]
    if top is not None:
        logprobs = logits.log_softmax(-1)
        best = logprobs.topk(top)
        columns += [logprobs.gather(-1, tokens), best.indices, best.values]
    return torch.cat([column.double() for column in columns], dim=-1)


def _choose_row(logits: NDArray[np.float32], draw: Draw, settings: Settings) -> int:
    scores = logits.copy()
    if (penalty := settings.repetition_penalty) != 1:
        old = scores[draw.seen]
        scores[draw.seen] = np.where(old < 0, old * penalty, old / penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        ids, amounts = _subtracted(draw, settings)
        scores[ids] -= amounts
    scores[draw.banned] = -np.inf
    if settings.takes_likeliest:
        return int(scores.argmax())

    candidates = None
    if 0 < settings.top_k < len(scores):
        candidates = _largest(scores, settings.top_k)
        scores = scores[candidates]
    scores -= scores.max()
    scores /= max(settings.temperature, _LEAST_TEMPERATURE)
    shares = np.exp(scores, out=scores)  # the likeliest has 1
    least = max(settings.min_p, 1e-30)
    if 0 < settings.top_p < 1:
        total = float(shares.sum())
        # All the tokens below this bound together weigh less than what top-p cuts off.
        bound = max(least, (1 - settings.top_p) * total / len(shares))
        ordered = np.sort(shares[shares >= np.float32(bound)])[::-1]
        enough = np.searchsorted(np.cumsum(ordered, dtype=np.float64), settings.top_p * total)
        least = ordered[min(int(enough), len(ordered) - 1)]
    kept = np.flatnonzero(shares >= np.float32(least))
    running = np.cumsum(shares[kept], dtype=np.float64)
    pick = kept[
        min(int(np.searchsorted(running, draw.chance * running[-1], "right")), len(kept) - 1)
    ]
    return int(pick if candidates is None else candidates[pick])


def _largest(scores: NDArray[np.float32], k: int) -> NDArray[np.intp]:
    """The ids of the k largest scores and of their equals, in id order."""
    ids = None
    if len(scores) >= 256 * k:  # k of the maxima of any 4k groups reach this, so the k best do too
        maxima = scores[: len(scores) - len(scores) % (4 * k)].reshape(4 * k, -1).max(axis=1)
        ids = np.flatnonzero(scores >= np.partition(maxima, -k)[-k])
        scores = scores[ids]
    kept = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return kept if ids is None else ids[kept]


def _with_logprobs(logits: NDArray[np.float32], token: int, top: int) -> Choice:
    peak = logits.max()
    shifted = logits - peak
    total = float(peak) + float(np.log(np.exp(shifted, out=shifted).sum()))
    best = sorted(_largest(logits, top).tolist(), key=lambda i: -logits[i])[:top] if top else []
    return Choice(
        token, float(logits[token]) - total, tuple((i, float(logits[i]) - total) for i in best)
    )


def choose(
    logits: Tensor, draws: list[Draw], settings: Settings, top: int | None = None
) -> list[Choice] | None:
    """None if the logits are not finite. `top` asks for log-probabilities and that many rivals."""
    top = top and min(top, logits.shape[1])
    if logits.device.type == "cpu":
        rows = logits.numpy()
        if not np.isfinite(rows.max(axis=1)).all():
            return None
        tokens = [_choose_row(row, draw, settings) for row, draw in zip(rows, draws)]
        if top is None:
            return [Choice(token) for token in tokens]
        return [_with_logprobs(row, token, top) for row, token in zip(rows, tokens)]
    return unpack(choose_on_device(logits, draws, settings, top).tolist(), top)


def unpack(table: list[list[float]], top: int | None) -> list[Choice] | None:
    if not all(row[0] for row in table):
        return None
    if top is None:
        return [Choice(int(row[1])) for row in table]
    return [
        Choice(int(row[1]), row[2], tuple(zip(map(int, row[3 : 3 + top]), row[3 + top :])))
        for row in table
    ]
