"""What a text's history does to its next token: worked out here, once, for every backend."""

from array import array

import numpy as np

from ..backends.sampling import NO_AMOUNTS, NO_IDS, Edits, Ids
from ..settings import Settings

PENALTY_WINDOW = 4096  # keeps a token's cost flat for networks with no context limit


class Ngrams:
    """The runs of `size` tokens in a window that only moves forward, by all but their last."""

    def __init__(self, size: int) -> None:
        self._lead = size - 1
        self._endings: dict[bytes, list[int]] = {}  # oldest first
        self._first = self._next = 0  # the runs that begin from `_first` up to `_next` are held

    def repeating(self, ids: "array[int]", start: int) -> list[int] | None:
        """The tokens that would complete a run which `ids[start:]` has already."""
        lead, endings = self._lead, self._endings
        if start > self._first:
            self._forget_before(ids, start)
        at, last = self._next, len(ids) - lead
        while at < last:
            endings.setdefault(ids[at : at + lead].tobytes(), []).append(ids[at + lead])
            at += 1
        self._next = at
        return endings.get(ids[last:].tobytes()) if last >= start else None

    def _forget_before(self, ids: "array[int]", start: int) -> None:
        for at in range(self._first, min(start, self._next)):
            key = ids[at : at + self._lead].tobytes()
            del self._endings[key][0]
            if not self._endings[key]:
                del self._endings[key]
        self._first, self._next = start, max(start, self._next)


class Penalties:
    def __init__(
        self,
        settings: Settings,
        prompt: list[int],
        never: Ids,
        end_ids: tuple[int, ...],
        vocab: int,
    ) -> None:
        """`never` are the tokens that are banned throughout."""
        self._settings, self._vocab = settings, vocab
        self._ids, self._prompt_length = array("q", prompt), len(prompt)
        self.append = self._ids.append
        self._may_end_from = len(prompt) + settings.min_new_tokens
        self.no_history = _bans(never)
        self._too_early_to_end = _bans(np.concatenate([never, np.array(end_ids, np.int64)]))
        self._ngrams = Ngrams(settings.banned_run) if settings.banned_run else None
        self._scales = settings.repetition_penalty != 1
        self._shifts = bool(settings.presence_penalty or settings.frequency_penalty)

    def edits(self, start: int) -> Edits:
        """For the next token. The network sees the text from `start` on, which never goes back."""
        ids = self._ids
        if len(ids) - start > PENALTY_WINDOW:
            start = len(ids) - PENALTY_WINDOW
        plain = self._too_early_to_end if len(ids) < self._may_end_from else self.no_history
        repeats = self._ngrams.repeating(ids, start) if self._ngrams else None
        if not (repeats or self._scales or self._shifts):
            return plain

        edits, settings = _bans(plain.banned), self._settings
        if repeats:
            banned = np.concatenate([plain.banned, np.array(repeats, np.int64)])
            if len(banned) < self._vocab or len(np.unique(banned)) < self._vocab:
                edits.banned = banned  # otherwise nothing would be left to choose
        if self._scales:
            edits.scaled, edits.factor = (
                np.array(ids[start:], np.int64),
                settings.repetition_penalty,
            )
        if self._shifts:
            written = np.array(ids[max(start, self._prompt_length) :], np.int64)
            edits.shifted, counts = np.unique(written, return_counts=True)
            amounts = settings.presence_penalty + settings.frequency_penalty * counts
            edits.amounts = -amounts.astype(np.float32)
        return edits


def _bans(banned: Ids) -> Edits:
    return Edits(NO_IDS, 1, NO_IDS, NO_AMOUNTS, banned)
