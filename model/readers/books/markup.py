"""A forgiving parser for HTML and for the XML of e-books, and the decoding of both.

Strict XML parsers refuse many real books, and their recovery modes drop text in silence. This one
keeps a bare ampersand, knows HTML's entities, and never fetches or expands any other.
"""

import codecs
import re
from collections import Counter
from contextlib import suppress
from html.parser import HTMLParser

from mpu_compat.messages import Message

from ..content import Account
from ..encodings import decode
from ..sources import damaged

Attributes = dict[str, str]
_DECLARED = re.compile(rb"""(?i)<(?:\?xml|meta)[^>]{0,200}?(?:encoding|charset)=["']?([\w-]+)""")
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "wbr"}
_MAX_DEPTH = 2000


def decode_markup(raw: bytes, name: str, encoding: str | None, account: Account) -> str:
    """Declarations are often false, so valid UTF-8 is taken as such whatever is declared."""
    if b"\0" not in raw[:1000]:
        try:
            raw.decode("utf-8")
            encoding = "utf-8"
        except UnicodeDecodeError:
            encoding = encoding or _declared(raw)
    text = decode(raw, name, encoding, account)
    if "<!ENTITY" in text[: 1 << 16]:
        account.note(Message("{} defines entities of its own, which are not expanded.", name))
    return text


def _declared(raw: bytes) -> str | None:
    with suppress(LookupError):
        if found := _DECLARED.search(raw[:4096]):
            name = codecs.lookup(found[1].decode()).name
            if not name.startswith(("utf", "ascii")):
                return "cp1252" if name == "iso8859-1" else name  # as browsers read it
    return None


class Markup(HTMLParser):
    """Calls `start`, `data` and `end`. Every element that starts also ends, innermost first."""

    # Later Pythons would take all that is in an FB2 <title> for text.
    RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]

    def __init__(self) -> None:
        super().__init__()
        self.open: list[str] = []
        self._counts: Counter[str] = Counter()
        self.was_closed = False  # whether the outermost element had its end tag

    def parse(self, text: str, name: str) -> None:
        try:
            self.feed(text)
            if self.rawdata.lstrip().startswith("<") and len(self.rawdata) > 200:
                raise AssertionError(self.rawdata[:40])  # an unclosed tag would swallow the rest
            self.close()
        except (AssertionError, ValueError) as error:
            raise damaged(name, str(error)) from None
        while self.open:
            self._pop()

    def start(self, tag: str, attributes: Attributes) -> None:
        """`open` ends with this element."""

    def data(self, text: str) -> None:
        """Receives the text between tags, with its entities resolved."""

    def end(self, tag: str) -> None:
        """`open` still ends with this element."""

    def is_open(self, tag: str) -> bool:
        return self._counts[tag] > 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._push(tag, attrs)
        if self.open[-1] in _VOID:
            self._pop()

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._push(tag, attrs)
        self._pop()

    def handle_endtag(self, tag: str) -> None:
        self.close_element(tag.rpartition(":")[2])

    def close_element(self, tag: str) -> None:
        if self.is_open(tag):
            while self._pop() != tag:
                pass
            self.was_closed = not self.open

    def handle_data(self, data: str) -> None:
        self.data(data)

    def unknown_decl(self, data: str) -> None:
        if data.startswith("CDATA["):
            self.data(data.removeprefix("CDATA["))

    def _push(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        tag = tag.rpartition(":")[2]
        if len(self.open) == _MAX_DEPTH:  # old pages leave thousands of <font> tags open
            self._pop()
        self.open.append(tag)
        self._counts[tag] += 1
        self.start(tag, {name: value or "" for name, value in attributes})

    def _pop(self) -> str:
        self.end(self.open[-1])
        self._counts[self.open[-1]] -= 1
        return self.open.pop()
