"""JSON lines, or one JSON list. Each row is a text, or an object whose keys are the columns."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain

from mpu_compat.messages import Message

from ...errors import ModelError
from .columns import MAX_ROW_CHARACTERS, Row, Wanted, filled


def _parsed(text: str) -> object:
    try:
        return json.loads(text, parse_constant=lambda nan: None)
    except (ValueError, RecursionError):
        return None


def looks_like_one(lines: list[str], wanted: Wanted) -> bool:
    first = _parsed(next(filter(str.strip, lines), ""))
    return isinstance(first, dict) and bool(wanted.named_in(list(first)))


def _values(lines: Iterable[str], name: str) -> Iterator[tuple[str, object]]:
    """Yields each JSON value with its location. A top-level list is read into memory whole."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in numbered:
        if not line.lstrip().startswith("["):
            yield Message("Line {} of {}", number, name), _parsed(line)
            continue
        whole = io.StringIO()
        for _, part in chain([(number, line)], numbered):
            whole.write(part)
            if whole.tell() > MAX_ROW_CHARACTERS:
                raise ModelError(
                    Message("{} is too long for one JSON list. Save it as JSON lines.", name)
                )
        rows = _parsed(whole.getvalue())
        if not isinstance(rows, list):
            yield Message("Line {} of {}", number, name), None
        else:
            yield from ((Message("Item {} of {}", n, name), row) for n, row in enumerate(rows, 1))


def read(lines: Iterable[str], name: str, wanted: Wanted) -> Iterator[Row]:
    only_key: list[str] | None = None  # the first row's key if it has exactly one, else empty
    for where, value in _values(lines, name):
        if isinstance(value, dict):
            keys = list(value)
            if only_key is None and keys:
                only_key = keys if len(keys) == 1 and not wanted.given else []
            places = wanted.places(keys, where) if keys and keys != only_key else range(len(keys))
            cells = [value.pop(keys[place], None) for place in places]
            others = value
        elif isinstance(value, str):
            cells, others = [value], {}
        else:
            example = f'{{"{wanted.usual[0]}": "…"}}'
            raise ModelError(
                Message("{} is not a JSON object. Write one {} on each line.", where, example)
            )
        if any(type(cell) not in (str, int, type(None)) for cell in cells):
            raise ModelError(
                Message(
                    "{} has no plain text in that column. Give another as {}, or write each "
                    "example, such as a conversation, out as one text.",
                    where,
                    wanted.flag,
                )
            )
        text = "\n".join(filled(str(cell) for cell in cells if cell is not None))
        try:
            json.dumps([text, others], ensure_ascii=False).encode("utf-8")
        except UnicodeEncodeError:
            raise ModelError(
                Message("{} holds half of a character. Mend or remove it.", where)
            ) from None
        yield Row(where, text.replace("\r\n", "\n"), others)
