"""Normalises the paths that users type or paste."""

import os
from pathlib import Path

from ..errors import ModelError


def unquoted(text: str) -> str:
    return text.strip().strip("\"'\u201c\u201d\u00ab\u00bb\u202a").strip()


def as_path(text: str | os.PathLike[str]) -> Path:
    """Parses a pasted path, which may have quotes or spaces around it, or start with ~."""
    text = os.fspath(text)
    if not os.path.exists(text):
        text = unquoted(text)
    if not text:
        raise ModelError("The path is empty. Give a file or a folder, or a hub id for a model.")
    return Path(os.path.expanduser(text))


def lasting_name(name: str) -> str:
    """Returns the absolute form of an existing path. Any other name, such as a hub id, is kept."""
    return os.path.abspath(path) if os.path.exists(path := as_path(name)) else name
