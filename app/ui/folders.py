"""The names in this computer's folders, for choosing a model. No file is ever read here."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from model.files.faults import file_faults
from model.files.paths import as_path

MOST_SHOWN = 2000


def starting_points() -> list[str]:
    usual = [Path.home(), platformdirs.user_downloads_path(), Path.cwd()]
    drives = (
        [disk.mountpoint for disk in psutil.disk_partitions(all=True)] if os.name == "nt" else ["/"]
    )
    return list(dict.fromkeys([*(str(path) for path in usual if path.is_dir()), *drives]))


def listing(typed: str) -> dict[str, Any]:
    """Lists the nearest existing folder to `typed`, which may be a file, a typo or a hub id."""
    folder = Path.home()
    if typed.strip():
        path = as_path(typed)
        if os.path.exists(path) or path.is_absolute():
            path = Path(os.path.abspath(path))
            folder = next(
                (above for above in (path, *path.parents) if os.path.isdir(above)), folder
            )
    entries = []
    with file_faults(), os.scandir(folder) as found:
        for entry in found:
            with suppress(OSError):
                entries.append({"name": entry.name, "path": entry.path, "folder": entry.is_dir()})
    entries.sort(key=_order)
    return {
        "path": str(folder),
        "parent": str(folder.parent) if folder.parent != folder else None,
        "entries": entries[:MOST_SHOWN],
        "more": len(entries[MOST_SHOWN:]),
        "starts": starting_points(),
    }


def _order(entry: dict[str, Any]) -> tuple[bool, bool, str]:
    return entry["name"].startswith((".", "$")), not entry["folder"], entry["name"].casefold()
