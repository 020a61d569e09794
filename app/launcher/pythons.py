"""Finding a Python for which every dependency has a wheel.

This file runs on Python 3.8 and later. As a script it prints the interpreter's path, if that fits.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

MINORS = (14, 13, 12, 11)


def misfit() -> "str | None":
    """Describes this Python if it is unsupported, or returns None if it is supported."""
    major, minor = sys.version_info[:2]
    if major != 3 or minor not in MINORS:
        return f"Python {major}.{minor}"
    if sys.maxsize < 2**32:
        return "a 32-bit Python"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "a free-threaded Python"
    return None


def _candidates(made_earlier: Path) -> "list[list[str]]":
    commands = [["py", f"-3.{minor}"] for minor in MINORS] if os.name == "nt" else []
    commands += [[f"python3.{minor}"] for minor in MINORS]
    return [*commands, ["python3"], ["python"], [str(made_earlier)]]


def find_another(made_earlier: Path) -> str:
    """Returns the path of a supported Python, or exits. `made_earlier` is tried last."""
    for name, *options in _candidates(made_earlier):
        if program := shutil.which(name):
            command = [program, *options, "-I", "-X", "utf8", __file__]
            try:
                answer = subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
                )
            except (OSError, subprocess.SubprocessError):
                continue
            if answer.returncode == 0 and answer.stdout.strip():
                return answer.stdout.decode("utf-8", "surrogateescape").strip()
    sys.exit(
        f"This is {misfit()}. Solotron needs the usual 64-bit Python, 3.{MINORS[-1]} to "
        f"3.{MINORS[0]}, and none was found. Install one from https://www.python.org/downloads/ "
        "and run this again; other Pythons can stay."
    )


if __name__ == "__main__" and not misfit():
    print(sys.executable)
