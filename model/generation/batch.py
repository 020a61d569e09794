"""Which sequences run. It is worked out again only when something has changed."""

from collections import deque
from collections.abc import Iterator
from itertools import count, groupby

from .row_limit import RowLimit
from .sequence import Sequence
from .slots import Slots
from .task import Task


class Batch:
    def __init__(self, slots: Slots, limit: RowLimit) -> None:
        self.arrivals: deque[Task] = deque()  # the only part that any thread may touch
        self.running: dict[Sequence, Task] = {}  # the most deserving first
        self.changed = False
        self._slots, self._limit = slots, limit
        self._tasks: list[Task] = []  # by priority, then age
        self._being_read: list[Task] = []

    def refresh(self) -> None:
        """Take in new tasks, end the cancelled, and pause or resume by what is unread."""
        while self.arrivals:
            self._tasks.append(self.arrivals.popleft())
            self._tasks.sort(key=lambda task: task.priority)
        being_read = []
        for task in self._tasks:
            if task.abandoned or task.cancelled():
                task.cancel()
                self.changed = True
            elif len(task.output) < task.max_unread:
                being_read.append(task)
        if self.changed or being_read != self._being_read:
            self._being_read = being_read
            self.rebuild()

    def rebuild(self) -> None:
        self.changed = True  # until it is complete
        for task in self._tasks:
            task.retire()
        for sequence in self.running:
            if sequence.done:
                self._leave(sequence)
        chosen = dict(self._most_deserving())
        for sequence in self.running.keys() - chosen.keys():
            self._leave(sequence)
        self.running = chosen
        self._tasks = [task for task in self._tasks if not task.ended]
        self.changed = any(task.is_full() for task in self._being_read)  # it may have more to start
        if not self._tasks:
            self._limit.restore()

    def _leave(self, sequence: Sequence) -> None:
        if sequence.slot:
            self._slots.release(sequence.slot, keep=sequence.keeps_cache or not sequence.done)
            sequence.slot = None

    def _most_deserving(self) -> Iterator[tuple[Sequence, Task]]:
        """Within a priority, every task's first sequence comes before any task's second."""
        places = self._limit.rows
        for _, equals in groupby(self._being_read, key=lambda task: task.priority):
            tasks = list(equals)
            for rank in count():
                for task in list(tasks):
                    if not places:
                        return
                    if sequence := task.sequence(rank):
                        places -= 1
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
