"""What the predictor needs from anything that runs a network."""

from typing import Protocol

from torch import Tensor


class Backend(Protocol):
    name: str
    context: int
    max_rows: int

    def keep(self, prefixes: list[tuple[int, int]]) -> list[int]:
        """Row i becomes the first n tokens of old row `source`. Returns the lengths really kept.

        With n = 0, `source` need not exist.
        """

    def extend(self, tokens: list[list[int]], last: int) -> Tensor:
        """Append at least `last` tokens to each row. Returns float32 logits [rows, last, vocab]."""

    def reset(self) -> None:
        """Drop every row, and free the memory that rows took."""

    def widen(self) -> bool:
        """Reset, and compute in float32 from now on. False if it did so already."""
