"""Encodes a long text in chunks, since one call needs 100 or more bytes of RAM per byte."""

import re
from itertools import islice

from .base import Tokenizer

PIECE, _OVERLAP = 1 << 17, 256  # characters
_TRIES = 20
_WORD_END = re.compile(r"\w(?=\W)")


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns the same ids as `tokenizer.encode(text)`."""
    done = _next_seam(tokenizer, text, 0)
    ids = tokenizer.encode(text[:done])
    while done < len(text):
        end = _next_seam(tokenizer, text, done)
        lead = text[max(0, done - _OVERLAP) : done]  # a text's start may tokenize differently
        ids += tokenizer.encode(lead + text[done:end])[len(tokenizer.encode(lead)) :]
        done = end
    return ids


def _next_seam(tokenizer: Tokenizer, text: str, done: int) -> int:
    """Returns the next split point at which the following text does not change the earlier ids."""
    for start in range(done + PIECE, len(text), PIECE):
        for word in islice(_WORD_END.finditer(text, start, start + PIECE), _TRIES):
            seam = word.end()
            lead = text[max(0, seam - _OVERLAP) : seam]
            before = tokenizer.encode(lead)
            if tokenizer.encode(lead + text[seam : seam + _OVERLAP])[: len(before)] == before:
                return seam
    return len(text)
