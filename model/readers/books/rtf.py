"""Rich Text Format: the visible text, decoded by the character set of each font."""

import codecs
import re
from dataclasses import dataclass, replace

from mpu_compat.messages import Message

from ..content import Account
from ..sources import cut_short, damaged
from .paragraphs import LINE, Paragraphs

_TOKEN = re.compile(
    rb"\\(?P<word>[a-zA-Z]{1,32})(?P<number>-?\d{1,10})? ?"
    rb"|(?P<escaped>(?:\\'[0-9a-fA-F]{2})+)|\\(?P<symbol>.)|(?P<brace>[{}])"
    rb"|[\r\n\0]+|(?P<plain>[^\\{}\r\n\0]+)",
    re.DOTALL,
)
_CODE_PAGES = {  # by \fcharset
    **{0: "cp1252", 77: "mac_roman", 128: "cp932", 129: "cp949", 134: "gbk", 136: "cp950"},
    **{161: "cp1253", 162: "cp1254", 163: "cp1258", 177: "cp1255", 178: "cp1256", 186: "cp1257"},
    **{204: "cp1251", 222: "cp874", 238: "cp1250", 89: "mac_cyrillic"},
}
_CHARACTERS = {
    **{"emdash": "—", "endash": "–", "bullet": "•", "emspace": " ", "enspace": " "},
    **{"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”", "qmspace": " "},
    **{"\\": "\\", "{": "{", "}": "}", "~": "\N{NO-BREAK SPACE}", "_": "-"},
}
_NOT_TEXT = {
    *("colortbl", "stylesheet", "info", "object", "fldinst", "listtable", "listoverridetable"),
    *("header", "headerl", "headerr", "headerf", "footer", "footerl", "footerr", "footerf"),
    *("revtbl", "filetbl", "xe", "tc", "nonshppict", "shprslt", "fonttbl"),
}
_COUNTED = {"footnote": Message("notes"), "pict": Message("pictures")}
_HOLDS_TEXT = {"shpinst", "shptxt", "ud"}  # the groups marked \* that are read all the same
_MAX_DEPTH = 5000


@dataclass
class _Group:
    font: int | None = None
    fallback_length: int = 1  # the characters after each \u that stand in for it
    is_skipped: bool = False
    in_font_table: bool = False
    is_deleted: bool = False
    is_hidden: bool = False
    in_table: bool = False


class _Reader:
    def __init__(self, account: Account) -> None:
        self.paragraphs, self._account = Paragraphs(), account
        self.groups = [_Group()]
        self._code_page, self._default_font = "cp1252", 0
        self._fonts: dict[int | None, str] = {}
        self._bytes = bytearray()  # not decoded yet: a character may take two
        self._fallback = 0  # characters still to skip
        self._high_surrogate = ""
        self._is_optional = False  # the last token was \*

    def add_bytes(self, raw: bytes) -> None:
        skipped = min(self._fallback, len(raw))
        self._fallback -= skipped
        if self._is_visible:
            self._bytes += raw[skipped:]

    def flush(self) -> None:
        if self._bytes:
            font = self.groups[-1].font
            encoding = self._fonts.get(self._default_font if font is None else font)
            self._account.encoding = encoding = encoding or self._code_page
            text = self._bytes.decode(encoding, "replace")
            if "\ufffd" in text:
                self._account.left_out[Message("undecodable characters")] += text.count("\ufffd")
            self.paragraphs.add_run(text.replace("\ufffd", ""))
            self._bytes.clear()

    @property
    def _is_visible(self) -> bool:
        group = self.groups[-1]
        return not (group.is_skipped or group.is_deleted or group.is_hidden)

    def brace(self, opens: bool) -> None:
        self._fallback = 0
        if opens:
            self.groups.append(replace(self.groups[-1]))
        else:
            self.groups.pop()

    def control(self, word: str, number: int | None) -> None:
        group = self.groups[-1]
        is_optional, self._is_optional = self._is_optional, word == "*"
        if word in _COUNTED and not group.is_skipped:
            self._account.left_out[_COUNTED[word]] += 1
        if word in _NOT_TEXT or word in _COUNTED or word == "sp":
            group.is_skipped, group.in_font_table = True, word == "fonttbl"
        elif is_optional and word not in _HOLDS_TEXT:
            group.is_skipped = True
        elif not self._set_state(group, word, number) and self._is_visible:
            self._write(group, word, number)

    def _set_state(self, group: _Group, word: str, number: int | None) -> bool:
        match word:
            case "ansicpg" if _is_code_page(f"cp{number}"):
                self._code_page = f"cp{number}"
            case "deff":
                self._default_font = number or 0
            case "f":
                group.font = number
            case "fcharset" if group.in_font_table and number in _CODE_PAGES:
                self._fonts[group.font] = _CODE_PAGES[number]
            case "uc":
                group.fallback_length = max(0, number or 0)
            case "deleted":
                group.is_deleted = number != 0
                self._account.left_out.update([Message("deleted text")] * group.is_deleted)
            case "v":
                group.is_hidden = number != 0
            case "plain":
                group.font, group.is_deleted, group.is_hidden = None, False, False
            case "intbl" | "pard":
                group.in_table = word == "intbl"
            case _:
                return False
        return True

    def _write(self, group: _Group, word: str, number: int | None) -> None:
        if word == "u" and number is not None:
            self._add_utf16(chr(number % 0x10000))
            self._fallback = group.fallback_length
        elif word in _CHARACTERS and self._fallback:
            self._fallback -= 1
        elif word in _CHARACTERS:
            self.paragraphs.add_run(_CHARACTERS[word])
        elif word in ("tab", "cell", "nestcell"):
            self.paragraphs.gap("\t")
        elif word == "line":
            self.paragraphs.line_break()
        elif word in ("row", "nestrow"):
            self.paragraphs.end(LINE)
        elif word in ("par", "sect", "page", "\n", "\r") and group.in_table:
            self.paragraphs.gap(" ")
        elif word in ("par", "sect", "page", "\n", "\r"):
            self.paragraphs.end()

    def _add_utf16(self, unit: str) -> None:
        units, self._high_surrogate = self._high_surrogate + unit, ""
        if "\ud800" <= unit < "\udc00":
            self._high_surrogate = unit
        else:
            text = units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            self.paragraphs.add_run(text)


def _is_code_page(name: str) -> bool:
    try:
        return bool(codecs.lookup(name))
    except LookupError:
        return False


def read(raw: bytes, name: str, account: Account) -> str:
    reader, position = _Reader(account), raw.index(b"{")
    while token := _TOKEN.match(raw, position):
        position = token.end()
        if token["plain"] or token["escaped"]:
            escaped = token["escaped"] and bytes.fromhex(token[0].replace(b"\\'", b"").decode())
            reader.add_bytes(escaped or token["plain"])
        elif token["word"] == b"bin":
            position += max(0, int(token["number"] or 0))
        elif token.lastgroup:
            reader.flush()
            if token["brace"]:
                reader.brace(opens=token["brace"] == b"{")
            else:
                word = (token["word"] or token["symbol"]).decode("latin-1")
                reader.control(word, int(token["number"]) if token["number"] else None)
        if len(reader.groups) > _MAX_DEPTH:
            raise damaged(name, "{{{")
        if len(reader.groups) == 1:
            if re.search(rb"\\par|\\'", raw[position:]):  # a stray brace has ended it too soon
                raise damaged(name, "}")
            return reader.paragraphs.text()
    raise cut_short(name)
