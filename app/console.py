"""The terminal: text to stdout, and notices, progress and errors to stderr."""

import io
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from model.report import Stage

# These get a bar only after a second.
_OFTEN_BRIEF = (Stage.UNPACKING, Stage.LOADING, Stage.MEASURING, Stage.TUNING)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def use_utf8() -> None:
    """Pipes and files get UTF-8 whatever the code page. A console has its own way."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def show(text: str) -> None:
    """Neither a model nor a checkpoint gets to send a terminal commands."""
    sys.stdout.write(_CONTROL.sub("", text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def tell(message: str) -> None:
    bars = sys.modules.get("tqdm")  # it keeps a bar on the screen whole
    write = bars.tqdm.write if bars else print
    write(_CONTROL.sub("", message), file=sys.stderr)


class Reporter:
    """Listens to the model package."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._label, self._began = "", 0.0

    def notice(self, message: str) -> None:
        tell(f"Note: {message}")

    def progress(self, label: str, done: int, total: int) -> None:
        if label != self._label:
            self.close()
            self._label, self._began = label, time.monotonic()
        if self._bar is None:
            if label in _OFTEN_BRIEF and time.monotonic() < self._began + 1:
                return
            from tqdm import tqdm

            pause = 0.1 if sys.stderr.isatty() else 5
            self._bar = tqdm(desc=label, initial=done, total=total, mininterval=pause, unit="")
        self._bar.update(done - self._bar.n)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


@contextmanager
def gentle_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that what was written can be kept."""
    asked = threading.Event()

    def handle(number: int, frame: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    names = [name for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(getattr(signal, n), handle) for n in names if main}
    try:
        yield asked
    finally:
        for name, handler in before.items():
            signal.signal(getattr(signal, name), handler)
