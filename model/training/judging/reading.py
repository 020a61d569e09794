"""One forward pass over a passage: each token's loss, and the words that the model foresees."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...engine import Model
from ...generation import scoring
from .passages import Passage

_SURE = math.log(2)  # a token with a smaller loss is likelier than all the others together
# Chinese and Japanese have no spaces, so two of their characters count as a word.
_WORD = re.compile(rb"((?:[\xe3-\xe9][\x80-\xbf]{2}){1,2}|[^\s\xe3-\xe9]+)")


class Word(NamedTuple):
    key: tuple[bytes, int]  # its bytes and their occurrence, which match across tokenizers
    start: int
    end: int
    foreseen: bool  # each of its tokens is the model's clear first choice
    loss: float  # of those tokens together


@dataclass(frozen=True)
class Reading:
    losses: list[float]  # of the counted tokens
    sizes: list[int]  # the same tokens' lengths in bytes
    text: bytes  # of the whole passage
    words: list[Word]


def read(model: Model, passage: Passage) -> Reading:
    ids, counted = passage.encoded(model)
    if not any(counted):
        return Reading([], [], b"", [])
    losses, scheduler = [math.inf] * len(ids), model.scheduler
    tables = scoring.logprob_tables(
        scheduler, ids, max(1, model.context // 2), done=counted.index(True)
    )
    for first, table in scheduler.drive(tables):
        targets = torch.tensor(ids[first : first + len(table)], device=table.device)
        losses[first : first + len(table)] = (-table.gather(1, targets[:, None])[:, 0]).tolist()
    special = {*model.tokenizer.special_ids, *model.tokenizer.end_ids}
    pieces = [b"\n" if token in special else model.tokenizer.piece(token) for token in ids]
    measured = [loss if is_counted else math.inf for loss, is_counted in zip(losses, counted)]
    return Reading(
        [loss for loss, is_counted in zip(losses, counted) if is_counted],
        [len(piece) for piece, is_counted in zip(pieces, counted) if is_counted],
        b"".join(pieces),
        _words(pieces, measured),
    )


def _words(pieces: list[bytes], losses: list[float]) -> list[Word]:
    """A word is foreseen together with the space before it. Bare punctuation joins the next one."""
    text = b"".join(pieces)
    token_at = [token for token, piece in enumerate(pieces) for _ in piece]
    words, seen, previous_end = [], Counter[bytes](), 0
    for found in _WORD.finditer(text):
        if any(map(str.isalnum, found[0].decode(errors="ignore"))):
            seen[found[0]] += 1
            own = losses[token_at[previous_end] : token_at[found.end() - 1] + 1]
            words.append(
                Word((found[0], seen[found[0]]), *found.span(), max(own) < _SURE, sum(own))
            )
            previous_end = found.end()
    return words
