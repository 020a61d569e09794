"""The terminal: text to stdout, and notices, progress and errors to stderr."""

import io
import re
import sys
import time
from typing import Any

from model.report import Stage

# These get a bar only after a second.
_OFTEN_BRIEF = (Stage.UNPACKING, Stage.LOADING, Stage.MEASURING, Stage.TUNING, Stage.TOKENISING)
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
    write = bars.tqdm.write if bars and sys.stderr.isatty() else print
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
