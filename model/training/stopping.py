"""How long work notices that it has been asked to stop. It needs no torch."""

from collections.abc import Callable


class Stopped(Exception):
    """Someone asked for the run to stop. No weight is half updated."""


def stop_check(should_stop: Callable[[], bool]) -> Callable[[], None]:
    """Returns a function that raises `Stopped` once `should_stop` is true."""

    def check() -> None:
        if should_stop():
            raise Stopped

    return check
