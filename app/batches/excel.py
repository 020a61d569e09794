"""Writes a batch's results as an .xlsx file."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from model import report
from model.readers.tables import workbook
from mpu_compat.messages import Message

MAX_ROWS, MAX_CELL = 1 << 20, 32_767  # Excel's own limits
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _escaped(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _cut(text: str) -> str:
    return text.encode("utf-16-le")[: 2 * MAX_CELL].decode("utf-16-le", "ignore")


def as_in_a_cell(text: str) -> str:
    """Returns `text` as it would be read back from a cell, which Excel limits in length."""
    kept = _cut(escaped := _escaped(text))
    return text if kept == escaped else workbook.as_text(kept, None)


def write(rows: Iterable[Sequence[str | int]]) -> bytes:
    """Returns an .xlsx file of the rows, the first being the header. No text becomes a formula."""
    book = openpyxl.Workbook(write_only=True)
    sheet, cut = book.create_sheet("Results"), 0
    sheet.freeze_panes = "A2"

    def cell_of(value: str | int) -> Any:
        nonlocal cut
        if isinstance(value, int) and abs(value) < 10**15:  # Excel rounds longer numbers
            return value
        kept = _cut(text := _escaped(str(value)))
        cut += kept != text
        cell = WriteOnlyCell(sheet, kept)
        cell.data_type, cell.number_format = "s", "@"
        return cell if text else None

    for row in islice(rows, MAX_ROWS):
        sheet.append(list(map(cell_of, row)))
    if cut:
        report.notice(
            Message(
                "{:cell is|cells are} cut to Excel's limit of {:,} characters. "
                "A .jsonl or .csv file "
                "holds such texts whole.",
                cut,
                MAX_CELL,
            )
        )
    book.save(file := io.BytesIO())
    return file.getvalue()
