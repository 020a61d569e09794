"""Sampling the next token of each row, under that row's own settings.

The torch functions here are the reference, and run on a GPU with one transfer back to the host per
step. `host_sampling.py` does the same on the CPU. Both invert the cumulative distribution, in id
order, at the row's own random number, so a row's token does not depend on the batch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .draws import LEAST_TEMPERATURE, Choice, Draw, Edits, Ids, flags_of
from .host_sampling import choose_on_host


def choose(logits: Tensor, draws: list[Draw]) -> list[Choice | None]:
    """Returns a choice for each row of `logits`, or None for a row that is not finite."""
    if not draws:
        return []
    if logits.device.type == "cpu":
        return [choose_on_host(row, draw) for row, draw in zip(logits.numpy(), draws, strict=True)]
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
    scores = scores.index_fill_(0, places([row.banned for row in edits]), -torch.inf).view_as(
        logits
    )
    for own_scores, row in zip(scores, edits):
        if row.allowed is not None:
            refused = ~flags_of(row.allowed, logits.shape[1])
            own_scores.masked_fill_(_send(refused, logits), -torch.inf)
    return scores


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


def keep_typical(scores: Tensor, ps: list[float]) -> Tensor:
    """Applies typical sampling: keeps the tokens whose surprisal is closest to the entropy."""
    if not any(0 < p < 1 for p in ps):
        return scores
    column = _send([p if 0 < p < 1 else np.inf for p in ps], scores, torch.float64)[:, None]
    logs = scores.log_softmax(-1, dtype=torch.float64)
    distances = (logs - (logs * logs.exp()).nansum(-1, keepdim=True)).abs()
    ordered = distances.sort()
    short = (logs.exp().gather(-1, ordered.indices).cumsum(-1) < column).sum(-1, keepdim=True)
    most = ordered.values.gather(-1, short.clamp(max=scores.shape[1] - 1))
    return scores.masked_fill(distances > most, -torch.inf)


def filtered(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Returns [rows, vocab] scores after the edits and filters, in transformers' order."""
    scores = edited(logits, [draw.edits for draw in draws])
    rows = [None if draw.settings.takes_likeliest else draw.settings for draw in draws]
    if not any(rows):
        return scores
    temperatures = [max(row.temperature, LEAST_TEMPERATURE) if row else 1 for row in rows]
    scores = scores / _send(temperatures, scores, torch.float32)[:, None]
    scores = keep_top_k(scores, [row.top_k if row else 0 for row in rows])
    scores = keep_top_p(scores, [row.top_p if row else 0 for row in rows])
    scores = keep_min_p(scores, [row.min_p if row else 0 for row in rows])
    return keep_typical(scores, [row.typical_p if row else 1 for row in rows])


def choose_on_device(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Returns a row per draw: whether its logits are finite, the token, any log-probabilities."""
    scores = filtered(logits, draws)
    tokens = scores.argmax(-1, keepdim=True)
    if not all(draw.settings.takes_likeliest for draw in draws):
        # Greedy rows get infinity, which no cumulative sum exceeds, so they keep the argmax.
        uniforms = [np.inf if draw.settings.takes_likeliest else draw.uniform for draw in draws]
        probabilities = scores.softmax(-1, dtype=torch.float64)
        reached = probabilities.cumsum(-1) > _send(uniforms, logits, torch.float64)[:, None]
        reached &= probabilities > 0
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
