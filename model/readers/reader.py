"""The one reader of users' files, for training, for scoring and for opening a draft."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePosixPath

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError
from . import encodings
from .books import docx, epub, fb2, html, rtf
from .books.markup import decode_markup
from .chats import dialogue, telegram_html, telegram_json, whatsapp
from .content import Account, Document, parts_of
from .datasets import Rows
from .finding import Finder, Found
from .formats import BOOKS, CHATS, Format
from .sources import Archives, Source
from .tables.columns import MAX_ROW_CHARACTERS, UnclearColumn

_FIRST_BLOCK, _BLOCK = 32 << 20, 4 << 20  # the encoding is detected from the first block
PART = 1 << 16  # characters
Item = list[Found]  # one file, or all the pages of a chat that Telegram has exported as HTML


@dataclass(frozen=True)
class Choices:
    text_columns: Sequence[str] = ()
    encoding: str | None = None
    speaker: str | None = None
    line_by_line: bool = False
    as_is: bool = False


def items_of(found: Iterable[Found]) -> list[Item]:
    def chat_of(one: Found) -> object:
        source = one.source
        is_page = PurePosixPath(source.name).name.startswith("messages")
        if one.format != Format.TELEGRAM_HTML or not is_page:
            return one
        return source.path and source.path.parent, PurePosixPath(source.name).parent

    return [list(pages) for _, pages in groupby(found, chat_of)]


@dataclass
class Reader:
    archives: Archives
    choices: Choices
    on_progress: Callable[[int], None] = lambda size: None  # gets the bytes read since last time
    speakers: dialogue.Speakers = field(default_factory=dialogue.Speakers)
    speaker: str | None = None
    _members: dict[Source, list[set[str] | None]] = field(default_factory=dict)  # of each chat

    def find_speaker(self, items: Iterable[Item]) -> None:
        """Counts who writes in the chats among `items`. It must come before they are read."""
        for item in items:
            if item[0].format in CHATS and item[0].source not in self._members:
                with report.held_back():
                    chats = self._chats(item, Account("", ""))
                    self._members[item[0].source] = [self.speakers.count(chat) for chat in chats]
        self.speaker = self.speakers.choose(self.choices.speaker)

    def documents(self, item: Item, account: Account) -> Iterator[Document]:
        """Yields the documents of a file. Each must be consumed before the next is requested."""
        source, format = item[0].source, item[0].format
        rows = Rows(source.name, account, self.choices.text_columns, self.choices.line_by_line)
        if format in BOOKS:
            yield [self._book(source, format, account)]
        elif format in CHATS:
            members = iter(self._members[source])
            for chat in self._chats(item, account):
                yield from dialogue.documents(chat, next(members), self.speaker, account)
        elif format == Format.JSON:
            yield from rows.of_json(self.text(source, account))
        elif format == Format.CSV:
            yield from rows.of_csv(lines_of(self.text(source, account), source.name))
        elif format == Format.XLSX:
            yield from rows.of_workbook(source.whole())
        elif format == Format.PARQUET:
            yield from rows.of_parquet(source)
        elif format == Format.TEXT:
            yield self.text(source, account)
        else:
            raise ModelError(Message("{} contains token ids. Give their --tokenizer.", source.name))
        rows.note_unused_columns()

    def _book(self, source: Source, format: Format, account: Account) -> str:
        name = source.name
        if format in (Format.EPUB, Format.DOCX):
            read = epub.read if format == Format.EPUB else docx.read
            text = read(self.archives.members(source), name, account)
        elif format == Format.RTF:
            text = rtf.read(source.whole(), name, account)
        elif format == Format.PDF:
            from .books import pdf

            text = pdf.read(source.whole(), name, account, keep_lines=self.choices.as_is)
        else:
            markup = decode_markup(source.whole(), name, self.choices.encoding, account)
            text = (fb2 if format == Format.FB2 else html).read(markup, name, account)
        if not text.strip():
            raise ModelError(
                Message(
                    "{} contains no text. If its pages are pictures, recognise them first.", name
                )
            )
        return text

    def _chats(self, item: Item, account: Account) -> Iterator[dialogue.Chat]:
        source, format = item[0].source, item[0].format
        if format == Format.TELEGRAM_JSON:
            return telegram_json.read(self.text(source, account), source.name, account)
        if format == Format.WHATSAPP:
            return whatsapp.read(lines_of(self.text(source, account), source.name), account)
        sources = (page.source for page in item)
        pages = ((s.name, decode_markup(s.whole(), s.name, None, account)) for s in sources)
        return telegram_html.read(pages, account)

    def text(self, source: Source, account: Account) -> Iterator[str]:
        with source.open() as file:

            def blocks() -> Iterator[bytes]:
                while block := file.read(_BLOCK if file.tell() else _FIRST_BLOCK):
                    yield block

            counted = 0
            encoding = self.choices.encoding
            for text in encodings.decode_blocks(blocks(), source.name, encoding, account):
                size, counted = file.tell() - counted, file.tell()
                for start in range(0, len(text), PART):
                    part = text[start : start + PART]
                    self.on_progress(size * len(part) // len(text))
                    yield part


def lines_of(parts: Iterable[str], name: str) -> Iterator[str]:
    """Yields the lines of a text that arrives in parts, keeping their line feeds."""
    begun: list[str] = []
    for part in parts:
        *whole, rest = part.split("\n")
        for line in whole:
            yield "".join([*begun, line, "\n"])
            begun.clear()
        begun.append(rest)
        if len(begun) * PART > MAX_ROW_CHARACTERS:
            raise ModelError(
                Message(
                    "A line of {} is over the limit of {:,} characters. Split it.",
                    name,
                    MAX_ROW_CHARACTERS,
                )
            )
    yield "".join(begun)


def read_texts(source: Source, choices: Choices, limit: int) -> list[str]:
    """Returns the texts of one file, of `limit` characters in all. Plain text stays as it is."""
    with closing(Archives()) as archives:
        finder, reader = Finder(archives), Reader(archives, choices)
        items, texts, size = items_of(finder.named(source)), [], 0
        reader.find_speaker(items)
        for item in items:
            account = Account(item[0].source.name, item[0].format)
            for document in _documents_or_plain_text(reader, item, account):
                parts = []
                for part in parts_of(document):
                    parts.append(part)
                    if (size := size + len(part)) > limit:
                        raise ModelError(
                            Message(
                                "{} contains over {:,} characters. Split it.", source.name, limit
                            )
                        )
                texts.append("".join(parts))
            for note in account.notes:
                report.notice(note)
        for refusal in finder.refusals:
            report.notice(refusal)
    return texts


def _documents_or_plain_text(reader: Reader, item: Item, account: Account) -> Iterator[Document]:
    """A table or a JSON file that is no data set can still be scored or edited as it stands."""
    source, is_begun = item[0].source, False
    try:
        for document in reader.documents(item, account):
            is_begun = True
            yield document
    except UnclearColumn:
        if (
            is_begun
            or reader.choices.text_columns
            or item[0].format not in (Format.CSV, Format.JSON)
        ):
            raise
        account.note(
            Message("{} has no column of texts, so it is read as plain text.", source.name)
        )
        yield reader.text(source, account)
