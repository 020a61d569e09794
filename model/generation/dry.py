"""DRY: a penalty that grows with the length of the run that a token would go on repeating.

The definition is llama.cpp's. Sequence breakers are found in the bytes of the text, so it does not
matter whether a token holds a space before one, or only half of it.
"""

import math

import numpy as np

from ..backends.draws import Ids
from ..settings import Settings
from ..tokenization.base import Tokenizer

_MOST_PENALTY = 1e30  # float32 can still add it


class Dry:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings, self._piece = settings, tokenizer.piece
        self._breakers = [breaker.encode() for breaker in settings.dry_sequence_breakers]
        self._longest_breaker = max(map(len, self._breakers), default=0)
        growth = math.log(settings.dry_base)
        room = math.log(_MOST_PENALTY / settings.dry_multiplier)
        # A longer run has no higher penalty.
        self._longest_run = settings.dry_allowed_length + (int(room / growth) if growth else 0)

    def penalties(self, ids: Ids) -> dict[int, float]:
        """For the token after `ids`."""
        settings = self._settings
        runs: dict[int, int] = {}  # by token, the longest that it would go on with
        if settings.dry_penalty_last_n >= 0:
            ids = ids[max(0, len(ids) - settings.dry_penalty_last_n) :]
        # The places whose `length` tokens before them are also the text's last.
        places = np.flatnonzero(ids[:-1] == ids[-1:]) + 1
        length = 1
        while len(places) and not self._ends_a_breaker(ids, len(ids) - length):
            if length >= settings.dry_allowed_length:
                runs |= dict.fromkeys(ids[places].tolist(), length)
            if length == self._longest_run:
                break
            length += 1
            places = places[places >= length]
            places = places[ids[places - length] == ids[-length]]
        return {
            token: settings.dry_multiplier
            * settings.dry_base ** (run - settings.dry_allowed_length)
            for token, run in runs.items()
            if not any(breaker in self._piece(token) for breaker in self._breakers)
        }

    def _ends_a_breaker(self, ids: Ids, at: int) -> bool:
        text = piece = self._piece(int(ids[at]))
        while at and len(text) - len(piece) < self._longest_breaker - 1:
            at -= 1
            text = self._piece(int(ids[at])) + text
        before = len(text) - len(piece)
        return any(text.find(b, max(0, before - len(b) + 1)) >= 0 for b in self._breakers)
