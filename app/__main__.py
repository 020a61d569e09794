"""Entry points: `python -m app`, `solotron` and `generate`."""

import gc
import os
import signal
import sys
from pathlib import Path
from types import FrameType


def _guard_path() -> None:
    """Takes the current folder off `sys.path`, where Megatron's `model` could shadow ours."""
    home = Path(__file__).resolve().parents[1]
    here = Path(os.getcwd()).resolve()
    if here != home:
        sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != here]


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Raises KeyboardInterrupt, or exits at once if an import is in progress.

    A library that is being imported may swallow the exception, or report a broken install.
    """
    while frame:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            os._exit(130)
        frame = frame.f_back
    raise KeyboardInterrupt


def main(arguments: list[str] | None = None) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    # Handling SIGTERM lets a command clean up. A container's PID 1 would otherwise ignore it.
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        _guard_path()
        gc.disable()  # importing makes many objects and no garbage
        from app.cli import run

        gc.freeze()
        gc.enable()
        sys.exit(run(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        sys.exit(130)


def generate() -> None:
    main(["generate", *sys.argv[1:]])


if __name__ == "__main__":
    main()
