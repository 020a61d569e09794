"""The text of a web page or of an EPUB's chapter, without navigation, notes or deleted text."""

import re

from mpu_compat.messages import Message

from ..content import Account
from .markup import Attributes, Markup
from .paragraphs import LINE, PARAGRAPH, Paragraphs

_BREAKS = {
    **dict.fromkeys(("div", "li", "tr", "dt", "dd", "caption", "figcaption", "summary"), LINE),
    **dict.fromkeys(("p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre"), PARAGRAPH),
    **dict.fromkeys(("table", "ul", "ol", "dl", "hr", "section", "article", "body"), PARAGRAPH),
    **dict.fromkeys(
        ("header", "footer", "aside", "figure", "main", "center", "details"), PARAGRAPH
    ),
}
_NOT_TEXT = {
    *("title", "script", "style", "template", "noscript", "svg", "select", "button", "textarea"),
    *("iframe", "object", "audio", "video", "rt", "rp", "annotation", "annotation-xml"),
}
_NAVIGATION, _NOTES, _HIDDEN = Message("navigation"), Message("notes"), Message("hidden text")
_ROLES = {  # EPUB's types, ARIA's roles without "doc-", and the classes that Gutenberg uses
    **dict.fromkeys(("toc", "landmarks", "page-list", "navigation", "banner"), _NAVIGATION),
    **dict.fromkeys(("contentinfo", "search"), _NAVIGATION),
    **dict.fromkeys(
        ("footnote", "footnotes", "endnote", "endnotes", "rearnote", "rearnotes"), _NOTES
    ),
    **dict.fromkeys(("noteref", "backlink", "pagebreak"), ""),
}
_MARK_CLASSES = {"pagenum", "lnum", "linenum", "fnanchor", "footnote-ref", "mw-editsection"}
_LINE_CLASSES = re.compile(r"(?i)\b(v|line|verse-?line|i\d+)\b")
_INVISIBLE_STYLE = re.compile(r"(?i)display:\s*none")
_PREFORMATTED_STYLE = re.compile(r"(?i)white-space:\s*pre")
_LONGEST_VERSE_LINE = 100  # characters; a longer <div> is a paragraph


def _why_left_out(tag: str, attributes: Attributes) -> str | None:
    """Returns the kind to report, "" for what is not worth reporting, or None to keep the text."""
    if tag in _NOT_TEXT or _MARK_CLASSES.intersection(attributes.get("class", "").split()):
        return ""
    if tag == "div" and attributes.get("title") in ("header", "footer"):  # LibreOffice's
        return ""
    if tag == "del":
        return Message("deleted text")
    if "footnotes" in attributes.get("class", "").split():
        return _NOTES
    if tag == "nav":
        return _NAVIGATION
    roles = f"{attributes.get('epub:type', '')} {attributes.get('role', '')}".replace("doc-", "")
    for role in roles.split():
        if role in _ROLES:
            return _ROLES[role]
    is_hidden = "hidden" in attributes or _INVISIBLE_STYLE.search(attributes.get("style", ""))
    return _HIDDEN if is_hidden and tag not in ("body", "html", "input", "img") else None


class Page(Markup):
    def __init__(self, account: Account) -> None:
        super().__init__()
        self.paragraphs, self._account = Paragraphs(), account
        self._left_out_at = 0  # the depth of the element that is being left out
        self._breaks: list[int] = []  # that each open element ends with
        self._preformatted_at = 0  # the depth of the outermost element that keeps its lines
        self._line_length = 0
        self.linked_characters = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _BREAKS and self.open[-1:] == ["p"]:  # HTML lets these end tags be left out
            self.close_element("p")
        if tag in ("li", "td", "tr", "dt", "dd", "option") and self.open[-1:] == [tag]:
            self.close_element(tag)
        if tag == "body":
            self.close_element("head")
        super().handle_starttag(tag, attrs)

    def start(self, tag: str, attributes: Attributes) -> None:
        kind = _BREAKS.get(tag, 0)
        classes = attributes.get("class", "")
        if tag == "p" and _LINE_CLASSES.search(classes):
            kind = LINE
        elif tag == "div" and re.search(r"stanza|linegroup|poem", classes):
            kind = PARAGRAPH
        elif tag == "span" and re.fullmatch(r"i\d+", classes):
            kind = LINE
        self._breaks.append(kind)
        if tag == "pre" or (kind and _PREFORMATTED_STYLE.search(attributes.get("style", ""))):
            self._preformatted_at = self._preformatted_at or len(self.open)
        if self._left_out_at:
            return
        if (why := _why_left_out(tag, attributes)) is not None:
            self._left_out_at = len(self.open)
            self._account.left_out.update([why] if why else [])
        elif tag == "br":
            self.paragraphs.line_break()
        elif tag == "img":
            self._account.left_out[Message("pictures")] += 1
        elif kind == LINE and tag == "span":
            pass  # a <br> usually ends the line before it, and one break is enough
        else:
            self._break(tag, kind)

    def data(self, text: str) -> None:
        if self._left_out_at:
            return
        self._line_length += len(text.strip())
        self.linked_characters += len(text.strip()) * self.is_open("a")
        if self._preformatted_at:
            self.paragraphs.add_exactly(text)
        else:
            self.paragraphs.add(text)

    def end(self, tag: str) -> None:
        kind = self._breaks.pop()
        if self._preformatted_at == len(self.open):
            self._preformatted_at = 0
        if not self._left_out_at:
            is_long = tag == "div" and self._line_length > _LONGEST_VERSE_LINE
            self._break(tag, PARAGRAPH if is_long else kind)
        elif self._left_out_at == len(self.open):
            self._left_out_at = 0

    def _break(self, tag: str, kind: int) -> None:
        if tag in ("td", "th"):
            self.paragraphs.gap("\t")
        elif kind:
            self.paragraphs.end(kind)
            self._line_length = 0


def parse(markup: str, name: str, account: Account) -> Page:
    page = Page(account)
    page.parse(re.sub(r"(?is)<!doctype[^[>]{0,500}\[.*?\]\s*>", "", markup, count=1), name)
    return page


def read(markup: str, name: str, account: Account) -> str:
    """HTML may leave its end tags out, so a page without them gets a note and not an error."""
    if re.search(r"(?i)<html", markup[:4096]) and not re.search(r"(?i)</(html|body)", markup):
        account.note(Message("{} has no end tag, so it may be cut short. Check its end.", name))
    return parse(markup, name, account).paragraphs.text()
