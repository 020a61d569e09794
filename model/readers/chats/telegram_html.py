"""Telegram Desktop's messages.html, messages2.html and so on."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain

from ..books.markup import Attributes, Markup
from ..content import Account
from ..sources import cut_short
from .dialogue import FORWARDS, MEDIA, SERVICE, Chat, Said

_TIME = re.compile(r"\d\d\.\d\d\.\d{4} \d\d:\d\d:\d\d")
_BLOCKS = ("p", "div", "li", "blockquote", "pre")
_EDGE = "\0"  # of a block: it is a line break, unless the text has one there already
_EDGES = re.compile(rf"[\n{_EDGE}]+")


def _time_of(title: str) -> float | None:
    try:
        found = _TIME.match(title)
        time = datetime.strptime(found[0] if found else "", "%d.%m.%Y %H:%M:%S")
    except ValueError:
        return None
    return time.replace(tzinfo=UTC).timestamp()


class _Page(Markup):
    def __init__(self, account: Account, speaker: str) -> None:
        """A message of the class `joined` names nobody, and has the last one's `speaker`."""
        super().__init__()
        self.messages: list[Said] = []
        self.title, self.speaker, self._left_out = "", speaker, account.left_out
        self._classes: list[list[str]] = []  # of each open element
        self._field: tuple[str, int] | None = None  # the one being read, and its depth
        self._parts: list[str] = []
        self._text, self._is_forward = "", False
        self._time: float | None = None

    def start(self, tag: str, attributes: Attributes) -> None:
        classes = attributes.get("class", "").split()
        in_body = self._classes[-1:] == [["body"]] and "default" in chain(*self._classes[-2:])
        self._classes.append(classes)
        if self._field:
            self._parts.append("\n" if tag == "br" else _EDGE * (tag in _BLOCKS))
        elif "message" in classes:
            self._text, self._is_forward = "", False
            is_date = attributes.get("id", "").startswith("message-")
            self._left_out.update([SERVICE] * ("service" in classes and not is_date))
        elif "forwarded" in classes:
            self._is_forward = True
        elif in_body and "date" in classes:
            self._time = _time_of(attributes.get("title", ""))
        elif in_body and classes[:1] in (["text"], ["from_name"], ["rich_message"]):
            self._field, self._parts = (classes[0], len(self.open)), []
        elif classes == ["text", "bold"] and not self.title:
            self._field, self._parts = ("title", len(self.open)), []

    def data(self, text: str) -> None:
        if self._field:
            self._parts.append(text.replace("\n", ""))  # the text's own line breaks are <br>

    def end(self, tag: str) -> None:
        classes = self._classes.pop()
        if self._field and self._field[1] == len(self.open):
            field, self._field = self._field[0], None
            text = _EDGES.sub(lambda run: run[0].replace(_EDGE, "") or "\n", "".join(self._parts))
            text = text.strip()
            if field == "title":
                self.title = text
            elif field == "from_name":
                self.speaker = " ".join(text.partition(" via @")[0].split())
            else:
                self._text = text
        elif self._field:
            self._parts.append(_EDGE * (tag in _BLOCKS))
        elif "message" in classes and "default" in classes:
            if self._text and not self._is_forward:
                self.messages.append(Said(self.speaker, self._text, self._time))
            else:
                self._left_out[FORWARDS if self._is_forward else MEDIA] += 1


def _pages(pages: Iterable[tuple[str, str]], account: Account) -> Iterator[_Page]:
    speaker = ""
    for name, markup in pages:
        page = _Page(account, speaker)
        page.parse(markup, name)
        if not page.was_closed:
            raise cut_short(name)
        speaker = page.speaker
        yield page


def read(pages: Iterable[tuple[str, str]], account: Account) -> Iterator[Chat]:
    """`pages` are the name and the markup of each page of one chat, in order."""
    parsed = _pages(pages, account)
    first = next(parsed)
    messages = (message for page in chain([first], parsed) for message in page.messages)
    yield Chat(messages, title=" ".join(first.title.split()))
