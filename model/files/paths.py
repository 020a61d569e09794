"""Paths as people give them."""

import os
from pathlib import Path

from ..errors import ModelError


def unquoted(text: str) -> str:
    return text.strip().strip("\"'\u201c\u201d\u00ab\u00bb\u202a").strip()


def as_path(text: str | os.PathLike[str]) -> Path:
    """A path as it is pasted: in quotes, with spaces around it, or starting with ~."""
    text = os.fspath(text)
    if not os.path.exists(text):
        text = unquoted(text)
    if not text:
        raise ModelError("The path is empty. Give a file or a folder, or a hub id for a model.")
    return Path(os.path.expanduser(text))


def lasting_name(name: str) -> str:
    """A path that holds from any current folder. A hub id stays as it is."""
    return os.path.abspath(path) if os.path.exists(path := as_path(name)) else name
