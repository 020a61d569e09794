"""Continuous batching for all callers: plans a step, runs it, and distributes the results.

The scheduler has no thread of its own. A caller that is waiting for a result runs the next step,
which advances every caller's running sequences. Sequences join, pause and leave between steps.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from mpu_compat.messages import Message

from .. import report
from ..backends import Backend, Feed, is_finite, is_out_of_memory
from ..errors import GpuLost, NotFinite, OutOfMemory
from ..machine import vram
from .batch import Batch
from .planning import StepPlan
from .row_limit import RowLimit
from .sequence import Sequence
from .slots import Slots
from .task import Task, as_failure

Item = TypeVar("Item")
_NO_MEMORY = Message(
    "Memory ran out while writing. The model stays loaded: close other programs, "
    "or give a shorter text, and try again."
)
_DAMAGED = Message(
    "The model gives NaN or infinite logits even in float32, so its weights are damaged. "
    "Download it again, or use an earlier iteration."
)


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._slots, self._limit = Slots(backend), RowLimit(backend.limits.rows)
        self._batch = Batch(self._slots, self._limit)
        self._turn = threading.Condition()
        self._stepping: int | None = None  # the thread that is taking a step

    def follow(self, task: Task) -> Iterator[Any]:
        """Submits the task, and yields its output, or None whenever a step is needed first.

        Closing the generator cancels the task. Each notice goes once to the consumer's listener.
        """
        output, notified = task.output, set()
        try:
            self._batch.arrivals.append(task)
            while True:
                ended = task.ended
                while output:
                    item = output.popleft()
                    if not isinstance(item, report.Notice):
                        yield item
                    elif item not in notified:
                        notified.add(item)
                        report.notice(item)
                if ended:
                    break
                yield None
        finally:
            task.abandoned = True
        if task.error:
            raise task.error

    def drive(self, items: Iterable[Item | None]) -> Iterator[Item]:
        """Yields the items, and runs a step in place of each None."""
        for item in items:
            if item is None:
                self.step()
            else:
                yield item

    def step(self) -> None:
        """Take a step, or wait for the one that another thread is taking."""
        me = threading.get_ident()
        try:
            with self._turn:
                if self._stepping is not None:
                    self._turn.wait()
                    return
                self._stepping = me
            with torch.inference_mode(), report.listening(self):
                self._step()
        except BaseException:  # a Ctrl-C may have left any KV cache half written
            if self._stepping == me:
                self._batch.forget_caches()
            raise
        finally:
            if self._stepping == me:
                with self._turn:
                    self._stepping = None
                    self._turn.notify_all()

    def notice(self, message: str) -> None:
        """Passes a notice that was raised during a step to every running sequence."""
        for sequence in self._batch.running:
            sequence.notify(message)

    def progress(self, label: str, done: int, total: int) -> None:
        """Ignores progress reports, since a step is too short to need them."""

    def _step(self) -> None:
        batch = self._batch
        batch.refresh()
        plan = StepPlan(self.backend, self._slots, batch.running)
        try:
            if suspects := [sequence for sequence in batch.running if sequence.suspect]:
                plan.add(suspects[:1])
            if not plan.feeds:
                plan.add([sequence for sequence in batch.running if not sequence.suspect])
            self._run(plan.feeds)
        except Exception as error:
            self._recover([*plan.feeds, *filter(None, [plan.joining])], error)
        else:
            batch.changed |= self._limit.count_good_step()
        if batch.changed:
            batch.rebuild()

    def _run(self, feeds: dict[Any, Feed]) -> None:
        """Runs the feeds of `Writing` and `Scoring` sequences, and gives each its result."""
        results: list[tuple[Any, Any]] = []  # a choice or logits, or None if they are not finite
        if writing := [sequence for sequence in feeds if sequence.samples]:
            drawing = [sequence for sequence in writing if feeds[sequence].wanted]
            draws = [sequence.draw() for sequence in drawing]
            results += zip(drawing, self.backend.step([feeds[s] for s in writing], draws))
        if scoring := {sequence: feed for sequence, feed in feeds.items() if not sequence.samples}:
            logits = self.backend.forward(list(scoring.values()))
            tables = logits.split([feed.wanted for feed in scoring.values()])
            results += [(s, t if is_finite(t) else None) for s, t in zip(scoring, tables) if len(t)]
        for sequence, feed in feeds.items():
            sequence.slot.tokens += feed.tokens
        self._hand_out(results)

    def _hand_out(self, results: list[tuple[Any, Any]]) -> None:
        not_finite = []
        for sequence, result in results:
            if result is None:
                not_finite.append(sequence)
                continue
            try:
                sequence.suspect = False
                sequence.advance(result)
            except BaseException as error:  # it may be half advanced
                sequence.fail(as_failure(error))
                if not isinstance(error, Exception):
                    raise
            if sequence.done:
                self._batch.changed = True
        if not_finite and self.backend.use_float32():
            self._batch.forget_caches()
            self.notice("The numbers overflowed in 16 bits. Continuing in float32.")
        elif not_finite:
            for sequence in not_finite:
                self._slots.drop(sequence.slot)
                sequence.slot = None
                sequence.fail(NotFinite(_DAMAGED))
            self._batch.changed = True

    def _recover(self, involved: list[Sequence], error: Exception) -> None:
        """Handles a failed step: retries it, shrinks the batch, or fails the sequence at fault.

        All KV caches are dropped, since any may be half written. Surviving sequences prefill again.
        """
        alone = len(involved) == 1
        others_held_memory = len(self._slots) > sum(s.slot is not None for s in involved[:1])
        error = self.backend.diagnose(error)
        self._batch.forget_caches()
        if not involved:
            raise error
        if isinstance(error, GpuLost):
            for sequence in involved:
                sequence.fail(error)
        elif is_out_of_memory(error) and vram.raise_caps():
            return  # another program has freed VRAM, so the same step is retried
        elif is_out_of_memory(error) and (others_held_memory or not alone):
            self._limit.halve(len(self._batch.running))
        elif alone:
            involved[0].fail(OutOfMemory(_NO_MEMORY) if is_out_of_memory(error) else error)
        else:
            for sequence in involved:
                sequence.suspect = True
