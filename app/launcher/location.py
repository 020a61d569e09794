"""Where the launcher puts its Python environment.

It is `.venv` in Solotron's folder, except where that would fail on Windows. Unless an administrator
has switched long paths on, no path there can pass 259 characters, and torch's files lie deep. And
OneDrive would upload gigabytes of libraries, and lock them while pip is at work.

This file runs on Python 3.8 and later.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import PurePath, PureWindowsPath

LONGEST = 67  # characters in the environment's path that leave room for torch's deepest file
_ONEDRIVE_VARIABLES = ("OneDrive", "OneDriveConsumer", "OneDriveCommercial")


def _length(path: PurePath) -> int:
    """Windows counts UTF-16 units."""
    return len(str(path).encode("utf-16-le", "surrogatepass")) // 2


def objection(home: PureWindowsPath, variables: Mapping[str, str] = os.environ) -> str | None:
    """Returns why the environment cannot go into `home` on Windows, or None if it can."""
    if _length(home / ".venv") > LONGEST:
        return "its path is too long for torch's files"
    synced = (variables.get(name) for name in _ONEDRIVE_VARIABLES)
    if any(folder and PureWindowsPath(folder) in home.parents for folder in synced):
        return "OneDrive would upload them"
    return None


def elsewhere(home: PureWindowsPath, variables: Mapping[str, str] = os.environ) -> PureWindowsPath:
    """Returns a short path that is this copy of Solotron's alone."""
    name = hashlib.sha256(str(home).lower().encode("utf-8", "surrogatepass")).hexdigest()[:8]
    in_profile = PureWindowsPath(variables.get("USERPROFILE", ""), ".solotron", name)
    if in_profile.is_absolute() and _length(in_profile) <= LONGEST:
        return in_profile
    return PureWindowsPath(variables.get("SYSTEMDRIVE", "C:") + "\\", ".solotron", name)
