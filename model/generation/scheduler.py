"""Whole token sequences in, logits out. This is the only code that knows there is a cache."""

import threading
from bisect import bisect_left

import torch
from torch import Tensor

from model import report
from model.backends import Backend
from model.errors import ModelError


def shared_prefix(a: list[int], b: list[int]) -> int:
    most = min(len(a), len(b))
    if a[:most] == b[:most]:
        return most
    return bisect_left(range(most), True, key=lambda n: a[: n + 1] != b[: n + 1])


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error)
        for words in ("allocate memory", "not enough memory", "out of memory", "WinError 1455")
    )


class Predictor:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._cached: list[list[int]] = []
        self._lock = threading.Lock()

    def predict(self, sequences: list[list[int]], last: int = 1) -> Tensor:
        """Logits [sequences, last, vocab] after each sequence's last `last` tokens."""
        with self._lock, torch.inference_mode():
            cached, self._cached = self._cached, []  # an exception must leave no false record
            rows: list[list[int]] = []
            prefixes: list[tuple[int, int]] = []
            row_of = []
            for sequence in sequences:
                prefix = _best_prefix(cached, sequence[: len(sequence) - last], len(rows))
                if len(sequence) - prefix[1] > 1 and sequence in rows:  # read a prompt only once
                    row_of.append(rows.index(sequence))
                    continue
                row_of.append(len(rows))
                rows.append(list(sequence))
                prefixes.append(prefix)
            try:
                kept = self.backend.keep(prefixes)
                logits = self.backend.extend([row[n:] for row, n in zip(rows, kept)], last)
            except Exception as error:
                self.backend.reset()
                if not is_out_of_memory(error):
                    raise
                self.backend.max_rows = max(1, len(rows) // 2)
                raise ModelError(
                    "Memory ran out while writing. The model stays loaded: close other programs, "
                    "or ask for fewer samples or a shorter text, and try again."
                ) from None
            self._cached = rows
            return logits if len(rows) == len(sequences) else logits[row_of]

    def recover(self) -> None:
        """After logits that were not finite: go on in a wider type, or give up."""
        with self._lock, torch.inference_mode():
            self._cached = []
            if not self.backend.widen():
                self.backend.reset()
                raise ModelError(
                    "The model gives NaN or infinite logits even in float32, so its weights are "
                    "damaged. Download it again, or use an earlier iteration."
                )
        report.notice("The numbers overflowed in 16 bits. Continuing in float32.")


def _best_prefix(cached: list[list[int]], wanted: list[int], own: int) -> tuple[int, int]:
    """The cached row with the most of `wanted`; on a tie its own, which needs no copying."""
    if own < len(cached) and cached[own] == wanted:
        return own, len(wanted)
    offers = [(shared_prefix(row, wanted), i == own, i) for i, row in enumerate(cached)]
    length, _, source = max(offers, default=(0, True, 0))
    return source, length
