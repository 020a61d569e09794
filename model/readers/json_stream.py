"""Walks through JSON of any size, parsing only one row or message of it at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mpu_compat.messages import Message

from ..errors import ModelError

MAX_VALUE_CHARACTERS = 64 << 20
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_constant=lambda nan: None)  # pandas writes NaN for a gap
_LONGEST_TOKEN = 16  # a fault this near the end of the buffer may be only a token cut in two


class InvalidJson(ModelError):
    pass


class JsonStream:
    """`keys` and `items` stop before each inner value, which the caller must then read."""

    def __init__(self, parts: Iterable[str], name: str) -> None:
        self._parts, self._name = iter(parts), name
        self._buffer, self._position = "", 0
        self._line, self._counted = 1, 0  # the line at that position of the buffer

    @property
    def line(self) -> int:
        self._line += self._buffer.count("\n", self._counted, self._position)
        self._counted = self._position
        return self._line

    def _read_more(self) -> bool:
        """At least doubles what is left to parse, so that a long value takes linear time."""
        line, rest = self.line, self._buffer[self._position :]
        if len(rest) > MAX_VALUE_CHARACTERS:
            where = Message("Line {} of {}", line, self._name)
            raise ModelError(
                Message(
                    "{} is longer than {:,} characters. Shorten it.", where, MAX_VALUE_CHARACTERS
                )
            )
        parts, added = [rest], 0
        while added <= len(rest) and (part := next(self._parts, None)) is not None:
            parts.append(part)
            added += len(part)
        self._buffer, self._position, self._counted = "".join(parts), 0, 0
        return added > 0

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_cut = (
                    error.pos > len(self._buffer) - _LONGEST_TOKEN or "Unterminated" in error.msg
                )
                if not (is_cut and self._read_more()):
                    raise self.invalid() from None
            except (ValueError, RecursionError):  # a number or a nesting past Python's limits
                raise self.invalid() from None
            else:
                length = end - self._position
                may_go_on = type(value) in (int, float) and end > len(self._buffer) - 3
                if not (may_go_on and self._read_more()):
                    self._position += length
                    return value

    def _take(self, allowed: str) -> str:
        if not (character := self.peek()) or character not in allowed:
            raise self.invalid()
        self._position += 1
        return character

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take(f",{closing}") == ",":
            yield

    def items(self) -> Iterator[None]:
        return self._entries("[", "]")

    def values(self) -> Iterator[Any]:
        """Yields the values of a list."""
        return (self.value() for _ in self.items())

    def keys(self) -> Iterator[str]:
        for _ in self._entries("{", "}"):
            key = str(self.value())
            self._take(":")
            yield key

    def expect_end(self) -> None:
        if self.peek():
            raise self.invalid()

    def invalid(self) -> ModelError:
        return InvalidJson(
            Message(
                "{} is cut short or is not valid JSON, from line {} on. Export or download it "
                "again.",
                self._name,
                self.line,
            )
        )
