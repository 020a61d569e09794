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
THREADS, TOP_K = 2, 50
TOP_K_ONLY = {"top_k": TOP_K, "top_p": 0, "temperature": 1, "no_repeat_ngram_size": 0}


def write(loaded, prompt, new: int, samples: int = 1) -> list:
    """Generates exactly `new` tokens, with the sampling that every peer has too."""
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    return loaded.generate(prompt, num_samples=samples, **lengths, **TOP_K_ONLY)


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
