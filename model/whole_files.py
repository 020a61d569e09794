"""Files that, after a crash at any moment, are either the old one or the new one."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


def put_in_place(fresh: Path, path: Path) -> None:
    """`fresh` is a closed file, or a folder of them, on the same disk as `path`."""
    for file in filter(Path.is_file, [fresh, *fresh.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    for _ in range(40):  # on Windows a virus scanner may hold a file for a moment
        with suppress(PermissionError):
            fresh.replace(path)
            return
        time.sleep(0.05)
    fresh.replace(path)


def save_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Without `indent` it is many times faster."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_suffix(".new")
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    try:
        # Half a surrogate pair, which a browser can send, comes out as its JSON escape.
        fresh.write_bytes(text.encode("utf-8", "backslashreplace"))
        put_in_place(fresh, path)
    finally:
        fresh.unlink(missing_ok=True)  # or it would keep a full disk full


def json_line(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    for character in "\x85\u2028\u2029":  # some readers take these for line ends
        line = line.replace(character, f"\\u{ord(character):04x}")
    return line + "\n"
