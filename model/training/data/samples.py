"""Splits the corpus into training and held-out samples, and shuffles and batches them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..options import Options
from .chats import Chats
from .corpus import Corpus

Spans = NDArray[
    np.int64
]  # [samples, start and end]; in a text, all but the first token are targets
_MOST_HELD_TOKENS = 1 << 15  # more would only make each evaluation slower
_LEAST_TOKENS, _LEAST_SAMPLES = 200, 4  # less data than this is all needed for training
_BATCHES_SORTED_TOGETHER = 32  # with more, every epoch would have nearly the same batches


class Batch(NamedTuple):
    """Tensors of shape [rows, tokens]. `real` marks the targets that count in the loss.

    The others are padding, which has no id of its own, and the turns that are not answers.
    """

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
        chats = corpus.chats
        examples, given_examples = np.split(chats.spans, [chats.training])
        if options.held_out and not (len(given) or len(given_examples)):
            training, given = _hold_out(training, options) if len(training) else (training, given)
            examples, given_examples = _hold_out_conversations(chats, options.held_out)
        return cls(
            corpus, np.concatenate([training, examples]), np.concatenate([given, given_examples])
        )

    def targets(self, spans: Spans) -> int:
        """Returns the number of tokens in `spans` that count in the loss."""
        chats = self.corpus.chats
        is_chat = chats.holds(spans[:, 0])
        return targets_in(spans[~is_chat]) + int(
            chats.targets[chats.number_at(spans[is_chat, 0])].sum()
        )

    @property
    def longest(self) -> int:
        spans = np.concatenate([self.training, self.held_out])
        return int((spans[:, 1] - spans[:, 0]).max()) - 1

    def shuffled(self, seed: int, epoch: int, batch_size: int = 1) -> Spans:
        """Returns an epoch's samples in an order that depends only on `seed` and `epoch`.

        A resumed run therefore sees the same order. Conversations differ in length, so each batch
        gets ones of about the same length.
        """
        random = np.random.default_rng([seed, epoch])
        order = self.training[random.permutation(len(self.training))]
        if not len(self.corpus.chats):
            return order
        whole, rest = np.split(order, [len(order) - len(order) % batch_size])
        groups = np.arange(len(whole)) // (_BATCHES_SORTED_TOGETHER * batch_size)
        batches = whole[np.lexsort((whole[:, 1] - whole[:, 0], groups))].reshape(-1, batch_size, 2)
        return np.concatenate([random.permutation(batches).reshape(-1, 2), rest])

    def batches(self, spans: Spans, most_tokens: int, device: torch.device) -> Iterator[Batch]:
        """Yields micro-batches of at most `most_tokens` tokens, padding included, or of one row.

        Samples are sorted longest first, to minimise padding.
        """
        waiting = sorted(spans.tolist(), key=lambda span: span[0] - span[1])
        done, chats = 0, self.corpus.chats
        while done < len(waiting):
            width = waiting[done][1] - waiting[done][0]
            rows = waiting[done : done + max(1, most_tokens // (width - 1))]
            if len(chats):  # a much shorter row waits for the next pass
                rows = [(start, end) for start, end in rows if 2 * (end - start) > width]
            done += len(rows)
            ids = torch.zeros(len(rows), width, dtype=torch.int64)
            for row, (start, end) in zip(ids, rows):
                row[: end - start] = torch.from_numpy(self.corpus.read(start, end))
            lengths = torch.tensor([end - start for start, end in rows])
            real = torch.arange(1, width) < lengths[:, None]
            for own, (start, end) in zip(real, rows):
                if chats.holds(start):
                    own[: end - start - 1] = torch.from_numpy(chats.mask(start + 1, end))
            ids = ids.to(device)
            yield Batch(ids[:, :-1], ids[:, 1:], real.to(device))


def _in_blocks(bounds: NDArray[np.int64], size: int) -> Spans:
    """Cuts each text between `bounds` into blocks of at most `size` targets.

    A block's last target is the next block's first input.
    """
    counts = np.maximum(0, -(-(np.diff(bounds) - 1) // size))
    text = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(text)) - (np.cumsum(counts) - counts)[text]
    starts = bounds[text] + number * size
    return np.stack([starts, np.minimum(starts + size + 1, bounds[text + 1])], axis=1)


def _hold_out_conversations(chats: Chats, share: float) -> tuple[Spans, Spans]:
    """Returns the training and the held-out examples. No conversation is split between them."""
    sizes = np.bincount(chats.conversations, np.diff(chats.spans)[:, 0])
    candidates = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    room, held = min(share * chats.tokens, _MOST_HELD_TOKENS), []
    for number in candidates[:-1]:
        if sizes[number] <= room:
            room -= int(sizes[number])
            held.append(number)
    if not held and len(candidates) >= _LEAST_SAMPLES:
        held.append(candidates[sizes[candidates].argmin()])
    is_held = np.isin(chats.conversations, held)
    return chats.spans[~is_held], chats.spans[is_held]


def _hold_out(spans: Spans, options: Options) -> tuple[Spans, Spans]:
    """Returns the training and the held-out spans.

    Held-out samples are spread over the data. If one whole sample would be too much, a part of the
    middle sample is held out.
    """
    tokens = targets_in(spans)
    share = min(options.held_out, _MOST_HELD_TOKENS / tokens)
    count = min(round(share * len(spans)), len(spans) - 1)
    if options.line_by_line and len(spans) >= _LEAST_SAMPLES:
        count = max(count, 1)
    if count:
        bounds = np.arange(count + 1) * len(spans) // count
        # Random, not evenly spaced: lines may alternate between two kinds, and a fixed stride could
        # pick only one kind.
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
