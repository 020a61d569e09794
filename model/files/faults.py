"""Turns the errors of damaged or unreadable files into messages for the user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from mpu_compat.files.errors import CheckpointError
from mpu_compat.messages import Message

from ..errors import ModelError, reason_of
from .scratch import as_packed


@contextmanager
def file_faults() -> Iterator[None]:
    """Report a damaged or unreadable file as a ModelError, by the path that the user knows."""
    try:
        yield
    except ModelError as error:
        error.args = (as_packed(str(error)),)
        raise
    except CheckpointError as error:
        raise ModelError(as_packed(str(error))) from None
    except OSError as error:
        name = error.filename or Message("a file")
        step = Message("Check the path, its permissions and the free space on its disk.")
        if may_be_held(error):
            step = Message("Close any program that has it open, or check its permissions.")
        raise ModelError(Message("Cannot use {}: {}. {}", name, reason_of(error), step)) from None


def may_be_held(error: OSError) -> bool:
    """Returns whether another program may have the file open.

    Windows reports that as a PermissionError, just as it reports missing permissions.
    """
    return os.name == "nt" and isinstance(error, PermissionError)
