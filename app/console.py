"""The terminal: text to stdout, and notices, progress and errors to stderr."""

import errno
import importlib
import io
import os
import re
import sys
import time
from contextlib import suppress
from typing import Any

from model import ModelError
from model.report import Stage

# These get a bar only after a second.
_OFTEN_BRIEF = set(Stage) - {Stage.SCORING, Stage.WRITING, Stage.TRAINING}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def use_utf8() -> None:
    """Makes pipes and files UTF-8 whatever the code page. A console keeps its own encoding."""
    if isinstance(raw := getattr(sys.stdout, "buffer", None), io.FileIO) and raw.fileno() == 1:
        # With PYTHONUNBUFFERED, Python ignores a partial write, so stdout gets a buffer again.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding="utf-8")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def show(text: str) -> None:
    """Writes to stdout. On a terminal, control characters are removed to block escape sequences."""
    size = None
    with suppress(OSError):
        size = os.fstat(sys.stdout.fileno()).st_size
    try:
        sys.stdout.write(_CONTROL.sub("", text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    except OSError as error:
        _give_up_stdout(size)
        if error.errno in (errno.EPIPE, errno.EINVAL):  # Windows reports a broken pipe as EINVAL
            raise BrokenPipeError from None
        raise ModelError(
            f"Cannot write the output: {error.strerror}. Make room, or send it elsewhere."
        ) from None


def _give_up_stdout(whole_size: int | None) -> None:
    """Truncates a partly written line, and redirects stdout so the flush at exit cannot fail."""
    with suppress(OSError):
        if whole_size is not None:
            os.ftruncate(sys.stdout.fileno(), whole_size)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(message: str) -> None:
    bars = sys.modules.get("tqdm")  # tqdm.write keeps a progress bar intact
    write = bars.tqdm.write if bars and sys.stderr.isatty() else print
    write(_CONTROL.sub("", message), file=sys.stderr)


def typed() -> str:
    """Asks for a line. Where there is readline, it edits the line and takes a paste as one."""
    with suppress(ImportError):  # Windows has none, and its console does the editing
        importlib.import_module("readline").parse_and_bind("set enable-bracketed-paste on")
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


class Reporter:
    """Shows the model package's notices and progress on the terminal."""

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

            in_a_log = {"mininterval": 5, "bar_format": "{l_bar}{bar}{r_bar}\n"}
            style: dict[str, Any] = {} if sys.stderr.isatty() else in_a_log
            self._bar = tqdm(desc=label, initial=done, total=total, unit="", **style)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
