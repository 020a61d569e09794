"""Streams documents from the user's files, a block at a time."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpu_compat.messages import Message

from ... import report
from ...checkpoints.record import some
from ...errors import ModelError
from ...files.paths import as_path
from ...readers.encodings import decode_blocks
from ...readers.tables import columns, delimited, json_lines
from ..options import Options

Document = Iterable[str]  # its text, in parts
_JSON_LINES, _TABLES, TOKEN_IDS = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".npy"
_IN_FOLDERS = (".txt", ".text", ".md", "", ".jsonl", ".ndjson", *_TABLES)
_TEXT_NAMES = ("text", "текст", "content")
_LITTER = ("thumbs.db", "desktop.ini")
_FIRST_BLOCK, _BLOCK = 32 << 20, 4 << 20  # the first block equals the size limit of a prompt file
_PART = 1 << 16  # characters
_WORD_END = re.compile(r"(?s).*\w(?= )")  # no token spans this boundary


def find_files(names: Iterable[str], output: Path) -> list[Path]:
    files: list[Path] = []
    for path in map(as_path, names):
        if not path.exists():
            raise ModelError(Message("There is no file or folder {}. Check the path.", path))
        files += _in_folder(path, output) if path.is_dir() else [path]
    return list(dict.fromkeys(Path(os.path.abspath(file)) for file in files))


def _in_folder(top: Path, output: Path) -> list[Path]:
    found, passed_over = [], []
    for root, folders, names in os.walk(top, onerror=_raise):
        folder = Path(os.path.abspath(root))
        if folder == output or "finetune.json" in names:  # a run's log is not a text
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        for name in sorted(names):
            if name.startswith((".", "~$")) or name.lower() in _LITTER:
                continue
            if Path(name).suffix.lower() in _IN_FOLDERS:
                found.append(folder / name)
            else:
                passed_over.append(name)
    others = f" ({some(passed_over)})" if passed_over else ""
    if not found:
        raise ModelError(
            Message(
                "{} holds no .txt, .md, .jsonl, .csv or .tsv files. Save the texts{} as one "
                "of those, or give the files themselves as --data.",
                top,
                others,
            )
        )
    if passed_over:
        report.notice(
            Message("Leaving out files in {} that are not plain text or tables{}.", top, others)
        )
    return found


def _raise(error: OSError) -> None:
    raise error


def digest(files: list[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


class Reader:
    """Reads files as the options say, and reports how far through them it is."""

    def __init__(self, files: list[Path], options: Options, by_line: bool) -> None:
        self._options, self._by_line = options, by_line
        self._done, self._total = 0, sum(file.stat().st_size for file in files)

    def documents(self, path: Path) -> Iterator[Document]:
        """Yields a file's documents, some of which may be empty.

        Each document must be consumed before the next is requested.
        """
        text, kind = self._text(path), path.suffix.lower()
        if kind in (*_JSON_LINES, *_TABLES):
            read = delimited.read if kind in _TABLES else json_lines.read
            wanted = columns.Wanted(self._options.text_column, _TEXT_NAMES, "--text-column")
            texts: Iterator[str] = (row.text for row in read(_lines(text, path), path.name, wanted))
        elif self._by_line:
            texts = _lines(text, path)
        else:
            return iter([_in_parts(text)])
        return (_in_parts([text]) for text in texts)

    def _text(self, path: Path) -> Iterator[str]:
        with path.open("rb") as file:

            def blocks() -> Iterator[bytes]:
                while block := file.read(_BLOCK if file.tell() else _FIRST_BLOCK):
                    yield block

            counted = 0
            for text in decode_blocks(blocks(), path.name, self._options.encoding):
                size, counted = file.tell() - counted, file.tell()
                for start in range(0, len(text), _PART):
                    done = self._done + size * start // len(text)
                    report.progress(report.Stage.TOKENISING, done, self._total)
                    yield text[start : start + _PART]
                self._done += size


def _lines(parts: Iterable[str], path: Path) -> Iterator[str]:
    """Yields the lines of a text that arrives in parts, keeping their line feeds."""
    begun: list[str] = []
    for part in parts:
        *whole, rest = part.split("\n")
        for line in whole:
            yield "".join([*begun, line, "\n"])
            begun.clear()
        begun.append(rest)
        if len(begun) * _PART > columns.MAX_ROW_CHARACTERS:
            raise ModelError(
                Message(
                    "A line of {} is past the limit of {:,} characters. Split it.",
                    path.name,
                    columns.MAX_ROW_CHARACTERS,
                )
            )
    yield "".join(begun)


def _in_parts(texts: Iterable[str]) -> Iterator[str]:
    """Splits a text into parts at word ends, without leading blank lines or trailing whitespace."""
    held, begun = "", False
    for text in texts:
        for start in range(0, len(text), _PART):
            held += text[start : start + _PART]
            if not begun:
                held = re.sub(r"\A\s*\n", "", held)
                begun = bool(held.strip())
            if len(held) > _PART:
                word = _WORD_END.match(held)
                cut = word.end() if word else held.rfind("\n", 1) + 1 or _PART
                yield held[:cut]
                held = held[cut:]
    if held := held.rstrip():
        yield held
