"""Shared libraries built with g++, and kept in the temporary folder for later runs."""

import ctypes
import getpass
import hashlib
import subprocess
import tempfile
from pathlib import Path


def library(source, compiling, linking=()):
    """Compiled and linked apart, so that a sanitizer's flag does not bring its runtime in."""
    folder = Path(tempfile.gettempdir(), f"solotron-simulated-gpu-{getpass.getuser()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((source, compiling, linking)).encode()).hexdigest()}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            code, linked = f"{scratch}/code.o", Path(scratch, "linked.so")
            command = ["g++", *compiling, "-fPIC", "-c", "-xc++", "-", "-o", code]
            subprocess.run(command, input=source.encode(), check=True)
            subprocess.run(["g++", "-shared", code, *linking, "-o", linked], check=True)
            linked.replace(path)
    return ctypes.CDLL(str(path))
