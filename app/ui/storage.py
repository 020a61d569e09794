"""The user's data folder, its versioned files, and the list of recent models."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import platformdirs

from app.model_choice import ModelChoice
from model import ModelError
from model.files.paths import lasting_name
from model.files.whole_files import save_json
from model.machine.windows import as_in_explorer
from mpu_compat.messages import Message

RECENT_FORMAT = 1
_RECENT_KEPT = 10


def home() -> Path:
    return Path(
        os.getenv("SOLOTRON_HOME") or platformdirs.user_data_dir("solotron", appauthor=False)
    )


def damaged(path: Path) -> ModelError:
    return ModelError(
        Message("{} is damaged. It is left as it is; open it in an editor.", as_in_explorer(path))
    )


def read_stored(path: Path, newest_format: int) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if stored["format"] > newest_format:
            raise ModelError(
                Message("{} was saved by a newer Solotron. Update to open it.", path.name)
            )
    except (ValueError, TypeError, KeyError, RecursionError):
        raise damaged(path) from None
    return stored


def recent_models() -> list[ModelChoice]:
    try:
        stored = read_stored(home() / "recent.json", RECENT_FORMAT)
        return [ModelChoice(**entry) for entry in stored["models"]]
    except (OSError, ModelError, TypeError, KeyError):
        return []


def absolute(choice: ModelChoice) -> ModelChoice:
    """Returns `choice` with absolute paths, since the next start may be from another folder."""
    entry = asdict(choice)
    for key in ("model", "tokenizer", "base"):
        entry[key] = entry[key] and lasting_name(entry[key])
    return ModelChoice(**entry)


def remember_model(choice: ModelChoice) -> None:
    entry = asdict(absolute(choice))
    others = [asdict(other) for other in recent_models() if other.model != entry["model"]]
    with suppress(OSError):
        save_json(
            home() / "recent.json",
            {"format": RECENT_FORMAT, "models": [entry, *others][:_RECENT_KEPT]},
        )
