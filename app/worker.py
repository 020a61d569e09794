"""One thread owns the model. Other threads submit jobs, which share the model's steps."""

import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from app import console
from app.commands import doctor
from app.facts import headline
from app.job import CancellableJob, Cancelled, Job
from app.model_choice import ModelChoice
from model import ModelError, report
from model.machine import vram, windows
from mpu_compat.messages import Message

if TYPE_CHECKING:
    from model.engine import Model

MAX_QUEUE = 64
_POLL_SECONDS = 0.05  # while every job waits for its reader
_GIVEN_UP_SECONDS = 10  # a load does not wait for a stream that has gone unread so long


class Busy(ModelError):
    pass


class ModelChanged(ModelError):
    pass


class NoModel(ModelError):
    pass


class _Exclusive(Job):
    """A job that runs alone: it waits for the jobs before it, and later jobs wait for it."""


class _Swap(_Exclusive, CancellableJob):
    """A change of model."""


class Worker:
    def __init__(self, on_loaded: Callable[[ModelChoice], None] = lambda choice: None) -> None:
        self.model: Model | None = None
        self.choice: ModelChoice | None = None
        self.wanted: ModelChoice | None = None
        self.loading: Job | None = None  # the latest load, finished or not
        self.training: Job | None = None  # the latest training job, finished or not
        self._closing = False
        self.loads = 0
        self._openers: list[threading.Thread] = []
        self._on_loaded = on_loaded
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._open: set[Job] = set()
        self._waiting: deque[Job] = deque()
        self._active: list[Job] = []
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="model", daemon=True)
        self._thread.start()

    @property
    def state(self) -> str:
        if self.training and not self.training.done.is_set():
            return "training"
        if self.loading and not self.loading.done.is_set():
            return "loading"
        return "ready" if self.model else "none"

    def submit(
        self, work: "Callable[[Model, Job], Iterable[Any]]", background: bool = False
    ) -> Job:
        """Queues `work`. A change of model ends a `background` job instead of waiting for it."""

        def with_model(job: Job) -> Iterable[Any]:
            if self.model is None:
                cause = f" {self.loading.error}" if self.loading and self.loading.error else ""
                raise NoModel(
                    Message("No model is loaded.{} Load one on the page's Model tab.", cause)
                )
            return work(self.model, job)

        self.refuse_if_training()
        return self._enqueue(Job(with_model, background))

    def load(self, choice: ModelChoice) -> Job:
        """Queues a change of model. If the job is cancelled, the old model stays loaded."""
        if not (self.training and self.training.cancelled.is_set()):
            self.refuse_if_training()
        self.loading = job = self._enqueue(_Swap(lambda job: self._swap(choice, job)))
        self.wanted = choice
        return job

    def train(self, work: Callable[[Callable[[], bool]], object]) -> Job:
        """Queues `work` to run with the model unloaded. It is passed a `should_stop` function."""
        self.refuse_if_training()
        self.training = job = self._enqueue(_Exclusive(lambda job: self._lend_device(work, job)))
        return job

    def run(self, job: Job) -> Job:
        """Queues a job that needs no model, but must not run beside a training run."""
        self.refuse_if_training()
        return self._enqueue(job)

    def refuse_if_training(self) -> None:
        if self.state == "training":
            raise NoModel(
                Message("A model is being trained. Wait for that, or stop it on the Train tab.")
            )

    def close(self) -> bool:
        """Cancels all jobs, and returns whether the threads ended in time.

        A training run gets as long as it needs to save.
        """
        self._closing, training = True, self.state == "training"
        if training:
            console.tell(Message("Saving the training run. Ctrl-C again quits without that."))
        with self._lock:
            for job in self._open:
                job.cancelled.set()
        self._jobs.put(None)
        while training and self._thread.is_alive():  # on Windows, Ctrl-C cannot end a long wait
            self._thread.join(0.2)
        self._thread.join(3)
        return not any(thread.is_alive() for thread in (self._thread, *self._openers))

    def _enqueue(self, job: Job) -> Job:
        with self._lock:
            if sum(not (j.cancelled.is_set() or j.done.is_set()) for j in self._open) >= MAX_QUEUE:
                raise Busy(
                    Message(
                        "{:request is|requests are} waiting already. Try again shortly.", MAX_QUEUE
                    )
                )
            self._open.add(job)
        self._jobs.put(job)
        return job

    def _serve(self) -> None:
        with vram.capping():
            closing = False
            while not closing and (first := self._jobs.get()):
                self._waiting.append(first)
                with windows.staying_awake():
                    closing = self._work_until_idle()

    def _work_until_idle(self) -> bool:
        """Returns whether the worker has been told to close."""
        closing = False
        while self._active or self._waiting:
            stepped = self._take_a_turn()
            pausing = not stepped and bool(self._active or self._waiting)
            with suppress(queue.Empty):
                arrival = self._jobs.get(block=pausing, timeout=_POLL_SECONDS)
                while arrival:
                    self._waiting.append(arrival)
                    arrival = self._jobs.get_nowait()
                closing = True
        return closing

    def _take_a_turn(self) -> bool:
        """Advances every job, then runs one model step. Returns False if no job needed a step."""
        needed = [job.advance() for job in self._active]
        while self._waiting and self._may_start(self._waiting[0]):
            job = self._waiting.popleft()
            needed.append(job.advance())
            self._active.append(job)
        if any(needed) and self.model:
            try:
                self.model.scheduler.step()
            except Exception as error:
                self._end_active(error)
        if finished := [job for job in self._active if job.done.is_set()]:
            self._active = [job for job in self._active if job not in finished]
            with self._lock:
                self._open.difference_update(finished)
        return any(needed)

    def _may_start(self, job: Job) -> bool:
        if job.cancelled.is_set() or not isinstance(job, _Exclusive):
            return True
        return all(
            other.done.is_set() or other.background or other.paused_seconds > _GIVEN_UP_SECONDS
            for other in self._active
        )

    def _end_active(self, error: Exception) -> None:
        for job in self._active:
            if not job.done.is_set():
                job.end(error)

    def _swap(self, choice: ModelChoice, job: Job) -> Iterable[Any]:
        """Unloads the old model before loading the new weights, and reloads it if that fails."""
        _need_torch()
        previous = self.choice
        try:
            finish = self._open_aside(choice, job)
            self._drop()
            self.model, self.choice = finish(), choice
        except Cancelled:
            return ()
        except ModelError as error:
            console.tell(f"Error: {error}")
            raise
        finally:
            self._bring_back(None if self._closing else previous)
        job.cancelled.clear()  # the cancellation came too late to take effect
        self.loads += 1
        for line in (*(f"Note: {notice}" for notice in job.notices), headline(self.model.facts)):
            console.tell(line)
        self._on_loaded(choice)
        return ()

    def _open_aside(self, choice: ModelChoice, job: Job) -> "Callable[[], Model]":
        """Opens the checkpoint in another thread, so that a hung download can be abandoned."""
        from model.loading.assemble import prepare

        opened: Future[Callable[[], Model]] = Future()

        def open_it() -> None:
            try:
                opened.set_result(prepare(*astuple(choice)))
            except BaseException as error:
                opened.set_exception(error)

        opener = threading.Thread(target=copy_context().run, args=(open_it,), daemon=True)
        self._openers = [*filter(threading.Thread.is_alive, self._openers), opener]
        opener.start()
        while not job.cancelled.is_set():
            if wait([opened], _POLL_SECONDS).done:
                return opened.result()
        raise Cancelled

    def _lend_device(self, work: Callable[[Callable[[], bool]], object], job: Job) -> Iterable[Any]:
        _need_torch()
        previous = self.choice
        self._drop()
        try:
            work(job.cancelled.is_set)
        except ModelError as error:
            traceback.clear_frames(error.__traceback__)  # the frames keep the network in memory
            error.__context__ = None
            raise
        finally:
            vram.release_unused()
            self._bring_back(None if self._closing else previous)
        return ()

    def _bring_back(self, previous: ModelChoice | None) -> None:
        from model.loading.assemble import prepare

        if self.model is None and previous:
            with suppress(ModelError), report.held_back():
                self.model, self.choice = prepare(*astuple(previous))(), previous

    def _drop(self) -> None:
        self._end_active(ModelChanged(Message("The model was changed, so the work has stopped.")))
        self.model = self.choice = None
        vram.release_unused()


def _need_torch() -> None:
    if fault := doctor.torch_import_fault():
        raise ModelError(Message("{} To fix that, run: {}", fault.problem, fault.fix))
