"""The base class of a sequence, which is one row of the running batch and its state."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from ..report import Notice
from .slots import Slot


class Sequence(ABC):
    """A sequence feeds `ids[start:]` to the network and appends its results to `output`."""

    samples = False  # whether it needs a sampled token rather than logits

    def __init__(self, ids: list[int]) -> None:
        self.ids, self.start = ids, 0
        self.output: deque[Any] = deque()  # replaced by its task's queue when it starts
        self.slot: Slot | None = None  # only while it runs
        self.done = False
        self.suspect = False  # it was in a step that failed, so it is tried alone
        self.keeps_cache = True  # whether its KV cache is likely to be reused as a prefix

    def notify(self, message: str) -> None:
        self.output.append(message if isinstance(message, Notice) else Notice(message))

    def begin(self) -> None:  # noqa: B027
        """Called once, when it first gets a place in the batch. It may end at once."""

    @abstractmethod
    def reusable(self) -> int:
        """Returns how many of the window's tokens need no logits, so may come from a KV cache."""

    @abstractmethod
    def cancel(self) -> None:
        """Ends the sequence early, keeping its output so far."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """End with an error."""
