"""Logits and log-probabilities of given tokens, over texts of any length.

The generators here yield None whenever the scheduler must take a step: see `Scheduler.follow`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError
from ..perplexity import perplexity_of
from .scheduler import Scheduler
from .sequence import Sequence
from .task import Task, never

Table = tuple[int, Tensor]  # a token's index, and a row for it and for each of the next few


@dataclass(frozen=True)
class Score:
    loss: float  # nats per scored token
    perplexity: float
    tokens: int  # the number scored: all but the first, or all that follow a context
    stride: int
    bytes: int = 0  # of those tokens' text, in UTF-8
    bits_per_byte: float = 0  # unlike the loss, it compares across tokenizers

    @classmethod
    def of(cls, total_loss: float, tokens: int, stride: int, size: int) -> "Score":
        loss, bits = total_loss / tokens, total_loss / math.log(2)
        return cls(loss, perplexity_of(loss), tokens, stride, size, bits / max(1, size))


class Scoring(Sequence):
    """Gives the logits after each token from `first` on, a chunk at a time."""

    def __init__(self, ids: list[int], first: int) -> None:
        super().__init__(ids)
        self.keeps_cache, self._first = False, first
        self.error: Exception | None = None

    def reusable(self) -> int:
        return self._first

    def advance(self, logits: Tensor) -> None:
        self.output.append((self._first, logits))
        self._first += len(logits)
        self.done = self._first == len(self.ids)

    def cancel(self) -> None:
        self.done = True

    def fail(self, error: Exception) -> None:
        self.done, self.error = True, error


def logit_tables(
    scheduler: Scheduler, ids: list[int], first: int = 0, cancelled: Callable[[], bool] = never
) -> Iterator[Table | None]:
    """Yields (i, table), where row j is the logits after ids[i + j]. `ids` must fit the context."""
    sequence = Scoring(ids, first)
    yield from scheduler.follow(Task([sequence], cancelled, max_unread=2))  # tables are large
    if sequence.error:
        raise sequence.error


def check_stride(stride: int | None, context: int) -> int:
    if stride is None:
        return max(1, context // 2)
    if isinstance(stride, str):
        raise ModelError("To score a continuation, call score(continuation, context=...).")
    if not isinstance(stride, int) or not 1 <= stride <= context:
        raise ModelError(
            Message("The stride must lie between 1 and the model's context of {}.", context)
        )
    return stride


def logprob_tables(
    scheduler: Scheduler,
    ids: list[int],
    stride: int,
    cancelled: Callable[[], bool] = never,
    done: int = 0,
) -> Iterator[Table | None]:
    """Yields (i, table), where row j is the log-probabilities that predict ids[i + j].

    Scoring starts at index `done`. Windows of the context's length begin every `stride` tokens, and
    each scores the tokens that no earlier window has. A window cannot score its own first token.
    """
    for begin in range(0, len(ids), stride):
        end, first = min(begin + scheduler.backend.context, len(ids)), max(done, begin + 1)
        if first < end:
            for table in logit_tables(
                scheduler, ids[begin : end - 1], first - begin - 1, cancelled
            ):
                yield table and (begin + table[0] + 1, table[1].log_softmax(-1))
        if (done := max(done, end)) == len(ids) or cancelled():
            return


def score(scheduler: Scheduler, ids: list[int], stride: int, given: int, size: int) -> Score:
    """Scores the tokens after the first `given`. Their text is `size` bytes long."""
    total, count = 0.0, 0
    for first, table in scheduler.drive(logprob_tables(scheduler, ids, stride, done=given)):
        targets = torch.tensor(ids[first : first + len(table)], device=table.device)
        total -= table.gather(1, targets[:, None]).sum(dtype=torch.float64).item()
        count += len(table)
        report.progress(report.Stage.SCORING, first + len(table), len(ids))
    return Score.of(total, count, stride, size)
