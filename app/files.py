"""Reads the user's text files."""

from pathlib import Path
from typing import IO

from model import ModelError
from model.errors import reason_of
from model.readers.encodings import decode
from mpu_compat.messages import Message

MAX_FILE_BYTES = 32 << 20


def within_limit(stream: IO[bytes], name: str) -> bytes:
    raw = stream.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise ModelError(
            Message("{} is over the limit of {} MiB. Split it.", name, MAX_FILE_BYTES >> 20)
        )
    return raw


def read_stream(stream: IO[bytes], name: str, encoding: str | None) -> str:
    return decode(within_limit(stream, name), name, encoding)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return within_limit(file, path.name)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(Message("Cannot read {}: {}. Check the path.", path, reason_of(error)))


def read_file(path: Path, encoding: str | None = None) -> str:
    return decode(read_bytes(path), path.name, encoding)


def read_documents(path: Path, encoding: str | None, text_columns: list[str]) -> list[str]:
    """Returns the texts of a file of any format that training reads."""
    from model.readers.reader import Choices, read_texts
    from model.readers.sources import Source

    try:
        is_regular = path.is_file()  # a pipe can be read only once
        source = (
            Source.on_disk(path) if is_regular else Source.in_memory(path.name, read_bytes(path))
        )
        return read_texts(source, Choices(text_columns, encoding), MAX_FILE_BYTES)
    except OSError as error:
        raise _unreadable(path, error) from None
