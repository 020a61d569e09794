"""FictionBook 2: the bodies of the book, without its description, its notes or its pictures."""

import re

from mpu_compat.messages import Message

from ..content import Account
from ..sources import cut_short
from .markup import Attributes, Markup
from .paragraphs import LINE, Paragraphs

_LINES = {"v", "tr"}
_PARAGRAPHS = {"p", "subtitle", "text-author", "date", "stanza", "table", "empty-line", "section"}
_OTHER_TAGS = {
    *("fictionbook", "body", "title", "epigraph", "annotation", "cite", "poem", "image", "td"),
    *("th", "a", "strong", "emphasis", "style", "strikethrough", "sub", "sup", "code"),
    *("b", "i", "u", "em", "br", "span", "div", "font"),  # HTML's, which converters leave in
}
_NOTE_MARK = re.compile(r"[\[{]\d+[]}]")
_SIDE_BODIES = {"notes", "comments", "footnotes", "info", "примечания", "комментарии"}


class _Book(Markup):
    CDATA_CONTENT_ELEMENTS = ()  # type: ignore[misc]  # FB2's <style> is an inline element

    def __init__(self, account: Account) -> None:
        super().__init__()
        self.paragraphs, self._account = Paragraphs(), account
        self._bodies, self._in_book, self._in_note_mark = 0, False, False

    def start(self, tag: str, attributes: Attributes) -> None:
        if tag == "body":
            self._bodies += 1
            self._in_book = (
                self._bodies == 1 or attributes.get("name", "").lower() not in _SIDE_BODIES
            )
            if not self._in_book:
                self._account.left_out[Message("sections of notes")] += 1
        elif tag == "binary":
            self._account.left_out[Message("pictures")] += 1
        elif tag == "a":
            self._in_note_mark = attributes.get("type") == "note" or any(
                name.endswith("href") and value.startswith(("#n_", "#note", "#FbAutId"))
                for name, value in attributes.items()
            )
        elif tag == "br":
            self.paragraphs.line_break()
        elif tag not in _LINES | _PARAGRAPHS | _OTHER_TAGS:  # such as an editor's <sic>
            self.data(self.get_starttag_text() or "")
        self._break_at(tag)

    def data(self, text: str) -> None:
        is_mark = self._in_note_mark and len(text) < 12  # an unclosed mark must not hide text
        is_mark |= self.is_open("a") and bool(_NOTE_MARK.fullmatch(text))
        if not self._in_book or is_mark or self.open[-1:] == ["binary"]:
            return
        if self.open[-1:] == ["code"]:
            self.paragraphs.add_exactly(text)
        else:
            self.paragraphs.add(text)

    def end(self, tag: str) -> None:
        self._in_note_mark &= tag != "a"
        self._break_at(tag)

    def _break_at(self, tag: str) -> None:
        if tag in ("td", "th"):
            self.paragraphs.gap("\t")
        elif tag in _LINES:
            self.paragraphs.end(LINE)
        elif tag in _PARAGRAPHS and not (self.is_open("td") or self.is_open("th")):
            self.paragraphs.end()
        elif tag in _PARAGRAPHS:
            self.paragraphs.gap(" ")


def read(markup: str, name: str, account: Account) -> str:
    book = _Book(account)
    book.parse(markup, name)
    if not book.was_closed:
        raise cut_short(name)
    return book.paragraphs.text()
