"""The user's data folder, whole-file saves, and the list of recent models."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import platformdirs

from app.worker import ModelChoice
from model.paths import as_path
from model.whole_files import save_json

RECENT_FORMAT = 1
_RECENT_KEPT = 10


def home() -> Path:
    return Path(
        os.getenv("SOLOTRON_HOME") or platformdirs.user_data_dir("solotron", appauthor=False)
    )


def recent_models() -> list[ModelChoice]:
    try:
        stored = json.loads((home() / "recent.json").read_bytes())
        return [ModelChoice(**entry) for entry in stored["models"]]
    except (OSError, ValueError, TypeError, KeyError):
        return []


def absolute(choice: ModelChoice) -> ModelChoice:
    """The next start may be from another folder."""
    entry = asdict(choice)
    for key in ("model", "tokenizer", "base"):
        if entry[key] and os.path.exists(path := as_path(entry[key])):
            entry[key] = os.path.abspath(path)
    return ModelChoice(**entry)


def remember_model(choice: ModelChoice) -> None:
    entry = asdict(absolute(choice))
    others = [asdict(other) for other in recent_models() if other.model != entry["model"]]
    with suppress(OSError):
        save_json(
            home() / "recent.json",
            {"format": RECENT_FORMAT, "models": [entry, *others][:_RECENT_KEPT]},
        )
