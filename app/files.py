"""Prompt files in, result files out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from model import ModelError
from model.encodings import decode
from model.whole_files import json_line

if TYPE_CHECKING:
    from model.generation.request import Sample, Update

MAX_FILE_BYTES = 32 << 20
RESULT_FORMAT = 1
UpdateOrWait = TypeVar("UpdateOrWait", bound="Update | None")
SEPARATOR = "\n-----\n\n"


def read_stream(stream: IO[bytes], name: str, encoding: str | None) -> str:
    raw = stream.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise ModelError(f"{name} is past the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
    return decode(raw, name, encoding)


def read_file(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, path.name, encoding)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def prompt_lines(text: str, name: str) -> list[str]:
    prompts = [line for line in text.split("\n") if line.strip()]
    if not prompts:
        raise ModelError(f"{name} holds no prompts. Write one on each line.")
    return prompts


def check_output(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise ModelError(f"{path} is a folder. Give the name of a file.")
    if not overwrite and path.is_file() and path.stat().st_size:
        raise ModelError(f"{path} exists already. Give another --output-file, or add --overwrite.")


def open_output(path: Path, overwrite: bool) -> IO[str]:
    check_output(path, overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("w", encoding="utf-8", newline="\n")
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


def as_json(sample: "Sample", **more: object) -> str:
    return json_line({**asdict(sample), **more, "version": RESULT_FORMAT})


def as_text(sample: "Sample", index: int) -> str:
    return f"{SEPARATOR if index else ''}{sample.prompt}{sample.text}\n"


def in_order(
    updates: Iterable[UpdateOrWait], on_finish: Callable[[], object] = lambda: None
) -> Iterator["UpdateOrWait | Update"]:
    """The updates of sample 0 as they come, then those of sample 1, and so on. None passes."""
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
