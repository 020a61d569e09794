"""A backend for networks that keep a state of their own for each row."""

import copy
from typing import Any, Protocol

import torch
from torch import Tensor


class Reader(Protocol):
    name: str

    def read(self, state: Any, tokens: list[int], last: int) -> tuple[Tensor, Any]:
        """Float32 logits [last, vocab] and the new state. None is the state before any token."""

    def rewind(self, state: Any, by: int) -> bool:
        """Forget the last `by` tokens, in place. A recurrent network cannot."""

    def widen(self) -> bool: ...


class RowByRow:
    def __init__(self, reader: Reader, context: int, max_rows: int) -> None:
        self._reader, self.name, self.context, self.max_rows = (
            reader,
            reader.name,
            context,
            max_rows,
        )
        self.reset()

    def reset(self) -> None:
        self._rows: list[tuple[Any, int]] = []  # state and length

    def widen(self) -> bool:
        self.reset()
        return self._reader.widen()

    def keep(self, prefixes: list[tuple[int, int]]) -> list[int]:
        rows = []
        for index, (source, wanted) in enumerate(prefixes):
            state, length = self._rows[source] if wanted else (None, 0)
            if any(other == source and n for other, n in prefixes[index + 1 :]):
                state = copy.deepcopy(state)  # its last user may have the original
            usable = length == wanted or self._reader.rewind(state, length - wanted)
            rows.append((state, wanted) if usable else (None, 0))
        self._rows = rows
        return [length for _, length in rows]

    def extend(self, tokens: list[list[int]], last: int) -> Tensor:
        logits = []
        for index, new in enumerate(tokens):
            state, length = self._rows[index]
            row_logits, state = self._reader.read(state, new, last)
            self._rows[index] = (state, length + len(new))
            logits.append(row_logits)
        return torch.stack(logits)
