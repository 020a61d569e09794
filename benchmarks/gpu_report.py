"""python -m benchmarks.gpu_report: the GPU tests and benchmarks, in ten minutes and offline.

The most telling parts come first, and each line is written to a file as it comes. Every part is a
process of its own, so one that crashes the GPU or hangs does not take the others with it.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

ROOT = Path(__file__).parents[1]
_TESTS = ["pytest", "tests/gpu", "-v", "--tb=short", "-p", "no:cacheprovider", "-m"]


class Part(NamedTuple):
    name: str
    most_share: float  # of the whole time, so that the parts after it still get some
    module: list[str]


PARTS = (
    Part("doctor", 0.1, ["app", "doctor"]),
    Part("first-tests", 0.35, [*_TESTS, "gpu and not hub and not exhaustive"]),
    Part("speed", 0.3, ["benchmarks.gpu", "--sizes", "345M", "1.3B"]),
    Part("training-vram", 0.3, ["benchmarks.training", "cuda", "--offline"]),
    Part("large-models", 0.3, ["benchmarks.gpu", "--sizes", "RWKV", "13B"]),
    Part("other-tests", 1, [*_TESTS, "gpu and not hub and exhaustive"]),
)


def _end_with_children(process: subprocess.Popen[str]) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()


def run_part(part: Part, seconds: float, log: Path) -> str:
    """Returns how it ended, in words."""
    variables = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    with (
        log.open("w", encoding="utf-8", buffering=1) as kept,
        subprocess.Popen(
            [sys.executable, "-m", *part.module],
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        limit = threading.Timer(seconds, _end_with_children, [process])
        limit.start()
        try:
            for line in process.stdout:
                kept.write(line)
        finally:
            limit.cancel()
    took = time.monotonic() - began
    if took >= seconds:
        return f"cut short after {took:.0f} s"
    return f"{'failed' if process.returncode else 'finished'} in {took:.0f} s"


def run_all(parts: tuple[Part, ...], seconds: float, folder: Path) -> bool:
    """Returns whether no part has failed."""
    deadline, endings = time.monotonic() + seconds, []
    with (folder / "summary.txt").open("w", encoding="utf-8", buffering=1) as summary:
        for number, part in enumerate(parts, 1):
            log = folder / f"{number}-{part.name}.txt"
            allowed = min(deadline - time.monotonic(), part.most_share * seconds)
            endings.append(run_part(part, allowed, log) if allowed > 1 else "not begun")
            for output in (summary, sys.stdout):
                print(f"{log.name}: {endings[-1]}", file=output, flush=True)
    return not any(ending.startswith("failed") for ending in endings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--parts", nargs="+", choices=[part.name for part in PARTS])
    args = parser.parse_args()
    if not torch.cuda.is_available():  # this starts no CUDA context, which would take VRAM
        sys.exit("This report needs an NVIDIA GPU. `solotron doctor` says why torch sees none.")
    args.output.mkdir(parents=True, exist_ok=True)
    if any(args.output.iterdir()):
        sys.exit(f"{args.output} is not empty. Give a new folder as --output.")
    parts = tuple(part._replace(most_share=1) for part in PARTS if part.name in (args.parts or ()))
    sys.exit(0 if run_all(parts or PARTS, 60 * args.minutes, args.output) else 1)


if __name__ == "__main__":
    main()
