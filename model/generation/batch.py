"""Chooses the sequences of the running batch, and chooses again only when something changes."""

from collections import deque
from collections.abc import Iterator
from itertools import count, groupby

from .row_limit import RowLimit
from .sequence import Sequence
from .slots import Slots
from .task import Task


class Batch:
    def __init__(self, slots: Slots, limit: RowLimit) -> None:
        self.arrivals: deque[Task] = deque()  # the only attribute that other threads may use
        self.running: dict[Sequence, Task] = {}  # in order of priority
        self.changed = False
        self._slots, self._limit = slots, limit
        self._tasks: list[Task] = []  # by priority, then age
        self._unpaused: list[Task] = []

    def refresh(self) -> None:
        """Admits new tasks, ends cancelled ones, and pauses those with too much unread output."""
        while self.arrivals:
            self._tasks.append(self.arrivals.popleft())
            self._tasks.sort(key=lambda task: task.priority)
        unpaused = []
        for task in self._tasks:
            if task.abandoned or task.cancelled():
                task.cancel()
                self.changed = True
            elif len(task.output) < task.max_unread:
                unpaused.append(task)
        if self.changed or unpaused != self._unpaused:
            self._unpaused = unpaused
            self.rebuild()

    def rebuild(self) -> None:
        self.changed = True  # stays set if the rebuild is interrupted
        for task in self._tasks:
            task.retire()
        for sequence in self.running:
            if sequence.done:
                self._leave(sequence)
        chosen = dict(self._by_priority())
        for sequence in self.running.keys() - chosen.keys():
            self._leave(sequence)
        self.running = chosen
        self._tasks = [task for task in self._tasks if not task.ended]
        # A task that has just filled its output may still have sequences to start.
        self.changed = any(task.is_full() for task in self._unpaused)
        if not self._tasks:
            self._limit.restore()

    def _leave(self, sequence: Sequence) -> None:
        if sequence.slot:
            self._slots.release(sequence.slot, keep=sequence.keeps_cache or not sequence.done)
            sequence.slot = None

    def _by_priority(self) -> Iterator[tuple[Sequence, Task]]:
        """Yields the sequences to run by priority, round-robin among tasks of equal priority."""
        free_rows = self._limit.rows
        for _, equals in groupby(self._unpaused, key=lambda task: task.priority):
            tasks = list(equals)
            for rank in count():
                for task in list(tasks):
                    if not free_rows:
                        return
                    if sequence := task.sequence(rank):
                        free_rows -= 1
                        yield sequence, task
                    else:
                        tasks.remove(task)
                if not tasks:
                    break

    def forget_caches(self) -> None:
        self.changed = True
        self._slots.reset()
        for sequence in self.running:
            sequence.slot = None
