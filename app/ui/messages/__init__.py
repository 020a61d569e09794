"""The errors and notices of the other packages, as the page words them.

A message is written once, in English and for the command line. Its template is looked up exactly
in `ru.toml`, or in `en.toml`, which lists only those that the English page words differently.
A wording is filled in as by `str.format`, with two additions:

- `{!f}` turns the name of a flag or a setting into the label of its field.
- `{:токен|токена|токенов}` gives a number and the form of the noun that agrees with it.

A flag that stands in the wording itself also becomes its field's label.
"""

import re
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from mpu_compat.messages import Message, MessageFormatter, as_message

_FLAG = re.compile(r"(?<!\S)--[a-z-]+")
_RUSSIAN_SEPARATORS = str.maketrans({",": "\N{NO-BREAK SPACE}", ".": ","})


@cache
def catalogue(language: str) -> dict[str, str]:
    tables = tomllib.loads(Path(__file__).with_name(f"{language}.toml").read_text("utf-8"))
    return {key: value for table in tables.values() for key, value in table.items()}


class Translator(MessageFormatter):
    def __init__(self, language: str, label_of: Callable[[str], str]) -> None:
        self._language, self._label_of = language, label_of

    def translate(self, text: str) -> str:
        """Translates a message. One that the catalogue lacks keeps its English wording."""
        message = as_message(text)
        wording = catalogue(self._language).get(message.template, message.template)
        wording = _FLAG.sub(lambda flag: self._label_of(flag[0]), wording)
        if not message.arguments:
            return wording
        parts = (self.translate(a) if isinstance(a, Message) else a for a in message.arguments)
        return self.format(wording, *parts)

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return self._label_of(value) if conversion == "f" else value

    def format_field(self, value: Any, format_spec: str) -> str:
        text = super().format_field(value, format_spec)
        if self._language == "ru" and isinstance(value, int | float):
            return text.translate(_RUSSIAN_SEPARATORS)
        return text

    def plural_form(self, count: int) -> int:
        if self._language != "ru":
            return super().plural_form(count)
        if count % 100 in range(11, 15):
            return 2
        return {1: 0, 2: 1, 3: 1, 4: 1}.get(count % 10, 2)
