"""Data sets as JSON, CSV, Excel or Parquet. Each row is a text or a conversation."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from mpu_compat.messages import Message

from ..errors import ModelError, cause_of
from . import conversations
from .content import Account, Document
from .json_stream import JsonStream
from .sources import Source, damaged
from .tables import delimited, json_lines
from .tables.columns import HEADER_WITHIN, Row, Wanted, column_key

_TEXT_NAMES, _FLAG = ("text", "текст", "content"), "--text-column"
_MAIN_COLUMNS = Wanted((), (*conversations.DIALOGUES, *conversations.ANSWERS), _FLAG)
_KNOWN_KEYS = {*_TEXT_NAMES, *conversations.DIALOGUES, *conversations.ANSWERS}
_PARQUET_ROWS = 256  # at a time


def looks_like_json_rows(head: str, has_json_ending: bool = False) -> bool:
    """Without the ending, only rows with known columns count, since prose can start with "["."""
    if not re.match(
        r'\s*(\[\s*)*\{\s*"|\s*\[\s*"' if has_json_ending else r'\s*(\[\s*)?\{\s*"', head
    ):
        return False
    if has_json_ending and head.lstrip().startswith("["):
        return True
    with suppress(ModelError):
        first = next(json_lines.values([head], ""))[1]
        keys = {column_key(key) for key in first} if isinstance(first, dict) else set()
        if keys & _KNOWN_KEYS or not has_json_ending:
            return bool(keys & _KNOWN_KEYS)
        stream = JsonStream([head], "")
        stream.value()
        return bool(stream.peek() or keys & {*json_lines.LIST_KEYS})
    return has_json_ending  # a first row that is longer than the head


def _rows_in(value: Any) -> list[Any]:
    """Returns the value itself, unless it is a table stored by column, as pandas writes one."""
    if not isinstance(value, dict) or {*map(column_key, value)} & {*conversations.DIALOGUES}:
        return [value]
    columns = [
        [*column.values()] if isinstance(column, dict) and "".join(column).isdigit() else column
        for column in value.values()
    ]
    if not all(isinstance(column, list) for column in columns) or len({*map(len, columns)}) != 1:
        return [value]
    if not columns[0] or any(isinstance(cell, dict | list) for cell in chain(*columns)):
        return [value]
    return [dict(zip(value, cells)) for cells in zip(*columns)]


@dataclass
class Rows:
    """Reads one file. Columns that the user names are always read as plain text."""

    name: str
    account: Account
    text_columns: Sequence[str]
    prefers_text: bool  # to a conversation, if a row has both
    _unused: dict[str, None] = field(default_factory=dict)  # column names, in order

    @property
    def _wanted(self) -> Wanted:
        return Wanted(self.text_columns, _TEXT_NAMES, _FLAG)

    def _main_column(self, names: Iterable[str]) -> str | None:
        names = list(names)
        if self.text_columns or (self.prefers_text and self._wanted.named_in(names)):
            return None
        return conversations.main_column(names)

    def _conversation(self, where: str, row: dict[str, Any]) -> Iterator[Document]:
        if conversation := conversations.read(where, row, self.account, self._unused):
            json_lines.check_characters(conversation.as_messages(), where)
            yield conversation

    def note_unused_columns(self) -> None:
        """Call it after the last row."""
        if names := ", ".join(name[:40] for name in islice(self._unused, 20)):
            self.account.note(Message("These columns of {} are not used: {}.", self.name, names))

    def _text(self, row: Row) -> Iterator[Document]:
        if row.text.strip():
            yield [row.text]
        else:
            self.account.left_out[Message("rows without text")] += 1

    def of_json(self, parts: Iterable[str]) -> Iterator[Document]:
        if self.text_columns or self.prefers_text:
            return self._of_values(json_lines.values(parts, self.name))
        return self._of_values(json_lines.values(parts, self.name, conversations.is_message))

    def _of_values(self, values: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        values = ((where, row) for where, value in values for row in _rows_in(value))
        first = list(islice(values, 2))
        texts = json_lines.Texts(self._wanted, [value for _, value in first])
        for where, value in chain(first, values):
            if isinstance(value, list) and value and all(map(conversations.is_turn, value)):
                value = {"messages": value}
            if isinstance(value, dict) and self._is_conversation(value):
                yield from self._conversation(where, value)
            else:
                yield from self._text(texts.row(where, value))
        texts.check_columns(self.name)

    def _is_conversation(self, row: dict[str, Any]) -> bool:
        """In Parquet, and in a file of mixed rows, the columns of the other kind are null."""
        column = self._main_column(row)
        has_text = any(row[[*row][place]] for place in self._wanted.named_in([*row]))
        return column is not None and (row[column] is not None or not has_text)

    def _of_table(self, rows: Iterable[Row], column: str | None) -> Iterator[Document]:
        for row in rows:
            if column:
                yield from self._conversation(row.where, row.others | {column: row.text})
            else:
                yield from self._text(row)

    def _wanted_for(self, column: str | None) -> Wanted:
        return Wanted([column], _TEXT_NAMES, _FLAG) if column else self._wanted

    def of_csv(self, lines: Iterator[str]) -> Iterator[Document]:
        first = list(islice(lines, HEADER_WITHIN))
        column = self._main_column(delimited.header_with(first, _MAIN_COLUMNS))
        rows = delimited.read(chain(first, lines), self.name, self._wanted_for(column))
        return self._of_table(rows, column)

    def of_workbook(self, raw: bytes) -> Iterator[Document]:
        from .tables import workbook

        sheets = workbook.sheets(raw, self.name)
        column = self._main_column(workbook.header_with(sheets, _MAIN_COLUMNS))
        wanted = self._wanted_for(column)
        for row in workbook.rows_of(sheets, self.name, wanted):
            read = (
                v for name, v in row.others.items() if column_key(name) in conversations.COLUMNS
            )
            if column and any(map(workbook.is_error, (row.text, *read))):
                self.account.left_out[Message("rows with a formula's error")] += 1
            else:
                yield from self._of_table([row], column)
        if workbook.header_with(sheets, wanted):
            for title in workbook.sheets_without_header(sheets, wanted):
                self.account.note(
                    Message(
                        "The sheet {} of {} lacks the header, and is left out.",
                        repr(title),
                        self.name,
                    )
                )

    def of_parquet(self, source: Source) -> Iterator[Document]:
        rows = enumerate(self._parquet_rows(source), 1)
        return self._of_values((Message("Row {} of {}", n, self.name), row) for n, row in rows)

    def _parquet_rows(self, source: Source) -> Iterator[dict[str, Any]]:
        from arro3.io import read_parquet

        with io.BytesIO(source.whole()) if source.is_packed else source.open() as file:
            try:
                for batch in read_parquet(file, batch_size=_PARQUET_ROWS):
                    names = batch.schema.names
                    cells = (self._parquet_cells(batch, name) for name in names)
                    yield from (dict(zip(names, row)) for row in zip(*cells))
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:  # a panic in the library is not an Exception
                raise damaged(self.name, cause_of(error)) from None

    def _parquet_cells(self, batch: Any, name: str) -> list[Any]:
        """Columns that are never read, such as pictures and dates, are not converted."""
        known = {*_KNOWN_KEYS, *conversations.COLUMNS, *map(column_key, self.text_columns)}
        is_read = column_key(name) in known or batch.num_columns == 1
        return batch.column(name).to_pylist() if is_read else [None] * batch.num_rows
