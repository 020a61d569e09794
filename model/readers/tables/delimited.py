"""Reads CSV and similar files a row at a time. The separator is detected from the header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from mpu_compat.messages import Message

from ... import report
from ...errors import ModelError
from .columns import (
    HEADER_WITHIN,
    MAX_ROW_CHARACTERS,
    Cells,
    Header,
    Row,
    Wanted,
    check_headerless,
    filled,
    header_numbers,
)

_SEPARATORS, _RARE_SEPARATORS = ",;\t|", ":~^#"
_NO_SEPARATOR = "\x1f"  # decoded text never holds it
_BLANK = re.compile(rf'[\s"{_SEPARATORS}]*')


class _Layout(NamedTuple):
    separator: str
    above: int  # the rows before the data
    names: Cells
    lengths: set[int]  # the cell counts of the first data rows

    @property
    def is_even(self) -> bool:
        return len(filled(self.names)) > 1 and self.lengths == {len(self.names)}


def _split(lines: list[str], separator: str) -> list[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return rows if len(lines) < HEADER_WITHIN else rows[:-1] or rows  # the last may be cut short


def _layouts(lines: list[str], separators: str, wanted: Wanted) -> list[_Layout]:
    """Returns the possible separators and header rows, the likeliest first.

    There may be several, because a title can also be a column name such as "Prompt".
    """
    layouts = []
    for separator in separators:
        rows = _split(lines, separator)
        for number in header_numbers(rows, wanted):
            names, lengths = rows[number - 1], {len(row) for row in rows[number:] if filled(row)}
            layouts.append(
                _Layout(separator if names[1:] else _NO_SEPARATOR, number, names, lengths)
            )
    return sorted(layouts, key=lambda one: (not one.is_even, one.above, -len(one.names)))


def looks_like_one(lines: list[str], wanted: Wanted) -> bool:
    """Returns whether the first lines clearly form a table, whatever the file's extension."""
    return any(one.is_even for one in _layouts(lines[:HEADER_WITHIN], _SEPARATORS, wanted))


def header_with(lines: list[str], wanted: Wanted) -> Cells:
    """Returns the header if it has a wanted column, and else no names."""
    layouts = _layouts(lines, _SEPARATORS, wanted)
    return [name.strip() for name in layouts[0].names] if layouts else []


def _find_layout(lines: list[str], name: str, wanted: Wanted) -> _Layout:
    stated = re.fullmatch(r'(?i)"?sep=([^"\n])"?\s*', lines[0])  # as Excel reads it
    separators = stated[1] if stated else _SEPARATORS
    layouts = _layouts(lines, separators, wanted)
    if layouts := layouts or [
        one for one in _layouts(lines, _RARE_SEPARATORS, wanted) if one.is_even
    ]:
        return layouts[0]
    above = 1 if stated else 0
    for separator in separators:
        rows = [row for row in _split(lines[above:], separator) if filled(row)]
        wide = [row for row in rows if len(row) == len(rows[-1]) > 1]
        if rows and (len(rows[0]) > 1 or len(wide) > max(1, len(rows) / 2 - 1)):
            raise wanted.unclear((wide or rows)[0], name)
    report.notice(check_headerless(_split(lines[above:], _NO_SEPARATOR), wanted, name))
    return _Layout(_NO_SEPARATOR, above, [*wanted.usual[:1]], set())


def read(lines: Iterable[str], name: str, wanted: Wanted) -> Iterator[Row]:
    """Yields the non-empty rows of a table. `lines` must keep their line feeds."""
    lines, blank = iter(lines), 0
    while (line := next(lines, None)) is not None and _BLANK.fullmatch(line):
        blank += 1
    if line is None:
        return
    first = [line, *islice(lines, HEADER_WITHIN - 1)]
    separator, above, names, lengths = _find_layout(first, name, wanted)
    header = Header(names, wanted, name)
    longest = max(len(names), min(lengths, default=0))  # every row may end in a separator
    titles = csv.reader(first, delimiter=separator)  # read leniently, unlike the data
    typed = [names, *islice(titles, above)][-1]
    rows = csv.reader(
        chain(first[titles.line_num :], lines),
        delimiter=separator,
        skipinitialspace=len(typed) > 1 and typed[-1].startswith(" "),
        strict=True,
    )
    done = blank + titles.line_num
    where = Message("Line {} of {}", done + 1, name)
    try:
        for cells in rows:
            if filled(cells):
                if filled(cells[len(names) :]) or len(cells) > longest:
                    raise csv.Error
                yield header.row(where, cells)
            where = Message("Line {} of {}", done + rows.line_num + 1, name)
    except csv.Error as error:
        if "end of data" in str(error):
            raise ModelError(
                Message(
                    "{} has a stray quote that never closes, or the file is cut short. Fix that "
                    "line, or download the file again.",
                    where,
                )
            ) from None
        raise ModelError(
            Message(
                "{} has more cells than the header, or a stray quote. Put double quotes around "
                "any cell that contains a separator or a quote, and write each quote inside it "
                "twice.",
                where,
            )
        ) from None
