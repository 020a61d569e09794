"""A job: work for the model's thread, and the results that wait for its one reader."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from model import ModelError, report
from mpu_compat.messages import Message

MAX_UNREAD = 1024  # results; past this the work pauses
_log = logging.getLogger("solotron")


class Failed(RuntimeError):
    """An unexpected error in a job. Its traceback has already been logged."""


class Job:
    """A job's work yields results, and None whenever it must wait for a step of the model."""

    def __init__(self, work: "Callable[[Job], Iterable[Any]]", background: bool = False) -> None:
        self.work, self.background = work, background
        self._begun: Iterator[Any] | None = None
        self._advanced_at = time.monotonic()
        self.cancelled, self.done = threading.Event(), threading.Event()
        self.results: deque[Any] = deque()
        self.notices: list[str] = []
        self.stage: tuple[str, int, int] | None = None
        self.error: Exception | None = None
        self._wake: Callable[[], object] | None = None
        self._pausing = False  # while set, only the job's end wakes the reader; wake-ups cost CPU

    def notice(self, message: str) -> None:
        self.notices.append(message)

    def progress(self, label: str, done: int, total: int) -> None:
        self.stage = (label, done, total)

    def advance(self) -> bool:
        """Runs the work until it ends, its reader falls behind, or it needs a model step.

        Returns True only if it needs a step.
        """
        if self._is_behind():
            return False
        self._advanced_at = time.monotonic()
        try:
            with report.listening(self):
                if self._begun is None:
                    self._begun = iter(() if self.cancelled.is_set() else self.work(self))
                for result in self._begun:
                    if result is None:
                        return True
                    self.results.append(result)
                    self.signal()
                    if self._is_behind():
                        return False
        except Exception as error:
            self.end(error)
        else:
            self.end()
        return False

    def _is_behind(self) -> bool:
        return len(self.results) >= MAX_UNREAD and not self.cancelled.is_set()

    @property
    def paused_seconds(self) -> float:
        return time.monotonic() - self._advanced_at if self._is_behind() else 0

    def end(self, error: Exception | None = None) -> None:
        """Finishes the job.

        The generator and any traceback are dropped, since they would keep an old model in memory.
        """
        if isinstance(error, ModelError):
            error.__traceback__ = error.__context__ = error.__cause__ = None
        elif error:
            _log.error("A job failed", exc_info=error)
            error = Failed(Message("Something went wrong ({}: {}).", type(error).__name__, error))
        self._begun, self.error = None, error
        self.done.set()
        self.signal()

    def signal(self) -> None:
        if self._pausing and not self.done.is_set():
            return
        wake, self._wake = self._wake, None
        if wake:
            with suppress(RuntimeError):  # the server's loop has closed
                wake()

    async def follow(self, pause: float = 0) -> AsyncIterator[list[Any]]:
        """Yields batches of results, `pause` seconds apart. Leaving early cancels the job."""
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


class Cancelled(BaseException):
    """As a BaseException, it is not taken for a failure, after which another backend is tried."""


class CancellableJob(Job):
    """A job whose work does not yield. It is cancelled the next time that it reports progress."""

    def progress(self, label: str, done: int, total: int) -> None:
        if self.cancelled.is_set() and report.current() is self:  # not in a downloader's thread
            raise Cancelled
        super().progress(label, done, total)
