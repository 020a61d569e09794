"""A task holds one caller's sequences, and the output that the caller has not yet consumed."""

from collections import deque
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

from mpu_compat.messages import Message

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
        """Takes from `sequences` lazily, as rows of the batch become free.

        Once `cancelled()` is true, the started sequences end with their output so far. They pause
        while `output` holds `max_unread` items or more.
        """
        self.cancelled, self.priority, self.max_unread = cancelled, priority, max_unread
        self.output: deque[Any] = deque()
        self.started: list[Sequence] = []  # started and not yet retired
        self.error: Exception | None = None  # raised while creating a sequence
        self.abandoned = False  # the caller has stopped consuming the output
        self._waiting = iter(sequences)
        self._exhausted = False

    @property
    def ended(self) -> bool:
        """Whether the task will produce no more output."""
        return self._exhausted and not self.started

    def sequence(self, rank: int) -> Sequence | None:
        """Returns the started sequence at index `rank`, oldest first, starting one if needed."""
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
        """Removes the finished sequences from `started`."""
        self.started = [sequence for sequence in self.started if not sequence.done]


def as_failure(error: BaseException) -> Exception:
    """Converts an interrupt such as Ctrl-C into an ordinary error for the task that it hit.

    The interrupt itself must be raised only in the thread that received it.
    """
    if isinstance(error, Exception):
        return error
    return RuntimeError(Message("It was interrupted in the middle of a step. Ask again."))
