"""The text of errors and notices. It is in this package because its file readers raise some too."""

import string
from contextlib import suppress
from typing import Any, Self


class MessageFormatter(string.Formatter):
    """`str.format`, with plurals: `{:row|rows}` gives "1 row" or "2,000 rows"."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if "|" not in format_spec:
            return format(value, format_spec)
        noun = format_spec.split("|")[self.plural_form(value)]
        return f"{self.format_field(value, ',')} {noun}"

    def plural_form(self, count: int) -> int:
        return 0 if count == 1 else 1


class Message(str):
    """English text that keeps its template and its arguments, so that it can be translated.

    The template must be a literal, because translation looks it up exactly. An argument that is a
    Message is translated in its turn, and any other, such as a file's name, is left as it is.
    A template with no arguments is not formatted, so it may hold braces.
    """

    template: str
    arguments: tuple[object, ...]

    def __new__(cls, template: str, *arguments: object) -> Self:
        # Keeping an exception would keep its traceback alive, with every tensor in it.
        arguments = tuple(str(a) if isinstance(a, BaseException) else a for a in arguments)
        fill = MessageFormatter().format if "|" in template else str.format  # which is faster
        text = fill(template, *arguments) if arguments else template
        message = super().__new__(cls, text)
        message.template, message.arguments = template, arguments
        return message

    def __str__(self) -> str:
        """Returning the message itself lets `str(error)` keep the template."""
        return self

    def to_json(self) -> list[Any]:
        """Returns the template followed by the arguments, to store in a record."""
        return [self.template, *map(_argument_to_json, self.arguments)]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Message":
        template, *arguments = stored
        return cls(template, *(cls.from_json(a) if isinstance(a, list) else a for a in arguments))


def with_template(text: str, stored: Any) -> str:
    """Restores `text` as a Message from its `stored` template. If they differ, it stays plain."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if (message := Message.from_json(stored)) == text:
            return message
    return text


def as_message(text: str) -> Message:
    """Plain text becomes its own template."""
    return text if isinstance(text, Message) else Message(text)


def _argument_to_json(argument: object) -> Any:
    if isinstance(argument, Message):
        return argument.to_json()
    return argument if isinstance(argument, int | float) else str(argument)
