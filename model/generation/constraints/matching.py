"""Follows one sample through its grammar, and gives the tokens that may come next."""

from collections.abc import Collection
from copy import copy
from functools import lru_cache
from typing import Self

import llguidance
import numpy as np

from mpu_compat.messages import Message

from ...backends.draws import Bitmask, Ids, bitmask_of, flags_of
from ...errors import SettingError
from ...tokenization.base import Tokenizer
from ..bans import all_banned
from .grammars import grammar_of, unusable, whole_grammar
from .pieces import Pieces

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_DEAD_END = "NoExtension"  # how llguidance's error begins when no token fits


def _cause_in(error: str) -> str:
    """Returns the telling line of llguidance's error. For a regex, that comes after the pattern."""
    if error.startswith(_DEAD_END):
        return Message("no text that the model's vocabulary can write fits it")
    first, *others = error.split("\n")
    reasons = (line.removeprefix("error: ") for line in others if line.startswith("error: "))
    return next(reasons, first)[:300]


def without(allowed: Bitmask, banned: Ids) -> Bitmask:
    left = allowed.copy()
    np.bitwise_and.at(left.view(np.uint32), banned >> 5, ~(1 << (banned & 31)).astype(np.uint32))
    return left


class Constraint:
    """`allowed` has the tokens that may come next. It has none once the text `is_complete`."""

    def __init__(self, setting: str, matcher: llguidance.LLMatcher, pieces: Pieces) -> None:
        self._setting, self._matcher, self.pieces = setting, matcher, pieces
        self.drops_first_space = self.drops_last_space = False  # a spare one is not in the text
        self._find_allowed()

    def fork(self) -> Self:
        clone = copy(self)
        clone._matcher = self._matcher.deep_copy()
        return clone

    def append(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._find_allowed()

    def _mask(self) -> Bitmask:
        words = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.int32)
        if error := self._matcher.get_error():
            raise unusable(self._setting, _cause_in(error))
        return words

    def _find_allowed(self) -> None:
        words, rows = self._mask(), self.pieces.eos_token_id
        word, bit = divmod(rows, 32)
        self.may_end = bool(words[word] >> bit & 1)
        words.view(np.uint32)[word] &= ~np.uint32(1 << bit)
        self.allowed: Bitmask = words[: -(-rows // 32)]

    @property
    def is_complete(self) -> bool:
        return self.may_end and not self.allowed.any()

    def allowed_with(self, end_ids: Collection[int], bans: list[Ids]) -> Bitmask:
        """Returns the allowed tokens, less the first of the alternative `bans` that leaves some."""
        allowed = self.allowed.copy()
        for token in end_ids if self.may_end else ():
            allowed.view(np.uint32)[token // 32] |= np.uint32(1 << token % 32)
        for banned in bans:
            if (left := without(allowed, banned) if len(banned) else allowed).any():
                return left
        raise all_banned()


class TrailingSpaceConstraint(Constraint):
    """For tokens that carry the space after a word. The last word's space is a spare one."""

    def _can_end_with(self, token: int) -> bool:
        end = self.pieces.eos_token_id
        return self._matcher.validate_tokens([end + 1 + token, end]) == 2

    def append(self, token: int) -> None:
        self.drops_last_space = self._can_end_with(token)
        if self._matcher.validate_tokens([token]):
            super().append(token)
        else:
            self.allowed = np.zeros_like(self.allowed)
        self.may_end |= self.drops_last_space

    def _find_allowed(self) -> None:
        rows = self.pieces.eos_token_id
        spaced, [self.may_end], bare = np.split(
            flags_of(self._mask(), 2 * rows + 1), [rows, rows + 1]
        )
        last_words = filter(self._can_end_with, np.flatnonzero(bare & ~spaced).tolist())
        spaced[list(last_words)] = True
        self.allowed = bitmask_of(spaced)
        if not (self.may_end or self.drops_last_space or spaced.any()):
            raise unusable(self._setting, _cause_in(_DEAD_END))


class Constraints:
    """Compiles constraints for one model, and keeps the latest few."""

    def __init__(self, tokenizer: Tokenizer, rows: int, never: Collection[int]) -> None:
        self._pieces = Pieces(tokenizer, rows, never)
        self._kind = TrailingSpaceConstraint if tokenizer.spaces_trail else Constraint
        self._forces = self._pieces.has_every_byte and not tokenizer.spaces_trail
        self._tokenizer = self._pieces.for_llguidance()
        self._spaced = np.array([piece[:1] == b" " for piece in self._pieces.text_bytes[:rows]])
        self._compiled = lru_cache(maxsize=8)(self._compile)

    def start(self, setting: str, text: str) -> Constraint:
        return self._compiled(setting, text).fork()

    def _compile(self, setting: str, text: str) -> Constraint:
        """A model begins a text with a word's usual token, which may carry a space.

        So one space is allowed there and left out of the text, unless the text may have its own.
        """
        grammar = grammar_of(setting, text)

        def spaced(before: bool) -> Constraint:
            whole = whole_grammar(grammar, before, self._forces)
            matcher = llguidance.LLMatcher(self._tokenizer, whole, log_level=0, limits=_LIMITS)
            constraint = self._kind(setting, matcher, self._pieces)
            constraint.drops_first_space = before
            return constraint

        try:
            bare = spaced(before=False)
        except SettingError:  # the vocabulary may have the first word only with its space
            return spaced(before=True)
        has_own = (flags_of(bare.allowed, len(self._spaced)) & self._spaced).any()
        return bare if has_own or bare.is_complete else spaced(before=True)
