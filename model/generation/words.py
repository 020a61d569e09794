"""Finds word boundaries between tokens, so that repetition penalties do not break up words.

A word is a run of letters and digits, with any hyphens, dots or slashes inside it. A few
capitalised words in a row are one name. Every other token counts as a word of its own: punctuation,
a line break, and a character of a script that has no spaces. So where each word is one token, a run
is as long in words as in tokens.
"""

from array import array
from copy import copy
from enum import Enum
from functools import lru_cache
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray

from ..backends.draws import Ids
from ..tokenization.base import Tokenizer
from .characters import begins_inside_a_character
from .runs import Run

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # katakana spells names
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_JOINER = r"[\-‐‑_'’./:@+#=&?%・]"
_PARTICLE = "(?:v[ao]n|d[aeiou]|de[lnrs]|l[ae]|[ae]l|bin|ibn|of|of the|фон|ван|д[аеи]|дер|ибн|аль)"
_CAPITALISED = rf"(?P<part>(?!I\b(?!\.))\p{{Lu}}{_LETTER}*(?:{_JOINER}{_LETTER}+)*)"
_AFTER_INITIAL = r"(?<=\b(?:\p{Lu}|Mrs?|Ms|Dr|St)) ?[.] ?"
# ruGPT2's tokenizer has spaces around a hyphen, and before the dot of an initial.
_GAP = rf"(?:[ \xa0](?:{_PARTICLE}[ -]){{0,2}}| - (?:\p{{Ll}}{{1,3}} - )?|{_AFTER_INITIAL})"
_NAME = regex.compile(rf"(?V1)(?<!{_LETTER}){_CAPITALISED}(?:{_GAP}{_CAPITALISED}| - \d+)+")
_MAY_BE_IN_A_NAME = regex.compile(r"[\p{Lu}\d]")  # a name can continue only if one of these follows
_IN_A_WORD = regex.compile(
    rf"(?V1)(?<={_LETTER}{_JOINER}{{0,3}})(?={_JOINER}{{0,3}}{_LETTER})"
    r"|(?<=\d,?)(?=,?\d)|(?=[\p{M}\u200d])|(?<=\u200d)"
)
_AFTER_A_LETTER = regex.compile(rf"(?V1)(?<={_LETTER})")
_WORD_IS_OPEN = regex.compile(rf"(?V1)(?<={_LETTER}[\-‐‑_'’]?|\ufffd)")
_GOES_ON = regex.compile(rf"(?V1){_LETTER}|\ufffd")

TOKENS_IN_A_WORD = 64  # the most assumed when searching for a repeat of n words
_MOST_NAME_PARTS = 5  # more capitalised words are a title or all-caps text, not a name
_LONG_WORD = 24  # characters; past this, a word that repeats itself is a loop
_ENDLESS_WORD = 256  # tokens; past this, no part of a word is exempt from penalties
_BYTES_BEFORE, _BYTES_AFTER = 160, 48  # the context used to classify a token boundary
_MOST_CACHED = 1 << 14


class Edge(Enum):
    """The kind of boundary before a token."""

    BEGINS = "a word begins, and penalties apply"
    INSIDE = "the token goes on with a word or a name"
    CLOSES = "the token ends a word that has begun; a penalty would make the word run on"


