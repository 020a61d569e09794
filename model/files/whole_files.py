"""Atomic file writes: after a crash at any moment, a file has its old or its new contents."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_MOMENT_SECONDS = 2.0
LAST_WAIT_SECONDS = 30.0  # for a locked file, when there will be no later chance to retry


def put_in_place(fresh: Path, path: Path) -> None:
    """Syncs `fresh` to disk and renames it to `path`.

    `fresh` must be a closed file, or a folder of closed files, on the same disk as `path`.
    """

    def move() -> None:
        for file in filter(Path.is_file, [fresh, *fresh.rglob("*")]):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        fresh.replace(path)

    retry_while_held(move, _MOMENT_SECONDS)


def retry_while_held(work: Callable[[], object], seconds: float) -> None:
    """Retries `work` for up to `seconds` while it raises PermissionError.

    Windows raises that for a file that OneDrive or a virus scanner has open.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            work()
            return
        time.sleep(0.05)
    work()


def temporary_path(path: Path) -> Path:
    """Returns the name under which a file is written before it is renamed to `path`."""
    return path.with_name(f"{path.name}.solotron-new")


def save_bytes(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = temporary_path(path)
    try:
        fresh.write_bytes(contents)
        put_in_place(fresh, path)
    finally:
        with suppress(PermissionError):
            fresh.unlink(missing_ok=True)  # a partial file would keep a full disk full


def save_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Writes `value` atomically as JSON. `indent=None` is many times faster."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    # A lone surrogate, which a browser can send, is written as its JSON escape.
    save_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Writes JSON as transformers does. It is not atomic, so it is for a folder that is staged."""
    path.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def json_line(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    for character in "\x85\u2028\u2029":  # some readers take these for line ends
        line = line.replace(character, f"\\u{ord(character):04x}")
    return line + "\n"
