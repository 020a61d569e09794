"""Runs pip with one line of progress on the screen, and all that it says in a log."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

_TAIL_LINES = 20
_SECONDS_BETWEEN_LINES = 20  # used when stderr is not a terminal


class Activity:
    """What pip is doing, in a few words."""

    def __init__(self) -> None:
        self.words, self._package = "starting", ""

    def read(self, line: str) -> None:
        if found := re.match(r"\s*(?:Collecting|Obtaining file:)\s*([\w.-]*)", line):
            self._package = found[1] or "Solotron"
            self.words = f"fetching {self._package}"
        elif found := re.match(r"\s*Downloading (?:\S+/)?([\w.]+)-", line):
            self._package = found[1]
        elif found := re.match(r"Progress (\d+) of ([1-9]\d*)", line):
            done, total = (int(number) / 1e6 for number in found.groups())
            self.words = f"fetching {self._package}, {done:.0f} of {total:.0f} MB"
        elif line.startswith("Installing collected packages"):
            count = line.count(",") + 1
            self.words = f"unpacking {count} packages" if count > 1 else "unpacking"


def _show(activity: Activity, finished: threading.Event) -> None:
    began, on_screen = time.monotonic(), sys.stderr.isatty()
    width = shutil.get_terminal_size().columns - 1
    while not finished.wait(0.25 if on_screen else _SECONDS_BETWEEN_LINES):
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        line = f"  {minutes}:{seconds:02} {activity.words}"
        sys.stderr.write(f"\r{line:{width}.{width}}" if on_screen else f"{line}\n")
        sys.stderr.flush()
    if on_screen:
        sys.stderr.write(f"\r{'':{width}}\r")


def run(command: list[str], folder: Path, log: Path) -> bool:
    """Runs pip, appends its output to `log`, and returns whether it succeeded."""
    activity, finished = Activity(), threading.Event()
    display = threading.Thread(target=_show, args=(activity, finished), daemon=True)
    display.start()
    try:
        with (
            log.open("a", encoding="utf-8", buffering=1) as kept,
            subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as pip,
        ):
            kept.write(f"\n> {subprocess.list2cmdline(command)}\n")
            for line in pip.stdout or ():
                activity.read(line)
                if not line.startswith("Progress "):
                    kept.write(line)
    finally:
        finished.set()
        display.join()
    return pip.returncode == 0


def ending(log: Path) -> str:
    """Returns the last lines of `log`, followed by its path."""
    if not log.exists():
        return ""
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_TAIL_LINES:]
    return "".join(f"  {line[:500]}\n" for line in lines) + f"All of pip's output is in {log}\n"
