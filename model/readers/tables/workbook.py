"""Reads Excel's .xlsx files. Every cell is read as text."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain
from typing import Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from mpu_compat.messages import Message

from ... import report
from ...errors import ModelError, cause_of
from .columns import (
    HEADER_WITHIN,
    Cells,
    Header,
    Row,
    Wanted,
    check_headerless,
    filled,
    header_numbers,
    likely_header,
)

MAX_UNPACKED_BYTES = 256 << 20
_MAX_CELLS = 20_000_000
UNCALCULATED = "#NOT CALCULATED"  # a formula that was saved without its result


def as_text(value: Any, formula: Any) -> str:
    if value is None:
        return "" if formula is None else UNCALCULATED
    if isinstance(value, str):  # a character beyond 16 bits may be escaped as a surrogate pair
        text = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text.replace("\r\n", "\n")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def sheets(raw: bytes, name: str) -> dict[str, list[Cells]]:
    """Returns the rows of each visible sheet, by the sheet's title."""
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ModelError(
                    Message("{} unpacks to over {} MiB. Split it.", name, MAX_UNPACKED_BYTES >> 20)
                )
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            return {one.title: _rows(one, formulas[one.title], name) for one in visible}
    except ModelError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise ModelError(
            Message(
                "{} cannot be read as a workbook ({}). Open it in Excel, and save it as .xlsx "
                "without a password.",
                name,
                cause_of(error),
            )
        ) from None


def _rows(values: Any, formulas: Any, name: str) -> list[Cells]:
    values.reset_dimensions()  # some programs store wrong dimensions
    formulas.reset_dimensions()
    rows, count = [], 0
    for cells, sources in zip(values.iter_rows(), formulas.iter_rows(values_only=True)):
        if (count := count + 1 + len(cells)) > _MAX_CELLS:
            raise ModelError(Message("{} has more than {:,} cells. Split it.", name, _MAX_CELLS))
        results = (
            "" if cell.data_type == "str" and not cell.value else cell.value for cell in cells
        )
        rows.append(list(map(as_text, results, sources)))
    return rows


def header_with(book: dict[str, list[Cells]], wanted: Wanted) -> Cells:
    """Returns the first header that has a wanted column, and else no names."""
    for rows in book.values():
        if any(map(filled, rows)) and (number := _header_number(rows, wanted)):
            return [name.strip() for name in rows[number - 1]]
    return []


def sheets_without_header(book: dict[str, list[Cells]], wanted: Wanted) -> list[str]:
    used = (title for title, rows in book.items() if any(map(filled, rows)))
    return [title for title in used if not _header_number(book[title], wanted)]


def is_error(cell: str) -> bool:
    return cell == UNCALCULATED or cell in ERROR_CODES


def read(raw: bytes, name: str, wanted: Wanted) -> Iterator[Row]:
    return rows_of(sheets(raw, name), name, wanted)


def rows_of(book: dict[str, list[Cells]], name: str, wanted: Wanted) -> Iterator[Row]:
    """Yields the non-empty rows of the first sheet that has the wanted column."""
    used = {title: rows for title, rows in book.items() if any(map(filled, rows))}
    if not used:
        return
    headers = {title: _header_number(rows, wanted) for title, rows in used.items()}
    title = next(filter(headers.get, used), next(iter(used)))
    rows, above = used[title], headers[title]
    if others := [other for other in used if other != title and headers[other]]:
        report.notice(
            Message(
                "Reading the sheet {} of {}, and not {}.",
                repr(title),
                name,
                ", ".join(map(repr, others)),
            )
        )
    if not above:
        if len(used) > 1 or len({p for row in rows for p, c in enumerate(row) if c.strip()}) > 1:
            raise wanted.unclear(likely_header([*chain(*used.values())]), name)
        rows = [filled(row) for row in rows]
        report.notice(check_headerless(rows, wanted, name))
    header = Header(rows[above - 1] if above else [wanted.usual[0]], wanted, name)
    for number, cells in enumerate(rows[above:], above + 1):
        if filled(cells):
            yield header.row(Message("Row {} of {}", number, name), cells)


def _header_number(rows: list[Cells], wanted: Wanted) -> int:
    """Returns the header's 1-based row number, or 0 if there is no header.

    The widest candidate wins, because a title can also be a column name such as "Prompt".
    """
    start = next(number for number, row in enumerate(rows) if filled(row))
    numbers = header_numbers(rows[: start + HEADER_WITHIN], wanted)
    return max(numbers, key=lambda number: len(filled(rows[number - 1])), default=0)
