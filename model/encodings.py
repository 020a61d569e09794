"""Text from bytes, as Notepad, PowerShell and older Russian editors save it.

General detectors take a short cp1251 line for Chinese, so only a few code pages are considered.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from . import report
from .errors import ModelError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = (
    b"PK\x03\x04",
    b"\xd0\xcf\x11\xe0",
    b"%PDF-",
    b"{\\rtf",
    b"\x1f\x8b",
    b"Rar!\x1a",
    b"7z\xbc",
)
_CODE_PAGES = ("cp1251", "cp1252", "cp866", "koi8-r")
_RUSSIAN = "оеаинтсрвлкмдпуяыьгзбчйхжшюцщэфъё"  # commonest first
_PUNCTUATION = "«»—–…№“”„‘’°•€£©®™§±·×\xa0\xad"
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def _plausibility(text: str) -> float:
    """From -1 to 1: how much the characters outside ASCII look like Russian or Western prose."""
    scores: list[float] = []
    for word in re.findall(r"[^\W\d_]+|[^\x00-\x7f]", text):
        foreign = [c for c in word.lower() if not c.isascii()]
        if not foreign:
            continue
        if not word.isalpha():
            scores.append(0.8 if word in _PUNCTUATION else -1)
        elif not (word.islower() or word.istitle() or word.isupper()):
            scores += [-0.5] * len(foreign)
        elif all(c in _RUSSIAN for c in word.lower()):
            weight = 0.8 if word.isupper() and len(word) > 1 else 1
            scores += [weight * (1 - _RUSSIAN.index(c) / 40) for c in foreign]
        elif all(c < "\u0180" for c in foreign):  # accents are a minority in a Western word
            likely = 3 * len(foreign) <= 2 * len(word) or word in "àéè"
            scores += [0.9 if likely else -1] * len(foreign)
        else:
            scores += [-0.2] * len(foreign)
    return sum(scores) / max(1, len(scores))


def _guess(raw: bytes, name: str) -> str:
    if marked := next((e for mark, e in _MARKS.items() if raw.startswith(mark)), None):
        return marked
    for encoding, high in (("utf-16-le", raw[1:4096:2]), ("utf-16-be", raw[0:4096:2])):
        if high and high.count(0) + high.count(4) > 0.8 * len(high):  # Latin or Cyrillic
            return encoding
    lenient = raw.decode("utf-8", errors="replace")
    broken = lenient.count("\ufffd") - raw.count("\ufffd".encode())
    if not broken or len(lenient) - len(lenient.encode("ascii", "ignore")) > 3 * broken:
        return "utf-8"  # if it is broken in places, the error will say where

    sample = b"\n".join(line for line in raw.splitlines() if not line.isascii())[:50_000]
    scores = {page: _plausibility(sample.decode(page, errors="replace")) for page in _CODE_PAGES}
    best, second = sorted(scores, key=lambda page: -scores[page])[:2]
    differ = sample.decode(best, "replace") != sample.decode(second, "replace")
    if scores[best] < 0.3 or (differ and scores[best] - scores[second] < 0.03):
        raise ModelError(
            f"{name} is not UTF-8, and its encoding is not clear. "
            f"Save it as UTF-8, or name the encoding, as in --encoding {best}."
        )
    report.notice(report.ReadAs.of(name, best))
    return best


def decode(raw: bytes, name: str, encoding: str | None = None) -> str:
    """With line feeds for line ends, and no byte order marks."""
    return "".join(decode_blocks([raw], name, encoding))


def decode_blocks(blocks: Iterable[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """`decode`, for a file that is read a part at a time. The first part shows the encoding."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    if first.startswith(_NOT_TEXT):
        raise ModelError(f"{name} is a document or an archive. Save it as plain text (.txt).")
    encoding = encoding or _guess(first, name)
    try:
        "".encode(encoding)  # unlike the look-up below, this refuses codecs that are not of text
    except LookupError:
        raise ModelError(f"There is no encoding {encoding!r}. Try utf-8 or cp1251.") from None
    decoder, lines, held = codecs.getincrementaldecoder(encoding)(), 1, ""
    for raw in chain([first], blocks, [b""]):
        try:
            text = held + decoder.decode(raw, final=not raw).replace("\ufeff", "")
        except UnicodeError as error:
            line = lines + raw.count(b"\n", 0, getattr(error, "start", 0))
            raise ModelError(
                f"Line {line} of {name} is not valid {encoding}. "
                "Save the whole file as UTF-8, or give the right --encoding."
            ) from None
        lines += raw.count(b"\n")
        # What these characters mean at the end depends on what follows.
        settled = text.rstrip("\x1a\x00\r" if raw else "\x1a\x00")
        if _CONTROL.search(settled):
            raise ModelError(
                f"{name} does not look like text. Save it as UTF-8, or give --encoding."
            )
        held = text[len(settled) :]
        yield re.sub("\r+\n|\r", "\n", settled)
