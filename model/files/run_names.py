"""The names in a training run's folder that code outside of training must recognise."""

import os
from pathlib import Path

RECORD = "finetune.json"
LOG = "log.jsonl"
HIDDEN = ".solotron"
LOCK = f"{HIDDEN}/lock"


def is_a_run(folder: Path) -> bool:
    return os.path.isfile(folder / RECORD)