class Words:
    def __init__(self, tokenizer: Tokenizer, ids: "array[int]") -> None:
        """`ids` is shared with the caller, which keeps appending tokens to it."""
        self._tokenizer, self._ids = tokenizer, ids
        # An edge is cached by position once later tokens cannot change it.
        self._edges: dict[int, Edge] = {}
        self._text = bytearray()
        self._offsets = array("q", [0])  # each token's byte offset, then the text's length
        self._long_word = 0  # the latest result of `_find_long_word`

    def fork(self, ids: "array[int]") -> Self:
        clone = copy(self)
        clone._ids, clone._edges = ids, dict(self._edges)
        clone._text, clone._offsets = self._text[:], self._offsets[:]
        return clone

    def measure(self, runs: dict[int, Run], start: int) -> dict[int, int]:
        """Returns each repeat's length in words, omitting those whose next token is exempt.

        The repeats' positions are relative to `start`. A repeat within an overlong last word is not
        exempt, and is measured in tokens.
        """
        self._catch_up()
        lengths = {}
        for token, (place, length) in runs.items():
            place += start
            if self._edge(place) is Edge.BEGINS:
                edges = map(self._edge, range(place - length, place))
                lengths[token] = sum(edge is not Edge.INSIDE for edge in edges)
            elif place > self._long_word:
                lengths[token] = length
        return lengths

    def unspared(self, tokens: Ids, start: int) -> NDArray[np.bool_]:
        """Returns a mask of the `tokens` that would not continue the text's last word or name."""
        self._catch_up()
        ids, long_word = self._ids, self._long_word
        spared = np.zeros(len(tokens), np.bool_)
        for token in self._continuations(start):
            spared |= tokens == token
        ending = self._text[-8:].decode(errors="replace")
        if _WORD_IS_OPEN.match(ending, len(ending)):
            letters = _begin_with_a_letter(self._tokenizer, tokens)
            if loop := ids[long_word:]:
                letters &= ~np.isin(tokens, loop)
            spared |= letters
        return ~spared

    def _continuations(self, start: int) -> set[int]:
        """Returns the tokens that continued or closed a word after past uses of the last token."""
        ids = self._ids
        window = np.frombuffer(ids[start : self._long_word], np.int64)
        places = (place + start + 1 for place in (window[:-1] == ids[-1]).nonzero()[0].tolist())
        return {ids[place] for place in places if self._edge(place) is not Edge.BEGINS}

    def _find_long_word(self) -> int:
        """Returns the position of the last word if it is overlong, or else the text's length."""
        end = len(self._ids)
        for place in range(end - 1, max(-1, end - _ENDLESS_WORD), -1):
            if self._edge(place) is Edge.BEGINS:
                word = self._text[self._offsets[place] :]
                return place if len(word.decode(errors="ignore")) > _LONG_WORD else end
        return 0

    def _edge(self, place: int) -> Edge:
        if (edge := self._edges.get(place)) is None:
            offset = self._offsets[place]
            after = self._text[offset : offset + _BYTES_AFTER]
            edge = self._find_edge(place, after)
            if len(self._edges) > _MOST_CACHED:
                self._edges.clear()
            if len(after) >= _BYTES_AFTER:
                self._edges[place] = edge
        return edge

    def _find_edge(self, place: int, after: bytearray) -> Edge:
        if not place:
            return Edge.BEGINS
        if begins_inside_a_character(after):
            return Edge.INSIDE
        offset = self._offsets[place]
        before = self._text[max(0, offset - _BYTES_BEFORE) : offset].decode(errors="replace")
        text, at = before + after.decode(errors="ignore"), len(before)
        if _IN_A_WORD.match(text, at):
            return Edge.CLOSES if text[at] in "'’" else Edge.INSIDE  # as in "don't": two words
        if self._tokenizer.piece(self._ids[place]) == b" " and not before[-1:].isspace():
            return Edge.INSIDE  # the next token begins the word
        if _MAY_BE_IN_A_NAME.search(text, at) and _is_in_a_name(text, at):
            return Edge.INSIDE
        touches_a_word = _AFTER_A_LETTER.match(text, at) and not after.startswith(b" ")
        if touches_a_word and self._edge(place - 1) is Edge.INSIDE:
            return Edge.CLOSES
        return Edge.BEGINS

    def _catch_up(self) -> None:
        """Takes in the tokens that were appended since the last call."""
        if new := self._ids[len(self._offsets) - 1 :]:
            for piece in map(self._tokenizer.piece, new):
                self._text += piece
                self._offsets.append(len(self._text))
            self._long_word = self._find_long_word()


def _is_in_a_name(text: str, at: int) -> bool:
    return any(
        name.start() < at < name.end() and len(name.captures("part")) <= _MOST_NAME_PARTS
        for name in _NAME.finditer(text)
    )


@lru_cache(8)
def _known_beginnings(tokenizer: Tokenizer) -> NDArray[np.int8]:
    """Returns a cache by token: 1 if it begins with a letter, 0 if not, -1 if not yet computed."""
    return np.full(tokenizer.size + 1, -1, np.int8)  # the last entry covers all padding ids


def _begin_with_a_letter(tokenizer: Tokenizer, tokens: Ids) -> NDArray[np.bool_]:
    """Returns a mask of the tokens that begin with a letter or an incomplete UTF-8 character."""
    known, rows = _known_beginnings(tokenizer), np.minimum(tokens, tokenizer.size)
    for token in rows[known[rows] < 0].tolist():
        known[token] = bool(_GOES_ON.match(tokenizer.piece(token).decode(errors="replace")))
    letters: NDArray[np.bool_] = known[rows] == 1
    return letters
