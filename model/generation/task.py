"""A task: the sequences of one caller, and what they have given that it has not yet read."""

from collections import deque
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

from .sequence import Sequence


class Priority(IntEnum):
    INTERACTIVE = 0  # a person is watching
    NORMAL = 1
    BACKGROUND = 2


def never() -> bool:
    return False


class Task:
    def __init__(
        self,
        sequences: Iterable[Sequence],
        cancelled: Callable[[], bool] = never,
        priority: Priority = Priority.NORMAL,
        max_unread: int = 128,
    ) -> None:
        """`sequences` is drawn from only as places become free. Once `cancelled()` is true, those
        under way end with what they have. With `max_unread` items in `output`, they pause."""
        self.cancelled, self.priority, self.max_unread = cancelled, priority, max_unread
        self.output: deque[Any] = deque()
        self.started: list[Sequence] = []  # and not yet done
        self.error: Exception | None = None  # from making a sequence
        self.abandoned = False  # its reader has gone
        self._waiting = iter(sequences)
        self._exhausted = False

    @property
    def ended(self) -> bool:
        """Nothing more will come."""
        return self._exhausted and not self.started

    def sequence(self, rank: int) -> Sequence | None:
        """The oldest that is not done for rank 0, the next for 1, starting one if need be."""
        while rank == len(self.started) and not self._exhausted and not self.is_full():
            try:
                self._start_next()
            except BaseException as error:
                self.error, self._exhausted = as_failure(error), True
                if not isinstance(error, Exception):
                    raise
        return self.started[rank] if rank < len(self.started) else None

    def is_full(self) -> bool:
        return len(self.output) >= self.max_unread

    def _start_next(self) -> None:
        if (sequence := next(self._waiting, None)) is None:
            self._exhausted = True
            return
        sequence.output = self.output
        sequence.keeps_cache &= self.priority != Priority.BACKGROUND
        sequence.begin()
        if not sequence.done:
            self.started.append(sequence)

    def cancel(self) -> None:
        for sequence in self.started:
            if not sequence.done:
                sequence.cancel()
        self._exhausted = True

    def retire(self) -> None:
        """Let go of the sequences that are done."""
        self.started = [sequence for sequence in self.started if not sequence.done]


def as_failure(error: BaseException) -> Exception:
    """A Ctrl-C belongs to the thread that got it, not to the task whose work it cut short."""
    if isinstance(error, Exception):
        return error
    return RuntimeError("It was interrupted in the middle of a step. Ask again.")
