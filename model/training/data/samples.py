"""Which runs of the corpus are trained on and measured on, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..options import Options
from .corpus import Corpus

Spans = NDArray[np.int64]  # [samples, start and end]; every token but the first is a target
_MOST_HELD_TOKENS = 1 << 15  # more would only make each evaluation slower
_LEAST_TOKENS, _LEAST_SAMPLES = 200, 4  # less data than this is all needed for training


class Batch(NamedTuple):
    """[rows, tokens]. Padding is known by its place, never by its id."""

    inputs: Tensor
    targets: Tensor
    real: Tensor


def targets_in(spans: Spans) -> int:
    return int((spans[:, 1] - spans[:, 0] - 1).sum())


@dataclass(frozen=True)
class Samples:
    corpus: Corpus
    training: Spans
    held_out: Spans

    @classmethod
    def of(cls, corpus: Corpus, block_size: int, options: Options) -> "Samples":
        bounds = np.concatenate([[0], corpus.ends])
        parts = bounds[: corpus.training_documents + 1], bounds[corpus.training_documents :]
        training, given = (
            _in_blocks(part if options.line_by_line else part[[0, -1]], block_size)
            for part in parts
        )
        if len(given) or not options.held_out:
            return cls(corpus, training, given)
        return cls(corpus, *_hold_out(training, options))

    @property
    def longest(self) -> int:
        spans = np.concatenate([self.training, self.held_out])
        return int((spans[:, 1] - spans[:, 0]).max()) - 1

    def shuffled(self, seed: int, epoch: int) -> Spans:
        """It depends on these two alone, so a resumed run has the same order."""
        return self.training[np.random.default_rng([seed, epoch]).permutation(len(self.training))]

    def batches(self, spans: Spans, most_tokens: int, device: torch.device) -> Iterator[Batch]:
        """Longest first, so that little is padding, and each of `most_tokens` with its padding."""
        waiting = sorted(spans.tolist(), key=lambda span: span[0] - span[1])
        done = 0
        while done < len(waiting):
            width = waiting[done][1] - waiting[done][0]
            rows = waiting[done : done + max(1, most_tokens // (width - 1))]
            done += len(rows)
            ids = torch.zeros(len(rows), width, dtype=torch.int64)
            for row, (start, end) in zip(ids, rows):
                row[: end - start] = torch.from_numpy(self.corpus.read(start, end))
            lengths = torch.tensor([end - start for start, end in rows])
            real = torch.arange(1, width) < lengths[:, None]
            ids = ids.to(device)
            yield Batch(ids[:, :-1], ids[:, 1:], real.to(device))


def _in_blocks(bounds: NDArray[np.int64], size: int) -> Spans:
    """The texts between the bounds. A block's last target is the next one's first input."""
    counts = np.maximum(0, -(-(np.diff(bounds) - 1) // size))
    text = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(text)) - (np.cumsum(counts) - counts)[text]
    starts = bounds[text] + number * size
    return np.stack([starts, np.minimum(starts + size + 1, bounds[text + 1])], axis=1)


def _hold_out(spans: Spans, options: Options) -> tuple[Spans, Spans]:
    """Samples from all over the data, or a part of the middle one if a whole one is too much."""
    tokens = targets_in(spans)
    share = min(options.held_out, _MOST_HELD_TOKENS / tokens)
    count = min(round(share * len(spans)), len(spans) - 1)
    if options.line_by_line and len(spans) >= _LEAST_SAMPLES:
        count = max(count, 1)
    if count:
        bounds = np.arange(count + 1) * len(spans) // count
        # Not at even steps: every other line may be of a kind of its own.
        held = np.random.default_rng(0).integers(bounds[:-1], bounds[1:])
        return np.delete(spans, held, axis=0), spans[held]
    if options.line_by_line or tokens < _LEAST_TOKENS:
        return spans, spans[:0]
    middle = (len(spans) - 1) // 2
    start, end = spans[middle]
    length = min(max(1, round(share * tokens)), (end - start - 1) // 2)
    first = (start + end - 1 - length) // 2
    around = np.array([[start, first + 1], [first + length, end]])
    training = np.concatenate([spans[:middle], around, spans[middle + 1 :]])
    return training[training[:, 1] - training[:, 0] > 1], np.array([[first, first + length + 1]])
