"""The one exception that the package raises for faults in its input."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(Exception):
    """Something is wrong with what was given. The message names the cause and the next step."""


class Unsupported(ModelError):
    """The checkpoint is sound, but holds a network that is not implemented."""

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"This checkpoint uses {feature}, which is not supported. "
            "If a Hugging Face version of the model exists, give that instead."
        )


@contextmanager
def file_faults() -> Iterator[None]:
    """Report a damaged or unreadable file as a ModelError."""
    from mpu_compat.files.stored import CheckpointError

    try:
        yield
    except CheckpointError as error:
        raise ModelError(str(error)) from None
    except OSError as error:
        raise ModelError(
            f"Cannot use {error.filename or 'a file'}: {error.strerror or error}. "
            "Check the path, its permissions and the free space on its disk."
        ) from None
