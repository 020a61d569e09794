"""Tells a file's format from its contents. The ending decides only what the contents leave open."""

import re
from enum import StrEnum

from mpu_compat.messages import Message

from ..errors import ModelError
from . import datasets
from .chats import whatsapp
from .encodings import refuse_media
from .sources import Archives, Source, cut_short

HEAD_BYTES = 1 << 16
TEXT_ENDINGS = (".txt", ".text", ".md", "")
_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")


class Format(StrEnum):
    TEXT = "text"
    FB2 = "FB2"
    EPUB = "EPUB"
    DOCX = "DOCX"
    RTF = "RTF"
    HTML = "HTML"
    PDF = "PDF"
    JSON = "JSON"
    CSV = "CSV"
    XLSX = "XLSX"
    PARQUET = "Parquet"
    TELEGRAM_JSON = "Telegram JSON"
    TELEGRAM_HTML = "Telegram HTML"
    WHATSAPP = "WhatsApp"
    TOKEN_IDS = "token ids"
    ZIP = "zip"
    GZIP = "gzip"


BOOKS = {Format.FB2, Format.EPUB, Format.DOCX, Format.RTF, Format.HTML, Format.PDF}
DATA_SETS = {Format.JSON, Format.CSV, Format.XLSX, Format.PARQUET}
CHATS = {Format.TELEGRAM_JSON, Format.TELEGRAM_HTML, Format.WHATSAPP}

_SIGNATURES = {
    rb"%PDF-": Format.PDF,
    rb"(\xef\xbb\xbf)?\s*\{\\rtf": Format.RTF,
    rb"PAR1[\x00-\x1f]": Format.PARQUET,
    rb"\x1f\x8b": Format.GZIP,
    rb"\x93NUMPY": Format.TOKEN_IDS,
}
_PROLOGUE = r"(?is)(?>\s+|<\?.*?\?>|<!--.*?-->|<!doctype(?! html)[^[>]*(?:\[.*?\])?\s*>)*+"
_FB2 = re.compile(rf"{_PROLOGUE}<(\w+:)?FictionBook\b")
_HTML = re.compile(rf"{_PROLOGUE}<(!doctype html|html|head)[\s>]")
_TELEGRAM_PAGE = re.compile(r'(?s)class="page_body chat_page".*class="history"|"message default')
_TELEGRAM = re.compile(
    r'(?s)\s*\{(?=.{0,2000}"type":\s*"(\w+_(chat|channel|group|supergroup)|saved_messages|replies'
    r'|verification_codes)")(?=.{0,2000}"messages":\s*\[)'
    r'|\s*\{\s*("about":\s*"[^\n]*",\s*)?"(personal_information|profile_pictures|stories|contacts'
    r'|frequent_contacts|sessions|web_sessions|other_data|profile_music|chats|left_chats)":\s*[{[]'
    r'\s*("(about|list|user_id)"|[]{])'
)
_OTHER_EXPORTS = re.compile(
    rb'(?s)\s*(\[\s*\{\s*"title":.{0,1000}"mapping":\s*\{'
    rb'|\{\s*"guild":\s*\{|\{\s*"participants":\s*\[.*"sender_name":)'
)


def format_of(source: Source, archives: Archives, trust_text_ending: bool = False) -> Format:
    """Raises a ModelError, with the next step, for a known format that is not read.

    With `trust_text_ending`, a .txt file that holds markup or JSON is still plain text.
    """
    head = source.head(HEAD_BYTES)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _kind_of_zip(source, archives)
    for signature, format in _SIGNATURES.items():
        if re.match(signature, head):
            return format
    refuse_media(head, source.name)
    if refusal := _refusal(head, source.name):
        raise ModelError(refusal)
    if source.ending == ".npy":
        return Format.TOKEN_IDS
    if trust_text_ending and source.ending in TEXT_ENDINGS:
        return Format.TEXT
    return _kind_of_text(rough_text(head), source)


def rough_text(head: bytes) -> str:
    """Decodes the start of a file well enough to find ASCII marks in it."""
    if head.startswith((b"\xff\xfe\0\0", b"\0\0\xfe\xff")):
        return head.decode("utf-32", "replace")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return head.decode("utf-16", "replace")
    return head.decode("utf-8-sig", "replace").replace("\0", "")


def _kind_of_text(text: str, source: Source) -> Format:
    ending = source.ending
    if _FB2.match(text):
        return Format.FB2
    if _HTML.match(text) or (ending in (".html", ".htm", ".xhtml") and "<" in text):
        return Format.TELEGRAM_HTML if _TELEGRAM_PAGE.search(text) else Format.HTML
    if _TELEGRAM.match(text):
        return Format.TELEGRAM_JSON
    if whatsapp.looks_like_one(text):
        return Format.WHATSAPP
    if ending in (".csv", ".tsv"):
        return Format.CSV
    if ending in _JSON_ENDINGS or datasets.looks_like_json_rows(text):
        return Format.JSON
    if ending in (".fb2", ".epub", ".docx", ".pdf", ".xlsx", ".parquet") and len(text) < 64:
        raise cut_short(source.name)
    return Format.TEXT


def _kind_of_zip(source: Source, archives: Archives) -> Format:
    members = archives.members(source)
    kind = members["mimetype"].head(100) if "mimetype" in members else b""
    if "META-INF/container.xml" in members or kind.startswith(b"application/epub"):
        return Format.EPUB
    if any(re.fullmatch(r"word/document\d*\.xml", name) for name in members):
        return Format.DOCX
    if "xl/workbook.xml" in members:
        return Format.XLSX
    if b"opendocument" in kind or "[Content_Types].xml" in members:
        raise ModelError(
            Message(
                "{} is in an office format that is not read. Save it as .docx or .xlsx.",
                source.name,
            )
        )
    return Format.ZIP


def _refusal(head: bytes, name: str) -> str | None:
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return Message(
            "{} is an old .doc or .xls file, or has a password. Open it in Word, Excel or "
            "LibreOffice, and save it as .docx or .xlsx without one.",
            name,
        )
    if head[60:68] in (b"BOOKMOBI", b"TEXtREAd"):
        return Message("{} is a Kindle book. Convert it to EPUB, for example with Calibre.", name)
    if head.startswith(b"AT&TFORM"):
        return Message("{} is a DjVu scan. Export or recognise its text, and give that.", name)
    if re.match(rb"Rar!\x1a|7z\xbc|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.{257})ustar[\0 ]", head):
        return Message("{} is an archive other than zip. Unpack it, and give the folder.", name)
    if _OTHER_EXPORTS.match(head):
        return Message(
            "{} is an export of ChatGPT, Discord or Messenger, which are not read. Convert it to "
            "OpenAI's messages.",
            name,
        )
    if head.startswith(b"version https://git-lfs"):
        return Message(
            "{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.",
            name,
        )
    return None
