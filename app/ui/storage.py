"""The user's data folder, whole-file saves, and the list of recent models."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import platformdirs

from app.worker import ModelChoice

RECENT_FORMAT = 1
_RECENT_KEPT = 10


def home() -> Path:
    return Path(
        os.getenv("SOLOTRON_HOME") or platformdirs.user_data_dir("solotron", appauthor=False)
    )


def save_json(path: Path, value: Any) -> None:
    """After a crash at any moment, the file is either the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_suffix(".new")
    # Half a surrogate pair, which a browser can send, comes out as its JSON escape.
    with fresh.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        json.dump(value, file, ensure_ascii=False, indent=1)
        file.flush()
        os.fsync(file.fileno())
    for _ in range(10):  # on Windows a virus scanner may hold the old file for a moment
        with suppress(PermissionError):
            fresh.replace(path)
            return
        time.sleep(0.05)
    fresh.replace(path)


def recent_models() -> list[ModelChoice]:
    try:
        stored = json.loads((home() / "recent.json").read_bytes())
        return [ModelChoice(**entry) for entry in stored["models"]]
    except (OSError, ValueError, TypeError, KeyError):
        return []


def remember_model(choice: ModelChoice) -> None:
    entry = asdict(choice)
    for key in ("model", "tokenizer", "base"):  # the next start may be from another folder
        if entry[key] and os.path.exists(entry[key]):
            entry[key] = os.path.abspath(entry[key])
    others = [asdict(other) for other in recent_models() if other.model != entry["model"]]
    with suppress(OSError):
        save_json(
            home() / "recent.json",
            {"format": RECENT_FORMAT, "models": [entry, *others][:_RECENT_KEPT]},
        )
