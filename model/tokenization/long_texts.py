"""Encoding a text in pieces: whole, it would take some hundred bytes for each of its own."""

import re
from itertools import islice

from .base import Tokenizer

PIECE, _OVERLAP = 1 << 17, 256  # characters
_TRIES = 20
_WORD_END = re.compile(r"\w(?=\W)")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `tokenizer.encode(text)`."""
    done = _next_seam(tokenizer, text, 0)
    ids = tokenizer.encode(text[:done])
    while done < len(text):
        end = _next_seam(tokenizer, text, done)
        lead = text[max(0, done - _OVERLAP) : done]  # a text's start may be read otherwise
        ids += tokenizer.encode(lead + text[done:end])[len(tokenizer.encode(lead)) :]
        done = end
    return ids


def _next_seam(tokenizer: Tokenizer, text: str, done: int) -> int:
    """A place where what follows does not change the ids of what came before."""
    for start in range(done + PIECE, len(text), PIECE):
        for word in islice(_WORD_END.finditer(text, start, start + PIECE), _TRIES):
            seam = word.end()
            lead = text[max(0, seam - _OVERLAP) : seam]
            before = tokenizer.encode(lead)
            if tokenizer.encode(lead + text[seam : seam + _OVERLAP])[: len(before)] == before:
                return seam
    return len(text)
