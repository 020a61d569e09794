"""Finds the tokens that would complete a banned word or phrase, however it is tokenised.

Texts are compared in a normalised ("plain") form: case-folded, without spaces, and with a marker at
the start of each word. A token is banned if it leaves the text ending in a banned word, even if a
later token could extend that word: the model would be forced to, and would write nonsense.
"""

import codecs
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..backends.draws import Ids
from ..errors import SettingError
from ..tokenization.base import Tokenizer
from .characters import UNSPACED, begins_inside_a_character

_WORD_START, _TOKEN_START = "\x01", "\x02"
_LETTER = rf"[^\W{UNSPACED}]"
# These are slow to compile, so `re` does that when a ban first needs them.
_BEFORE_WORD, _ENDS_IN_WORD = f"(?<!{_LETTER})(?={_LETTER})", f"{_LETTER}\\Z"
_SPACES = {False: re.compile(r"\s+"), True: re.compile(r"[^\S\n]+")}
_ALIKE = str.maketrans("ё’\x01\x02", "е'\ufffd\ufffd")
_LOOK_BACK = 1000  # prompt tokens searched for the start of a ban; no ban is longer


def _plain(text: str, in_word: bool, line_breaks: bool) -> str:
    """Normalises `text` for matching. `in_word` is whether a letter comes just before it."""
    marked = re.sub(_BEFORE_WORD, _WORD_START, text.casefold().translate(_ALIKE))
    return _SPACES[line_breaks].sub("", marked.removeprefix(_WORD_START) if in_word else marked)


@lru_cache(8)
def _vocabulary(tokenizer: Tokenizer, in_word: bool, line_breaks: bool) -> tuple[str, Ids]:
    """Returns all normalised pieces in one string, for fast search, and each piece's offset."""
    texts = (tokenizer.piece(token).decode(errors="replace") for token in range(tokenizer.size))
    pieces = [_TOKEN_START + _plain(text, in_word, line_breaks) for text in texts]
    return "".join(pieces), np.cumsum([0, *map(len, pieces)])


@lru_cache(2)
def _continuation_tokens(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that begin with a UTF-8 continuation byte."""
    return [t for t in range(tokenizer.size) if begins_inside_a_character(tokenizer.piece(t))]


class State(NamedTuple):
    """The matcher's state after a text, which determines the banned tokens."""

    begun: str = ""  # the longest suffix of the normalised text that is a prefix of a ban
    in_word: bool = False
    partial: bytes = b""  # the bytes of an incomplete UTF-8 character


class Phrases:
    """Matches a set of banned phrases.

    Either every phrase contains a line break, or none does and line breaks count as spaces.
    """

    def __init__(self, tokenizer: Tokenizer, phrases: tuple[str, ...]) -> None:
        self._tokenizer, self._line_breaks = tokenizer, "\n" in phrases[0]
        self._rests: dict[str, list[str]] = defaultdict(list)  # regexes for the rest, by prefix
        for phrase in phrases:
            stem = re.sub(rf"^\*(?={_LETTER})|(?<={_LETTER})\*\Z", "", phrase.strip(" "))
            any_start = phrase.strip(" ").startswith("*") and not stem.startswith("*")
            whole = re.search(_ENDS_IN_WORD, phrase.strip(" "))
            plain = _plain(stem, any_start, self._line_breaks)
            for cut in range(len(plain)):
                rest = re.escape(plain[cut:]) + (f"(?!{_LETTER})" if whole else "")
                self._rests[plain[:cut]].append(rest)
        self._longest = max(map(len, self._rests), default=0)
        self._banned: dict[State, Ids] = {}
        self._holding: dict[bool, list[int]] = {}  # tokens that contain a whole ban, by `in_word`

    def after_prompt(self, ids: list[int], spaced: bool) -> State:
        """Returns the state after a prompt. `spaced` is whether it ended in white space.

        The ids cannot show that, because trailing spaces may be stripped before encoding.
        """
        written = b"".join(map(self._tokenizer.piece, ids[-_LOOK_BACK:]))
        return self._after(State(), written + b" " * spaced)

    def after(self, state: State, token: int) -> State:
        return self._after(state, self._tokenizer.piece(token))

    def _after(self, state: State, piece: bytes) -> State:
        text, used = codecs.utf_8_decode(state.partial + piece, "replace")
        plain = state.begun + _plain(text, state.in_word, self._line_breaks)
        ends = (plain[at:] for at in range(max(0, len(plain) - self._longest), len(plain)))
        begun = next((end for end in ends if end in self._rests), "")
        in_word = bool(re.search(_ENDS_IN_WORD, text[-1:])) if text else state.in_word
        return State(begun, in_word, (state.partial + piece)[used:])

    def banned(self, state: State) -> Ids:
        if state not in self._banned:
            tokens = self._after_partial(state) if state.partial else self._after_whole(state)
            self._banned[state] = np.unique(np.array(tokens, np.int64))
        return self._banned[state]

    def _open_rests(self, begun: str) -> list[str]:
        return [rest for at in range(len(begun)) for rest in self._rests.get(begun[at:], ())]

    def _after_whole(self, state: State) -> list[int]:
        pieces, starts = _vocabulary(self._tokenizer, state.in_word, self._line_breaks)

        def tokens(pattern: str) -> list[int]:
            places = [found.start() for found in re.finditer(pattern, pieces)]
            return list(np.searchsorted(starts, places, "right") - 1)

        if state.in_word not in self._holding:
            self._holding[state.in_word] = [t for ban in self._rests[""] for t in tokens(ban)]
        rests = "|".join(self._open_rests(state.begun))
        return self._holding[state.in_word] + (
            tokens(f"{_TOKEN_START}(?:{rests})") if rests else []
        )

    def _after_partial(self, state: State) -> list[int]:
        """Returns the banned tokens after an incomplete UTF-8 character.

        A token that does not continue the character leaves it invalid, which ends the word.
        """
        rests = [*(f"^{rest}" for rest in self._open_rests(state.begun)), *self._rests[""]]
        completes, tokens = re.compile("|".join(rests) or "(?!)"), self.banned(State()).tolist()
        for token in _continuation_tokens(self._tokenizer):
            text = (state.partial + self._tokenizer.piece(token)).decode(errors="replace")
            if completes.search(_plain(text, state.in_word, self._line_breaks)):
                tokens.append(token)
        return list(tokens)


@lru_cache(8)
def phrases_of(tokenizer: Tokenizer, bans: tuple[str, ...]) -> list[Phrases]:
    """Returns the matchers for these bans. Samples share them, and so their cached results."""
    kinds = (tuple(ban for ban in bans if ("\n" in ban) == breaks) for breaks in (False, True))
    return [Phrases(tokenizer, phrases) for phrases in kinds if phrases]


def all_banned() -> SettingError:
    return SettingError("Every token is banned here. Remove some of the bans.", "ban")
