"""Log-probabilities of given tokens, over texts of any length."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from model import report
from model.errors import ModelError
from model.generation.scheduler import Predictor

_AT_ONCE = 256  # positions; each has a logit for every token in the vocabulary


@dataclass(frozen=True)
class Score:
    loss: float  # nats per scored token
    perplexity: float
    tokens: int  # scored: all but the first
    stride: int

    @classmethod
    def of(cls, total_loss: float, tokens: int, stride: int) -> "Score":
        loss = total_loss / tokens
        return cls(loss, math.exp(min(loss, 700)), tokens, stride)


def finite_logits(predictor: Predictor, ids: list[int], last: int) -> Tensor:
    while not (logits := predictor.predict([ids], last)[0]).amax(-1).isfinite().all():
        predictor.recover()
    return logits


def check_stride(stride: int | None, context: int) -> int:
    if stride is None:
        return max(1, context // 2)
    if not isinstance(stride, int) or not 1 <= stride <= context:
        raise ModelError(f"The stride must lie between 1 and the model's context of {context}.")
    return stride


def logprob_tables(
    predictor: Predictor, ids: list[int], stride: int
) -> Iterator[tuple[int, Tensor]]:
    """(i, table): row j of the table is the distribution that ids[i + j] was predicted from.

    Windows of the context's length begin every `stride` tokens, and each scores the tokens that no
    earlier one has. A window's first token has nothing before it, and is not scored by it.
    """
    done = 0
    for begin in range(0, len(ids), stride):
        end = min(begin + predictor.backend.context, len(ids))
        for first in range(max(done, begin + 1), end, _AT_ONCE):
            stop = min(first + _AT_ONCE, end)
            yield (
                first,
                finite_logits(predictor, ids[begin : stop - 1], stop - first).log_softmax(-1),
            )
        if (done := end) == len(ids):
            return


def score(predictor: Predictor, ids: list[int], stride: int) -> Score:
    if len(ids) < 2:
        raise ModelError("The text is too short to score. Give one of two tokens or more.")
    total, count = 0.0, 0
    for first, table in logprob_tables(predictor, ids, stride):
        targets = torch.tensor(ids[first : first + len(table)], device=table.device)
        total -= table.gather(1, targets[:, None]).sum(dtype=torch.float64).item()
        count += len(table)
        report.progress("Scoring tokens", first + len(table), len(ids))
    return Score.of(total, count, stride)
