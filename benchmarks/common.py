"""What several benchmarks need: a text, a running server, and the process's peak memory."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

APP = [sys.executable, "-m", "app"]
PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")


@contextmanager
def served(*flags: str) -> Iterator[str]:
    """The address of a server with a data folder of its own. Its model may still be loading."""
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            [*APP, "--no-browser", "--port", "0", *flags],
            stderr=subprocess.PIPE,
            env=os.environ | {"SOLOTRON_HOME": home},
        ) as server,
    ):
        try:
            yield re.search(r"http\S+", server.stderr.readline().decode())[0]
        finally:
            server.terminate()


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    status = Path("/proc/self/status").read_text(encoding="ascii")
    return 1024 * int(status.split("VmHWM:")[1].split()[0])
