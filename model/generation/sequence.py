"""A sequence: one row of the running batch, with all that is its own."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from ..report import Notice
from .slots import Slot


class Sequence(ABC):
    """The network is to read `ids[start:]`. Whatever comes of that goes to `output`."""

    samples = False  # whether it wants a choice after its last token, rather than logits

    def __init__(self, ids: list[int]) -> None:
        self.ids, self.start = ids, 0
        self.output: deque[Any] = deque()  # the scheduler swaps in its task's
        self.slot: Slot | None = None  # only while it runs
        self.done = False
        self.suspect = False  # it was in a step that failed, so it is tried alone
        self.keeps_cache = True  # whether its text is likely to be asked for again

    def notify(self, message: str) -> None:
        self.output.append(message if isinstance(message, Notice) else Notice(message))

    def begin(self) -> None:  # noqa: B027
        """Called once, when it first gets a place in the batch. It may end at once."""

    @abstractmethod
    def reusable(self) -> int:
        """How many tokens of the window may come from a cache: those that need no logits."""

    @abstractmethod
    def cancel(self) -> None:
        """End with what there is."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """End with an error."""
