"""Reads the user's text files, and puts results in the order of their prompts."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from model import ModelError
from model.errors import reason_of
from model.readers.encodings import decode
from model.settings import MAX_PROMPT_CHARACTERS
from mpu_compat.messages import Message

if TYPE_CHECKING:
    from model.generation.request import Update, UpdateOrWait

MAX_FILE_BYTES = 32 << 20


def within_limit(stream: IO[bytes], name: str) -> bytes:
    raw = stream.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise ModelError(
            Message("{} is past the limit of {} MiB. Split it.", name, MAX_FILE_BYTES >> 20)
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


def prompt_lines(text: str, name: str) -> list[str]:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_PROMPT_CHARACTERS:
            where = Message("Line {} of {}", number, name)
            raise ModelError(
                Message("{} is past {:,} characters. Shorten it.", where, MAX_PROMPT_CHARACTERS)
            )
    prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise ModelError(Message("{} holds no prompts. Write one on each line.", name))
    return prompts


def in_order(
    updates: Iterable["UpdateOrWait"], on_finish: Callable[[], object] = lambda: None
) -> Iterator["UpdateOrWait | Update"]:
    """Yields the updates of sample 0, then those of sample 1, and so on. None is passed through."""
    current = 0
    waiting: dict[int, list[Update]] = {}
    try:
        for update in updates:
            if update is None:
                yield update
                continue
            waiting.setdefault(update.index, []).append(update)
            if update.sample:
                on_finish()
            while ready := waiting.pop(current, None):
                yield from ready
                current += ready[-1].ends
    except Exception:  # samples that finished behind a failed one are still worth having
        for index in sorted(waiting):
            if waiting[index][-1].sample:
                yield from waiting[index]
        raise
