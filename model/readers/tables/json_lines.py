"""JSON lines, or one JSON list. Each row is a text, or an object whose keys are the columns."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain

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


def read(lines: Iterable[str], name: str, wanted: Wanted) -> Iterator[Row]:
    only_key: list[str] | None = None  # of the first row, if it has no other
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
            raise ModelError(f"{where} is not a JSON object. Write one {example} on each line.")
        if any(type(cell) not in (str, int, type(None)) for cell in cells):
            raise ModelError(
                f"{where} has no plain text in that column. Give another as {wanted.flag}, or "
                "write each example, such as a conversation, out as one text."
            )
        text = "\n".join(filled(str(cell) for cell in cells if cell is not None))
        try:
            json.dumps([text, others], ensure_ascii=False).encode("utf-8")
        except UnicodeEncodeError:
            raise ModelError(f"{where} holds half of a character. Mend or remove it.") from None
        yield Row(where, text.replace("\r\n", "\n"), others)
