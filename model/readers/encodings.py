"""Decodes text files in the encodings that Notepad, PowerShell and older editors use."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError
from .content import Account
from .sources import cut_short

CODE_PAGES = {
    "cp1251": "Cyrillic, Windows",
    "cp866": "Cyrillic, DOS",
    "koi8-r": "Russian, Unix",
    "koi8-u": "Ukrainian, Unix",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp1257": "Baltic",
    "gb18030": "Chinese, simplified",
    "big5hkscs": "Chinese, traditional",
    "cp932": "Japanese",
    "cp949": "Korean",
}
_UNICODE = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
_LEAST_CONFIDENCE = 0.005  # UTF-8 with a stray byte gets 0.001, and one real word 0.02
_PADDING = "\x1a\x00"  # what DOS and a power cut leave at the end of a file
_NOT_TEXT = (
    b"PK\x03\x04",
    b"\xd0\xcf\x11\xe0",
    b"%PDF-",
    b"{\\rtf",
    b"\x1f\x8b",
    b"Rar!\x1a",
    b"7z\xbc",
)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_MEDIA = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....(WEBP|WAVE|AVI )|II\*\0|MM\0\*|BM....\0\0\0\0"
    rb"|....ftyp[a-zM3]|ID3[\x02-\x04]|OggS\0|fLaC\0|MZ\x90\0|SQLite format 3\0",
    re.DOTALL,
)


class NotText(ModelError):
    pass


def refuse_media(head: bytes, name: str) -> None:
    if _MEDIA.match(head):
        raise NotText(
            Message("{} is not a text file, but a picture or other binary data. Give a text.", name)
        )


def _detect(raw: bytes, name: str) -> str:
    import chardet  # `--help` and `doctor` do without it

    unpadded = raw.rstrip(_PADDING.encode())
    found = chardet.detect(
        raw if 0 in unpadded else unpadded,  # in UTF-16 and UTF-32, zeros are part of the text
        include_encodings=["ascii", *_UNICODE, *CODE_PAGES],
        max_bytes=len(raw) + 1,
        compat_names=False,
        no_match_encoding="utf-8",
    )
    if found["confidence"] < _LEAST_CONFIDENCE:
        raise ModelError(
            Message(
                "{} is not UTF-8 throughout, and its encoding is not clear. Save it as UTF-8, "
                "or give --encoding.",
                name,
            )
        )
    # ASCII is read as UTF-8, so that a later block may hold other characters.
    return (found["encoding"] or "utf-8").replace("ascii", "utf-8")


def _first_line(text: str) -> str:
    """Returns an excerpt of the first line with non-ASCII text, for checking a guessed encoding."""
    at = beyond.start() if (beyond := re.search(r"[^\x00-\x7f]", text)) else 0
    start = max(text.rfind("\n", 0, at) + 1, at - 30)
    return text[start : start + 70].partition("\n")[0].strip()


def decode(
    raw: bytes, name: str, encoding: str | None = None, account: Account | None = None
) -> str:
    """Decodes a whole file, normalising line ends to line feeds and dropping byte order marks."""
    return "".join(decode_blocks([raw], name, encoding, account))


def decode_blocks(
    blocks: Iterable[bytes], name: str, encoding: str | None, account: Account | None = None
) -> Iterator[str]:
    """Like `decode`, but a block at a time. The encoding is detected from the first block."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    refuse_media(first, name)
    if first.startswith(_NOT_TEXT):
        raise ModelError(
            Message("{} is a document or an archive. Save it as plain text (.txt).", name)
        )
    chosen = encoding or _detect(first, name)
    texts = _decoded(chain([first], blocks), name, chosen)
    opening = next(texts)
    if account:
        account.encoding = chosen
    if not encoding and chosen not in _UNICODE:
        report.notice(report.ReadAs.of(name, chosen, _first_line(opening)))
    yield from chain([opening], texts)


def _decoded(blocks: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    try:
        "".encode(encoding)  # unlike the look-up below, this refuses non-text codecs
    except LookupError:
        raise ModelError(
            Message("There is no encoding {}. Try utf-8 or cp1251.", repr(encoding))
        ) from None
    decoder, lines, held = codecs.getincrementaldecoder(encoding)(), 1, ""
    for raw in chain(blocks, [b""]):
        try:
            text = held + decoder.decode(raw, final=not raw).replace("\ufeff", "")
        except UnicodeError as error:
            if not raw:  # it ends inside a character
                raise cut_short(name) from None
            line = lines + raw.count(b"\n", 0, getattr(error, "start", 0))
            raise ModelError(
                Message(
                    "Line {} of {} is not valid {}. Save the whole file as UTF-8, or give the "
                    "right --encoding.",
                    line,
                    name,
                    encoding,
                )
            ) from None
        lines += raw.count(b"\n")
        # A trailing carriage return or padding is held back: its meaning depends on the next block.
        settled = text.rstrip(f"{_PADDING}\r" if raw else _PADDING)
        if _CONTROL.search(settled):
            raise ModelError(
                Message("{} does not look like text. Save it as UTF-8, or give --encoding.", name)
            )
        held = text[len(settled) :]
        yield re.sub("\r+\n|\r", "\n", settled)
