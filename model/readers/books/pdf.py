"""A PDF's text layer. Paragraphs are rebuilt from where the lines stand on the page."""

import math
import re
import statistics
from collections import Counter
from contextlib import closing
from ctypes import c_double
from itertools import pairwise
from typing import Any, NamedTuple

import pypdfium2 as pdfium

from mpu_compat.messages import Message

from ...errors import ModelError, cause_of
from ..content import Account
from ..sources import cut_short, damaged
from .wrapping import Hyphens, ends_sentence

_LINE = re.compile(r"[^\r\n\ufffe\x02]+[\ufffe\x02]?")  # pdfium marks a hyphen that ends a line
_UNREADABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ue000-\uf8ff\ufffd\uffff\ud800-\udfff]")
_PAGE_NUMBER = re.compile(r"(?i)\W*(page|стр)?\W*(\d+|[ivx]{2,6})(\s*(/|of|из)\s*\d+)?\W*")
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_LEAST_CHARACTERS = 20  # a scanned page may still have a number or a watermark


class _Line(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    size: float  # of the font
    margin: float = 0  # the right edge of its column


def _place_of_character(layer: Any, index: int) -> tuple[float, float, float]:
    """Returns a character's left edge, its baseline and the size of its font."""
    x, y, matrix = c_double(), c_double(), pdfium.raw.FS_MATRIX()
    pdfium.raw.FPDFText_GetCharOrigin(layer, index, x, y)
    pdfium.raw.FPDFText_GetMatrix(layer, index, matrix)
    size = pdfium.raw.FPDFText_GetFontSize(layer, index) * math.hypot(matrix.c, matrix.d)
    return x.value, y.value, max(1, size)


def _lines_of(page: Any) -> list[_Line]:
    with closing(page.get_textpage()) as layer:
        codes = (pdfium.raw.FPDFText_GetUnicode(layer, i) for i in range(layer.count_chars()))
        lines = []
        for found in _LINE.finditer("".join(chr(min(code, 0x10FFFF)) for code in codes)):
            if text := found[0].strip():
                first = found.start() + found[0].index(text[0])
                left, baseline, size = _place_of_character(layer, first)
                right = layer.get_charbox(first + len(text) - 1, loose=True)[2]
                text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                text = re.sub("[\ufffe\x02]", "-", text).translate(_LIGATURES)
                lines.append(_Line(text, left, right, baseline, size))
    edges: dict[int, float] = {}  # by where the lines begin
    for line in lines:
        edges[_column(line)] = max(line.right, edges.get(_column(line), 0))
    return [
        line._replace(margin=max(edges.get(_column(line) + near, 0) for near in range(-4, 5)))
        for line in lines
    ]


def _column(line: _Line) -> int:
    return int(line.left // 10)


def _without_headers(pages: list[list[_Line]], account: Account) -> list[list[_Line]]:
    """Leaves out page numbers, and the lines that many pages have at their top or bottom."""

    def at_the_edges(lines: list[_Line]) -> set[_Line]:
        by_height = sorted(lines, key=lambda line: line.baseline)
        return {*by_height[:1], *by_height[-1:]}

    def pattern(line: _Line) -> tuple[str, int]:
        return re.sub(r"\d+", "0", line.text), round(line.baseline)

    counts = Counter(pattern(line) for lines in pages for line in at_the_edges(lines))
    least, kept = max(2, min(len(pages) // 3, 8)), []
    for lines in pages:
        headers = {
            line
            for line in at_the_edges(lines)
            if counts[pattern(line)] >= least or (lines[1:] and _PAGE_NUMBER.fullmatch(line.text))
        }
        account.left_out.update([Message("page numbers and running heads")] * len(headers))
        kept.append([line for line in lines if line not in headers])
    return kept


def _is_full(line: _Line, following: _Line) -> bool:
    """Returns whether the next line's first word would not have fitted on this one."""
    per_character = (following.right - following.left) / len(following.text)
    word = len(following.text.split(" ")[0]) + 2
    return line.right + 1.25 * word * per_character > line.margin


def _joined(lines: list[_Line]) -> str:
    pairs = list(pairwise(lines))
    drops = [round(a.baseline - b.baseline, 1) for a, b in pairs if a.baseline > b.baseline + 1]
    leading = statistics.quantiles(drops, n=4)[0] if drops[1:] else 1.2 * lines[0].size
    hyphens, parts = Hyphens(" ".join(line.text for line in lines), True), [lines[0].text]
    for line, following in pairs:
        drop, indent = line.baseline - following.baseline, following.left - line.left
        is_on_new_page = drop < 0
        is_apart = drop > 1.25 * leading or abs(line.size / following.size - 1) > 0.15
        is_indented = 0.7 * line.size < indent < 5 * line.size and ends_sentence(line.text)
        # In verse the longest lines look full, but they are short and the next has a capital.
        goes_on = len(line.text) > 55 or not following.text[0].isupper()
        if is_apart or is_indented:
            parts += ["\n\n", following.text]
        elif _is_full(line, following) and goes_on and len(line.text) > 25:
            parts[-1:] = [hyphens.line_end(parts[-1], following.text), following.text]
        else:
            parts += [
                "\n\n" if is_on_new_page and ends_sentence(line.text) else "\n",
                following.text,
            ]
    return "".join(parts)


def _pages(raw: bytes, name: str) -> tuple[list[list[_Line]], int]:
    """Returns the lines of each page, and the number of pages that are only pictures."""
    pages, scanned = [], 0
    try:
        with closing(pdfium.PdfDocument(raw)) as document:
            for page in document:
                with closing(page):
                    pages.append(_lines_of(page))
                    if sum(len(line.text) for line in pages[-1]) < _LEAST_CHARACTERS:
                        scanned += any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise ModelError(
                Message("{} has a password or DRM. Save a copy without it.", name)
            ) from None
        raise damaged(name, cause_of(error)) from None
    return pages, scanned


def read(raw: bytes, name: str, account: Account, keep_lines: bool) -> str:
    if b"%%EOF" not in raw.rstrip(b"\0")[-2048:]:  # pdfium would open the pages before the cut
        raise cut_short(name)
    pages, scanned = _pages(raw, name)
    everything = "".join(line.text for lines in pages for line in lines)
    unreadable = len(_UNREADABLE.findall(everything))
    if scanned > 0.9 * len(pages) or 5 * unreadable >= len(everything):
        raise ModelError(
            Message(
                "{} is a scan, or has no usable text layer. Recognise its text with an OCR "
                "program such as OCRmyPDF, and give the result.",
                name,
            )
        )
    account.left_out += Counter(
        {
            Message("pages that are only pictures"): scanned,
            Message("pages with no text"): sum(not lines for lines in pages) - scanned,
            Message("undecodable characters"): unreadable,
        }
    )
    if keep_lines:
        text = "\n\n".join("\n".join(line.text for line in lines) for lines in pages if lines)
    else:
        lines = [line for lines in _without_headers(pages, account) for line in lines]
        text = _joined(lines) if lines else ""
    return _UNREADABLE.sub("", text)
