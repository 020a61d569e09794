"""Which row of a table is its header, and which of its columns hold the text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from mpu_compat.messages import Message

from ...errors import ModelError
from ...files.paths import free_name

MAX_ROW_CHARACTERS = 64 << 20
HEADER_WITHIN = 30  # lines
Cells = list[str]


class Row(NamedTuple):
    where: str  # the row's location for error messages, such as "Line 3 of a.csv"
    text: str  # the wanted columns' cells, joined by line feeds
    others: dict[str, Any]


class UnclearColumn(ModelError):
    def __init__(self, message: str, names: Sequence[str]) -> None:
        super().__init__(message)
        self.names = filled(names)


def column_key(name: str) -> str:
    return " ".join(name.split()).casefold().rstrip(":")


def filled(cells: Iterable[str]) -> Cells:
    return [cell for cell in cells if cell.strip()]


@dataclass(frozen=True)
class Wanted:
    given: Sequence[str]  # the column names that the user gave with `flag`
    usual: Sequence[str]  # if none is given, exactly one column must have one of these names
    flag: str

    def named_in(self, names: Sequence[str]) -> list[int]:
        keys = {*map(column_key, self.given or self.usual)}
        return [place for place, name in enumerate(names) if column_key(name) in keys]

    def places(self, names: Sequence[str], table: str) -> list[int]:
        places = []
        for name in self.given or [""]:
            one = Wanted([name] if self.given else [], self.usual, self.flag)
            found = [p for p, column in enumerate(names) if name and column == name]
            if len(found := found or one.named_in(names)) != 1:
                raise one.unclear(names, table)
            places += found
        return places

    def unclear(self, names: Sequence[str], table: str) -> ModelError:
        listed = ", ".join(repr(name[:40]) for name in islice(filled(names), 30))
        wanted = " and ".join(map(repr, self.given)) or repr(self.usual[0])
        found = [names[place] for place in self.named_in(names)]
        if len(set(found)) < len(found):
            return ModelError(
                Message("{} has two columns {}: {}. Rename one.", table, repr(found[0]), listed)
            )
        fault = Message("{} has no column {}.", table, wanted)
        if found[1:]:
            fault = Message("{} has more than one column that could be {}.", table, wanted)
        return UnclearColumn(
            Message(
                "{} It has {}. Name the one with the text using {}, or add a "
                "header if there is none.",
                fault,
                listed,
                self.flag,
            ),
            names,
        )


def header_numbers(rows: Sequence[Cells], wanted: Wanted) -> Iterator[int]:
    """Yields the 1-based numbers of the rows that could be the header.

    Such a row names a wanted column and has only titles above it.
    """
    widest_above = 0
    for at, row in enumerate(rows):
        set_apart = at and not filled(rows[at - 1])  # above a blank row, a title may have two cells
        width = len(filled(row))
        if wanted.named_in(row) and widest_above <= max(width - 1, 2 if set_apart else 1):
            yield at + 1
        widest_above = max(widest_above, width)


def likely_header(rows: Sequence[Cells]) -> Cells:
    """Returns the first of the widest rows, to show when no row names the wanted column."""
    return max(rows, key=lambda row: len(filled(row)), default=[])


class Header:
    def __init__(self, names: Cells, wanted: Wanted, table: str) -> None:
        self._places = wanted.places(names, table)
        self._names: list[str] = []
        for name in map(str.strip, names):
            self._names.append(name and unused_name(name, self._names))

    def row(self, where: str, cells: Cells) -> Row:
        cells = cells + [""] * (len(self._names) - len(cells))
        names = self._names + [""] * (len(cells) - len(self._names))
        others = {
            name or unused_name(f"column {place + 1}", names): cell
            for place, (name, cell) in enumerate(zip(names, cells))
            if place not in self._places and (name or cell.strip())
        }
        return Row(where, "\n".join(filled(cells[place] for place in self._places)), others)


def unused_name(name: str, taken: Sequence[str]) -> str:
    return free_name(name, taken.__contains__)


def check_headerless(rows: Sequence[Cells], wanted: Wanted, table: str) -> str:
    """Checks that a table can be read without a header, and returns the notice that says so.

    It must have a single column, whose first cell does not look like a header.
    """
    header = likely_header(rows)
    first, *rest = [len(cell.split()) for row in rows for cell in filled(row)] or [0]
    if wanted.given or len(filled(header)) > 1 or (first == 1 and max(rest, default=0) > 1):
        raise wanted.unclear(header, table)
    return Message(
        "{} has one column and no header {}, so its first row counts as text.",
        table,
        repr(wanted.usual[0]),
    )
