"""Normalises the paths that users type or paste, and finds names that are not taken."""

import os
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path

from ..errors import ModelError

DEVICE_NAME = r"con|prn|aux|nul|com\d|lpt\d"  # Windows allows no file of such a name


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


def free_name(wanted: str, is_taken: Callable[[str], object], numbered: str = "{} ({})") -> str:
    """Returns `wanted`, or else the first of `wanted (2)`, `wanted (3)` and so on that is free."""
    names = chain([wanted], (numbered.format(wanted, number) for number in count(2)))
    return next(name for name in names if not is_taken(name))
