"""Computes the penalties, biases and bans for a text's next token, for every backend."""

from array import array
from copy import copy
from typing import TYPE_CHECKING, Self

import numpy as np

from ..backends.draws import NO_AMOUNTS, NO_IDS, Edits, Floats, Ids
from .bans import all_banned, phrases_of
from .dry import Dry
from .request import Request, Vocabulary
from .runs import repeated_runs
from .words import TOKENS_IN_A_WORD, Words

if TYPE_CHECKING:
    from .constraints.matching import Constraint

PENALTY_WINDOW = 4096  # keeps a token's cost flat for networks with no context limit
_BANNING_BIAS = -100


class Ngrams:
    """Indexes the n-grams of a forward-moving window by their first n - 1 tokens."""

    def __init__(self, size: int) -> None:
        self._lead = size - 1
        self._endings: dict[bytes, tuple[int, ...]] = {}  # oldest first
        self._first = self._next = 0  # n-grams that start in [_first, _next) are indexed

    def fork(self) -> Self:
        clone = copy(self)
        clone._endings = dict(self._endings)
        return clone

    def repeating(self, ids: "array[int]", start: int) -> tuple[int, ...] | None:
        """Returns the tokens that would repeat an n-gram of `ids[start:]`."""
        lead, endings = self._lead, self._endings
        if start > self._first:
            self._forget_before(ids, start)
        at, last = self._next, len(ids) - lead
        while at < last:
            key = ids[at : at + lead].tobytes()
            endings[key] = (*endings.get(key, ()), ids[at + lead])
            at += 1
        self._next = at
        return endings.get(ids[last:].tobytes()) if last >= start else None

    def _forget_before(self, ids: "array[int]", start: int) -> None:
        for at in range(self._first, min(start, self._next)):
            key = ids[at : at + self._lead].tobytes()
            if later := self._endings.pop(key)[1:]:
                self._endings[key] = later
        self._first, self._next = start, max(start, self._next)


