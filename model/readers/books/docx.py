"""Word's DOCX, transitional or strict: the text as it reads with all changes accepted."""

import re
from xml.parsers import expat

from mpu_compat.messages import Message

from ..content import Account
from ..sources import Source, damaged
from .paragraphs import LINE, Paragraphs

_DELETED = Message("deleted text")
_LEFT_OUT = {  # an empty label means that no notice is given
    "del": _DELETED,
    "moveFrom": "",  # it is also where it has moved to
    "Fallback": "",  # it repeats a text box for older programs
    "rt": "",  # the pronunciation above a character
    "pPrChange": "",
    "rPrChange": "",
    "tabs": "",
}
_COUNTED = {
    "footnoteReference": Message("notes"),
    "endnoteReference": Message("notes"),
    "commentReference": Message("comments"),
    "blip": Message("pictures"),
    "altChunk": Message("embedded documents"),
}
_CONTENTS_STYLE = re.compile(r"(?i)(toc|contents) ?\d")


class _Document:
    def __init__(self, account: Account) -> None:
        self.paragraphs, self._account = Paragraphs(), account
        self._open: list[str] = []
        self._left_out_at = 0  # the depth of the element that is being left out
        self._cells = 0  # that are open
        self._joins_next = False  # a paragraph whose end is deleted

    def start(self, name: str, attributes: dict[str, str]) -> None:
        tag, parents = name.rpartition(" ")[2], self._open[-2:]
        self._open.append(tag)
        self._cells += tag == "tc"
        if self._left_out_at:
            return
        value = next((v for key, v in attributes.items() if key.endswith(" val")), "")
        if tag in ("del", "moveFrom") and parents == ["pPr", "rPr"]:
            self._joins_next = True
        elif tag in _LEFT_OUT:
            self._leave_out(_LEFT_OUT[tag])
        elif tag == "vanish" and parents == ["r", "rPr"] and value not in ("0", "false", "off"):
            self._leave_out(Message("hidden text"), levels_up=2)
        elif tag == "pStyle" and parents == ["p", "pPr"] and _CONTENTS_STYLE.fullmatch(value):
            self._leave_out(Message("navigation"), levels_up=2)
        elif tag == "docPartGallery" and value == "Table of Contents":
            self._leave_out(Message("navigation"), levels_up=3)
        elif tag in _COUNTED:
            self._account.left_out[_COUNTED[tag]] += 1
        elif tag in ("br", "cr"):
            self.paragraphs.line_break()
        elif tag in ("tab", "ptab"):
            self.paragraphs.gap("\t")
        elif tag == "noBreakHyphen":
            self.paragraphs.add_exactly("-")
        elif tag == "txbxContent":
            self.paragraphs.end()

    def _leave_out(self, kind: str, levels_up: int = 0) -> None:
        self._left_out_at = max(1, len(self._open) - levels_up)
        self._account.left_out.update([kind] if kind else [])

    def data(self, text: str) -> None:
        if not self._left_out_at and self._open[-1] == "t":
            self.paragraphs.add_run(text)

    def end(self, name: str) -> None:
        depth, tag = len(self._open), self._open.pop()
        self._cells -= tag == "tc"
        if self._left_out_at:
            self._left_out_at *= depth != self._left_out_at
        elif tag == "p" and self._joins_next:
            self._joins_next = False
        elif tag in ("p", "tc") and (self._cells or tag == "tc"):
            self.paragraphs.gap("\t" if tag == "tc" else " ")
        elif tag in ("p", "tbl"):
            self.paragraphs.end()
        elif tag == "tr":
            self.paragraphs.end(LINE)


def _refuse_doctype(*declaration: object) -> None:
    raise expat.ExpatError("DOCTYPE")  # Word writes none, and only one could define entities


def read(members: dict[str, Source], name: str, account: Account) -> str:
    main = min(path for path in members if re.fullmatch(r"word/document\d*\.xml", path))
    document, parser = _Document(account), expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler, parser.EndElementHandler = document.start, document.end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = document.data, _refuse_doctype
    try:
        parser.Parse(members[main].whole(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise damaged(name, str(error)) from None
    return document.paragraphs.text()
