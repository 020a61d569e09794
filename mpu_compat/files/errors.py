"""The error of the file readers. It is apart from them so that catching it needs no torch."""

from mpu_compat.messages import as_message


class CheckpointError(ValueError):
    """A file is damaged, or is not what it should be."""

    def __init__(self, message: str) -> None:
        super().__init__(as_message(message))
