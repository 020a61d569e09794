"""Columns of text from CSV, TSV and JSON lines, read a row at a time."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from . import report
from .errors import ModelError

MAX_ROW_CHARACTERS = 64 << 20
_TEXT_NAMES = ("text", "текст", "content")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # decoded text never holds it
_LINES_BEFORE_HEADER = 30


def _key(name: str) -> str:
    return name.strip().casefold()


def _places(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Of the wanted columns, or else of the one with a usual name. Empty if any is missing."""
    keys = list(map(_key, names))
    chosen = list(map(_key, wanted)) or [name for name in _TEXT_NAMES if name in keys][:1]
    return [keys.index(key) for key in chosen] if all(key in keys for key in chosen) else []


def _unclear(name: str, columns: Iterable[str], wanted: Sequence[str]) -> ModelError:
    listed = ", ".join(repr(column[:40]) for column in islice(columns, 20))
    missing = " and ".join(map(repr, wanted)) or "'text'"
    return ModelError(
        f"{name} has no column {missing}. It has {listed}. Name the one with the text, "
        "using --text-column."
    )


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _width(row: list[str]) -> int:
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


class _Header(NamedTuple):
    row: int  # counted from 1; 0 if there is none
    names: list[str]
    separator: str
    places: list[int]  # of the columns to read


def _find_header(lines: list[str], name: str, wanted: Sequence[str]) -> _Header:
    tables = {mark: list(csv.reader(lines, delimiter=mark)) for mark in _SEPARATORS}
    headers = [
        _Header(number, row, separator if row[1:] else _NO_SEPARATOR, places)
        for separator, rows in tables.items()
        for number, row in enumerate(rows, 1)
        if (places := _places(row, wanted))
        and all(_width(above) < _width(row) for above in rows[: number - 1])  # only titles
    ]
    if headers:
        return min(headers, key=lambda header: (header.row, -len(header.names)))
    widest = max((next(filter(_filled, rows), []) for rows in tables.values()), key=len)
    if len(widest) > 1 or wanted:
        raise _unclear(name, widest, wanted)
    report.notice(f"{name} has one column and no header 'text', so its first row counts as text.")
    return _Header(0, [""], _NO_SEPARATOR, [0])


def from_csv(lines: Iterable[str], name: str, wanted: Sequence[str]) -> Iterator[str]:
    """Each row's text. The header shows the separator, and may have a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = iter(lines)
    first = list(islice(lines, _LINES_BEFORE_HEADER))
    if not _filled(first) and len(first) < _LINES_BEFORE_HEADER:
        return
    skipped, names, separator, places = _find_header(first, name, wanted)
    spaced = names[-1].startswith(" ")  # after each separator
    rows = csv.reader(
        chain(first, lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    try:
        for row in islice(rows, skipped, None):
            if _filled(row[len(names) :]):
                raise csv.Error
            yield "\n".join(_filled(row[place] for place in places if place < len(row)))
    except csv.Error:
        raise ModelError(
            f"Line {rows.line_num} of {name} has more cells than the header, or a stray quote. "
            "Put quotes around a text that holds separators or quotes, and double the latter."
        ) from None


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json_rows(lines: Iterable[str], name: str) -> Iterator[tuple[str, object]]:
    """Each with its place. One list around them all has to be read whole."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in numbered:
        if not line.lstrip().startswith("["):
            yield f"Line {number} of {name}", _parsed(line)
            continue
        whole = io.StringIO()
        for _, part in chain([(number, line)], numbered):
            whole.write(part)
            if whole.tell() > MAX_ROW_CHARACTERS:
                raise ModelError(f"{name} is too long for one JSON list. Save it as JSON lines.")
        rows = _parsed(whole.getvalue())
        if not isinstance(rows, list):
            yield f"Line {number} of {name}", None
        else:
            yield from ((f"Item {n} of {name}", row) for n, row in enumerate(rows, 1))


def from_json_lines(lines: Iterable[str], name: str, wanted: Sequence[str]) -> Iterator[str]:
    """Each line is a text, or an object whose keys are the columns."""
    for where, row in _json_rows(lines, name):
        if isinstance(row, dict):
            values = list(row.values())
            only = [0] if len(row) == 1 and not wanted else []
            if not (places := _places(list(row), wanted) or only):
                raise _unclear(where, row, wanted)
            cells = [values[place] for place in places if values[place] is not None]
        elif isinstance(row, str):
            cells = [row]
        else:
            raise ModelError(
                f'{where} is not a JSON object. Write one {{"text": "…"}} on each line.'
            )
        if not all(isinstance(cell, str) for cell in cells):
            raise ModelError(
                f"{where} has no plain text in that column. Give another as --text-column, or "
                "write each example, such as a conversation, out as one text."
            )
        text = "\n".join(_filled(cells)).replace("\r\n", "\n")
        try:
            text.encode("utf-8")
        except UnicodeEncodeError:
            raise ModelError(f"{where} holds half of a character. Mend or remove it.") from None
        yield text