class Penalties:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        settings, tokenizer = request.settings, vocabulary.tokenizer
        prompt = request.ids or [tokenizer.start_id]
        self._settings, self._rows = settings, vocabulary.rows
        self._ids, self._prompt_length = array("q", prompt), len(prompt)
        self._not_first = request.not_first
        self._may_end_from = len(prompt) + settings.min_new_tokens

        self._biases = {token: bias for token, bias in settings.logit_bias if bias > _BANNING_BIAS}
        refused = [token for token, _ in settings.logit_bias if token not in self._biases]
        never = np.concatenate([vocabulary.never, np.array(refused, np.int64)])
        self.no_history = _bans(never)
        self._end_ids, self._refused = request.end_ids(tokenizer), np.array(refused, np.int64)
        self._too_early_to_end = _bans(np.concatenate([never, np.array(self._end_ids, np.int64)]))
        self.constraint = vocabulary.constraint(settings)

        self._words = Words(tokenizer, self._ids) if settings.spare_words else None
        size = settings.no_repeat_ngram_size
        self._ngrams = Ngrams(size) if size else None
        self._dry = Dry(settings, tokenizer) if settings.dry_multiplier else None
        self._phrases = phrases_of(tokenizer, settings.ban) if settings.ban else []
        spaced = request.prompt[-1:].isspace()
        self._begun = [phrases.after_prompt(request.ids, spaced) for phrases in self._phrases]
        self._counts = bool(settings.presence_penalty or settings.frequency_penalty)
        self._scales = settings.repetition_penalty != 1
        self._always_edits = bool(
            self._scales or self._counts or self._dry or settings.ban or settings.logit_bias
        )

    def fork(self) -> Self:
        clone = copy(self)
        clone._ids, clone._ngrams = self._ids[:], self._ngrams and self._ngrams.fork()
        clone._words = self._words and self._words.fork(clone._ids)
        clone.constraint = self.constraint and self.constraint.fork()
        return clone

    @property
    def is_complete(self) -> bool:
        """Whether a constraint is satisfied and allows nothing more."""
        return self.constraint is not None and self.constraint.is_complete

    def append(self, token: int) -> None:
        self._ids.append(token)
        if self.constraint and token not in self._end_ids:
            self.constraint.append(token)
        if self._phrases:
            self._begun = [p.after(state, token) for p, state in zip(self._phrases, self._begun)]

    def edits(self, start: int) -> Edits:
        """Returns the edits for the next token. The window begins at `start`, never decreasing."""
        ids = self._ids
        if len(ids) - start > PENALTY_WINDOW:
            start = len(ids) - PENALTY_WINDOW
        plain = self._too_early_to_end if len(ids) < self._may_end_from else self.no_history
        repeats = self._ngrams.repeating(ids, start) if self._ngrams else None
        if repeats and self._words:  # an n-gram of words repeats only if one of tokens does
            repeats = self._repeating_words(self._words, repeats, start)
        if self._not_first and len(ids) == self._prompt_length:
            repeats = (*(repeats or ()), *self._not_first)
        if self.constraint:
            edits = self._constrained(self.constraint, repeats or ())
        elif repeats or self._always_edits:
            edits = _bans(self._banned(plain.banned, repeats or ()))
        else:
            return plain

        seen, written = self._penalised(start) if self._scales or self._counts else (NO_IDS, NO_IDS)
        if self._scales:
            edits.scaled, edits.factor = seen, self._settings.repetition_penalty
        if self._always_edits:
            edits.shifted, edits.amounts = self._shifts(start, written)
        return edits

    def _penalised(self, start: int) -> tuple[Ids, Ids]:
        """Returns the window's tokens that may be penalised, and the generated ones among them."""
        seen = np.array(self._ids[start:], np.int64)
        new = slice(max(0, self._prompt_length - start), None)
        if not self._words:
            return seen, seen[new]
        unspared = self._words.unspared(seen, start)
        return seen[unspared], seen[new][unspared[new]]

    def _repeating_words(
        self, words: Words, repeats: tuple[int, ...], start: int
    ) -> tuple[int, ...]:
        if not (lead := self._settings.no_repeat_ngram_size - 1):
            tokens = np.array(repeats, np.int64)
            return tuple(tokens[words.unspared(tokens, start)].tolist())
        runs = repeated_runs(np.array(self._ids[start:], np.int64), lead, lead * TOKENS_IN_A_WORD)
        return tuple(
            token for token, length in words.measure(runs, start).items() if length >= lead
        )

    def _banned(self, plain: Ids, repeats: tuple[int, ...]) -> Ids:
        words = (phrases.banned(state) for phrases, state in zip(self._phrases, self._begun))
        required = np.concatenate([plain, *words])
        for banned in (np.concatenate([required, np.array(repeats, np.int64)]), required):
            if len(banned) < self._rows or len(np.unique(banned)) < self._rows:
                return banned
        raise all_banned()

    def _constrained(self, constraint: "Constraint", repeats: tuple[int, ...]) -> Edits:
        """The ban on repeats and the least length give way if the constraint leaves no choice."""
        words = (phrases.banned(state) for phrases, state in zip(self._phrases, self._begun))
        required = np.concatenate([self._refused, *words])
        early = self._end_ids if len(self._ids) < self._may_end_from else ()
        wanted = np.concatenate([required, np.array(repeats + early, np.int64)])
        edits = _bans(NO_IDS)
        edits.allowed = constraint.allowed_with(self._end_ids, [wanted, required])
        return edits

    def _shifts(self, start: int, written: Ids) -> tuple[Ids, Floats]:
        settings, amounts = self._settings, dict(self._biases)
        if self._dry:
            window = np.array(self._ids[start:], np.int64)
            for token, penalty in self._dry.penalties(window, self._words, start).items():
                amounts[token] = amounts.get(token, 0) - penalty
        tokens, values = np.fromiter(amounts, np.int64), np.fromiter(amounts.values(), np.float64)
        if self._counts:
            shifted, counts = np.unique(np.concatenate([tokens, written]), return_counts=True)
            places = shifted.searchsorted(tokens)
            counts[places] -= 1  # `tokens` were added only to get an index, so do not count them
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            sums = np.where(counts, -penalties, 0.0)
            sums[places] += values
            return shifted, sums.astype(np.float32)
        return tokens, values.astype(np.float32)


def _bans(banned: Ids) -> Edits:
    return Edits(NO_IDS, 1, NO_IDS, NO_AMOUNTS, banned)
