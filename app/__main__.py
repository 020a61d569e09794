"""Entry points: `python -m app`, `solotron` and `generate`."""

import os
import signal
import sys
from pathlib import Path


def _guard_path() -> None:
    """`python -m app` looks in the current folder first, where Megatron has its own `model`."""
    home = Path(__file__).resolve().parents[1]
    here = Path(os.getcwd()).resolve()
    if here != home:
        sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != here]


def main(arguments: list[str] | None = None) -> None:
    _guard_path()
    # So that a command cleans up, and because a container's first process ignores it otherwise.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from app.cli import run

    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


def generate() -> None:
    main(["generate", *sys.argv[1:]])


if __name__ == "__main__":
    main()
