"""Telegram Desktop's result.json, for one chat or for a whole account."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from mpu_compat.messages import Message

from ..content import Account
from ..json_stream import JsonStream
from .dialogue import FORWARDS, MEDIA, SERVICE, Chat, Said

_PLAIN_TEXTS = ("public_channel", "private_channel", "saved_messages")
_SYSTEM_CHATS = ("verification_codes", "replies")
_SERVICE_ACCOUNT = 777000  # it sends login codes
_ESCAPE = re.compile(r"\\(?:\\|x([0-9A-Fa-f]{2}))")
_NESTED_BLOCKS = ("title", "text", "blocks", "items", "rows", "cells", "caption", "quote_caption")


def _with_valid_escapes(parts: Iterable[str]) -> Iterator[str]:
    """Some versions write a control character as \\xNN, which is not JSON."""
    held = ""
    for part in parts:
        text = held + part
        last = text.rfind("\\", -3)
        whole = len(text) if last < 0 else len(text[:last].rstrip("\\"))
        text, held = text[:whole], text[whole:]
        if "\\x" in text:
            text = _ESCAPE.sub(lambda found: f"\\u00{found[1]}" if found[1] else found[0], text)
        yield text
    yield held


def _inline_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_inline_text, value))
    if isinstance(value, dict):
        return _inline_text(value.get("text", value.get("source")))
    return value if isinstance(value, str) else ""


def _block_lines(block: Any) -> Iterator[str]:
    """Yields the lines of a rich message, whose blocks may hold lists, tables and quotes."""
    if isinstance(block, list):
        for inner in block:
            yield from _block_lines(inner)
    elif isinstance(block, dict):
        for key in _NESTED_BLOCKS:
            if key == "text":
                yield _inline_text(block.get(key))
            else:
                yield from _block_lines(block.get(key))


def _time_of(message: dict[str, Any]) -> float | None:
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        return float(message["date_unixtime"])
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(message["date"]).replace(tzinfo=UTC).timestamp()
    return None


class _Export:
    def __init__(self, stream: JsonStream, account: Account) -> None:
        self._stream, self._account = stream, account
        self._names: dict[str, str] = {}  # by id
        self._taken: set[str] = set()
        self._owner: str | None = None

    def _name(self, identity: object, name: object) -> str:
        """A deleted account has no name, and two people may share one."""
        identity = str(identity or name).removeprefix("user")
        if identity not in self._names:
            label = " ".join(str(name or "").split()) or f"user{identity}"
            self._names[identity] = f"{label} ({identity})" if label in self._taken else label
            self._taken.add(label)
        return self._names[identity]

    def chats(self) -> Iterator[Chat]:
        """Reads one object, which is a chat or holds lists of them."""
        stream = self._stream
        about: dict[str, Any] = {}
        for key in stream.keys():  # noqa: SIM118
            if key == "messages" and stream.peek() == "[":
                kind = about.get("type")
                if kind in _SYSTEM_CHATS or about.get("id") == _SERVICE_ACCOUNT:
                    self._account.left_out[SERVICE] += sum(1 for _ in stream.values())
                else:
                    yield Chat(self._messages(), kind in _PLAIN_TEXTS, owner=self._owner)
            elif key in ("chats", "left_chats") and stream.peek() == "{":
                yield from self.chats()
            elif key == "list" and stream.peek() == "[":
                for _ in stream.items():
                    yield from self.chats()
            elif key == "personal_information" and isinstance(person := stream.value(), dict):
                name = " ".join(str(person.get(part) or "") for part in ("first_name", "last_name"))
                self._owner = self._name(person.get("user_id"), name)
            elif key != "personal_information":
                about[key] = stream.value()

    def _messages(self) -> Iterator[Said]:
        left_out = self._account.left_out
        for message in self._stream.values():
            if not isinstance(message, dict) or message.get("type", "message") != "message":
                left_out[SERVICE] += 1
            elif "forwarded_from" in message:  # its value may be null
                left_out[FORWARDS] += 1
            elif "via_bot" in message:
                left_out[Message("messages written by bots")] += 1
            elif text := self._text_of(message):
                speaker = self._name(message.get("from_id"), message.get("from"))
                yield Said(speaker, text, _time_of(message))
            else:
                left_out[MEDIA] += 1

    @staticmethod
    def _text_of(message: dict[str, Any]) -> str:
        text = _inline_text(message.get("text"))
        text = text or "\n".join(filter(None, _block_lines(message.get("rich_message"))))
        return re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]", "", text).strip()


def read(parts: Iterable[str], name: str, account: Account) -> Iterator[Chat]:
    stream = JsonStream(_with_valid_escapes(parts), name)
    yield from _Export(stream, account).chats()
    stream.expect_end()
