"""DRY sampling: a penalty that grows with the length of the repeat that a token would extend.

The definition is llama.cpp's, except when repeats are measured in words. Sequence breakers are
matched in the text's bytes, so it does not matter how they are tokenised.
"""

import math
from functools import partial

from ..backends.draws import Ids
from ..settings import Settings
from ..tokenization.base import Tokenizer
from .runs import repeated_runs
from .words import TOKENS_IN_A_WORD, Words

_MOST_PENALTY = 1e30  # stays finite in float32


class Dry:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings, self._piece = settings, tokenizer.piece
        self._breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers]
        self._longest_breaker = max(map(len, self._breakers), default=0)
        growth = math.log(settings.dry_base)
        room = math.log(_MOST_PENALTY / settings.dry_multiplier)
        # The penalty stops growing at this length.
        self._longest_run = settings.dry_allowed_length + (int(room / growth) if growth else 0)

    def penalties(self, ids: Ids, words: Words | None = None, start: int = 0) -> dict[int, float]:
        """Returns the penalty for each next token. `ids` is the text from position `start` on."""
        settings, free = self._settings, self._settings.dry_allowed_length
        if settings.dry_penalty_last_n >= 0:
            skipped = max(0, len(ids) - settings.dry_penalty_last_n)
            ids, start = ids[skipped:], start + skipped
        longest = max(self._longest_run, free * TOKENS_IN_A_WORD) if words else self._longest_run
        runs = repeated_runs(ids, free, longest, partial(self._ends_a_breaker, ids))
        lengths = (
            words.measure(runs, start) if words else {t: run.length for t, run in runs.items()}
        )
        return {
            token: settings.dry_multiplier
            * settings.dry_base ** (min(length, self._longest_run) - free)
            for token, length in lengths.items()
            if length >= free
            and not any(breaker in self._piece(token) for breaker in self._breakers)
        }

    def _ends_a_breaker(self, ids: Ids, at: int) -> bool:
        text = piece = self._piece(int(ids[at]))
        while at and len(text) - len(piece) < self._longest_breaker - 1:
            at -= 1
            text = self._piece(int(ids[at])) + text
        before = len(text) - len(piece)
        return any(text.find(b, max(0, before - len(b) + 1)) >= 0 for b in self._breakers)
