"""JSON lines, or one JSON list. Each row is a text, or an object whose keys are the columns."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from mpu_compat.messages import Message

from ...errors import ModelError
from ..json_stream import InvalidJson, JsonStream
from .columns import Row, Wanted, filled

LIST_KEYS = ("data", "rows", "train", "examples")  # under which one object may hold all the rows


def _parsed(text: str) -> object:
    try:
        return json.loads(text, parse_constant=lambda nan: None)
    except (ValueError, RecursionError):
        return None


def looks_like_one(lines: list[str], wanted: Wanted) -> bool:
    first = _parsed(next(filter(str.strip, lines), ""))
    return isinstance(first, dict) and bool(wanted.named_in(list(first)))


def _wrapped_rows(value: Any) -> list[Any]:
    lists = (value.get(key) for key in LIST_KEYS) if isinstance(value, dict) else ()
    return next((rows for rows in lists if isinstance(rows, list) and rows), [])


def values(
    parts: Iterable[str], name: str, is_part_of_a_row: Callable[[Any], bool] = lambda item: False
) -> Iterator[tuple[str, Any]]:
    """Yields each row with its location. A line that is not JSON gives None, and is the last."""
    stream, is_first = JsonStream(parts, name), True
    while opening := stream.peek():
        where = Message("Line {} of {}", stream.line, name)
        rows: Iterator[Any]
        if opening == "[":
            rows = stream.values()
        else:
            try:
                value = stream.value()
            except InvalidJson:
                yield where, None
                return
            is_only = is_first and not stream.peek()
            rows = iter(_wrapped_rows(value) if is_only else ())
        first, is_first = list(islice(rows, 1)), False
        if first and is_part_of_a_row(first[0]):
            yield where, [*first, *rows]
        elif first or opening == "[":
            for number, row in enumerate(chain(first, rows), 1):
                yield Message("Item {} of {}", number, name), row
        else:
            yield where, value


def check_characters(value: object, where: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode("utf-8")
    except UnicodeEncodeError:
        raise ModelError(
            Message(
                "{} contains a broken Unicode character, often half of an emoji. Fix or delete it.",
                where,
            )
        ) from None


class Texts:
    """Takes the wanted columns from each row. If rows have only one key, it may have any name."""

    def __init__(self, wanted: Wanted, first_rows: Sequence[Any]) -> None:
        self._wanted = wanted
        self._keys_seen: dict[str, None] = {}
        objects = [row for row in first_rows if isinstance(row, dict) and row]
        keys = {key for row in objects for key in row}
        holds_texts = not any(isinstance(v, int) for row in objects for v in row.values())
        self._only_key = [*keys] if len(keys) == 1 and holds_texts and not wanted.given else []

    def _places(self, keys: list[str], where: str) -> Sequence[int]:
        wanted = self._wanted
        if not keys or keys == self._only_key:
            return range(len(keys))
        if wanted.given[1:]:  # a row may lack some of several columns, such as Alpaca's input
            present = [n for n in wanted.given if Wanted([n], (), "").named_in(keys)]
            self._keys_seen.update(
                dict.fromkeys(keys[:100] if len(self._keys_seen) < 100 else present)
            )
            wanted = Wanted(present or wanted.given, wanted.usual, wanted.flag)
        return wanted.places(keys, where)

    def check_columns(self, name: str) -> None:
        """Call it after the last row. A column that no row had is probably misspelt."""
        if self._keys_seen:
            self._wanted.places([*self._keys_seen], name)

    def row(self, where: str, value: Any) -> Row:
        if isinstance(value, dict):
            keys = list(value)
            cells = [value.pop(keys[place], None) for place in self._places(keys, where)]
            others = value
        elif isinstance(value, str):
            cells, others = [value], {}
        else:
            example = f'{{"{self._wanted.usual[0]}": "…"}}'
            raise ModelError(
                Message(
                    "{} is not a JSON object, or is cut short. Write one {} on each line.",
                    where,
                    example,
                )
            )
        if any(type(cell) not in (str, int, type(None)) for cell in cells):
            raise ModelError(
                Message(
                    "{} has no plain text in that column. Give another as {}.",
                    where,
                    self._wanted.flag,
                )
            )
        text = "\n".join(filled(str(cell) for cell in cells if cell is not None))
        check_characters([text, others], where)
        return Row(where, text.replace("\r\n", "\n"), others)


def read(lines: Iterable[str], name: str, wanted: Wanted) -> Iterator[Row]:
    rows = values(lines, name)
    first = list(islice(rows, 2))
    texts = Texts(wanted, [value for _, value in first])
    yield from (texts.row(where, value) for where, value in chain(first, rows))
    texts.check_columns(name)
