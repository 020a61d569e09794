"""One thread owns the model. Everything else hands it jobs, which run in turn."""

import asyncio
import gc
import logging
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from app import console, doctor
from app.facts import headline
from model import ModelError, report

if TYPE_CHECKING:
    from model.engine import Model

MAX_QUEUE = 64
_log = logging.getLogger("solotron")


class Busy(ModelError):
    pass


class NoModel(ModelError):
    pass


@dataclass(frozen=True)
class ModelChoice:
    model: str
    tokenizer: str | None = None
    num_attention_heads: int | None = None
    device: str = "auto"
    precision: str = "auto"


class Job:
    """What its work yields is collected here, for one reader."""

    def __init__(self, work: "Callable[[Job], Iterable[Any]]") -> None:
        self.work = work
        self.cancelled, self.done = threading.Event(), threading.Event()
        self.results: deque[Any] = deque()
        self.notices: list[str] = []
        self.stage: tuple[str, int, int] | None = None
        self.error: Exception | None = None
        self._wake: Callable[[], object] | None = None
        self._pausing = False  # then only the end wakes the reader: each wake-up takes a core

    def notice(self, message: str) -> None:
        self.notices.append(message)

    def progress(self, label: str, done: int, total: int) -> None:
        self.stage = (label, done, total)

    def signal(self) -> None:
        if self._pausing and not self.done.is_set():
            return
        wake, self._wake = self._wake, None
        if wake:
            with suppress(RuntimeError):  # the server's loop has closed
                wake()

    async def follow(self, pause: float = 0) -> AsyncIterator[list[Any]]:
        """Results in batches, `pause` seconds apart until the end. Leaving early cancels it."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        try:
            while True:
                ready.clear()
                self._pausing, self._wake = False, lambda: loop.call_soon_threadsafe(ready.set)
                finished = self.done.is_set()
                if self.results:
                    self._pausing = True
                    yield [self.results.popleft() for _ in range(len(self.results))]
                    await asyncio.sleep(0)
                    if pause and not finished:
                        with suppress(TimeoutError):
                            await asyncio.wait_for(ready.wait(), pause)
                elif finished:
                    break
                else:
                    await ready.wait()
            if self.error:
                raise self.error
        finally:
            self.cancelled.set()


class Worker:
    def __init__(self, on_loaded: Callable[[ModelChoice], None] = lambda choice: None) -> None:
        self.model: Model | None = None
        self.choice: ModelChoice | None = None
        self.wanted: ModelChoice | None = None
        self.loading: Job | None = None  # the latest load, finished or not
        self.loads = 0  # token ids mean something only while this stays the same
        self._on_loaded = on_loaded
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._open: set[Job] = set()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="model", daemon=True)
        self._thread.start()

    @property
    def state(self) -> str:
        if self.loading and not self.loading.done.is_set():
            return "loading"
        return "ready" if self.model else "none"

    def submit(self, work: "Callable[[Model, Job], Iterable[Any]]") -> Job:
        def with_model(job: Job) -> Iterable[Any]:
            if self.model is None:
                cause = f": {self.loading.error}" if self.loading and self.loading.error else "."
                raise NoModel(f"No model is loaded{cause} Load one on the page's Model tab.")
            return work(self.model, job)

        return self._enqueue(Job(with_model))

    def load(self, choice: ModelChoice) -> Job:
        self.loading = job = self._enqueue(Job(lambda job: self._swap(choice, job)))
        self.wanted = choice
        return job

    def close(self) -> bool:
        """Whether the thread ended in time."""
        with self._lock:
            for job in self._open:
                job.cancelled.set()
        self._jobs.put(None)
        self._thread.join(3)
        return not self._thread.is_alive()

    def _enqueue(self, job: Job) -> Job:
        with self._lock:
            if sum(not other.cancelled.is_set() for other in self._open) >= MAX_QUEUE:
                raise Busy(f"{MAX_QUEUE} requests are waiting already. Try again shortly.")
            self._open.add(job)
        self._jobs.put(job)
        return job

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                with report.listening(job):
                    for result in () if job.cancelled.is_set() else job.work(job):
                        job.results.append(result)
                        job.signal()
            except ModelError as error:
                job.error = (
                    type(error)(str(error))
                    if isinstance(error, NoModel)
                    else ModelError(str(error))
                )
            except Exception as error:
                _log.exception("A job failed")
                job.error = RuntimeError(f"Something went wrong ({type(error).__name__}: {error}).")
            # The errors above are copies, since a traceback would keep an old model in memory.
            with self._lock:
                self._open.discard(job)
            job.done.set()
            job.signal()

    def _swap(self, choice: ModelChoice, job: Job) -> Iterable[Any]:
        """The old model goes before the new one's weights are read, and returns if that fails."""
        if fault := doctor.torch_import_fault():
            raise ModelError(f"{fault.problem} To fix that, run: {fault.fix}")
        from model.loading.assemble import prepare

        previous = self.choice
        try:
            finish = prepare(*astuple(choice))
            self._drop()
            self.model, self.choice = finish(), choice
        except ModelError as error:
            console.tell(f"Error: {error}")
            raise
        finally:
            if self.model is None and previous:
                with suppress(ModelError):
                    self.model, self.choice = prepare(*astuple(previous))(), previous
        self.loads += 1
        for line in (*(f"Note: {notice}" for notice in job.notices), headline(self.model.facts)):
            console.tell(line)
        self._on_loaded(choice)
        return ()

    def _drop(self) -> None:
        import torch

        self.model = self.choice = None
        gc.collect()
        torch.cuda.empty_cache()
