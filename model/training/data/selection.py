"""What training reads from the user's files. `finetune` and `data` both go through this."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Self

from mpu_compat.messages import Message

from ... import report
from ...errors import ModelError
from ...readers.content import Account, Conversation, Document, Text, parts_of
from ...readers.finding import Finder, Found
from ...readers.formats import BOOKS, TEXT_ENDINGS, Format
from ...readers.reader import Choices, Item, Reader, items_of, lines_of
from ...readers.sources import Archives
from ...readers.tables.columns import UnclearColumn
from ..options import Options
from . import tidying
from .duplicates import Duplicates

_COMPARED_PARTS = 256  # of a text; a longer one is compared only as a file
_JUNK_SAMPLE = 2 << 20  # characters at the start of each file that are checked for markup
_MOST_JUNK = 0.3
_RUNNING_TEXT = {*BOOKS, Format.TEXT}


class Selection:
    """The training files and the held-out ones. Close it, for it keeps archives open."""

    def __init__(
        self,
        options: Options,
        output: Path | None = None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._options, self._check_stop = options, check_stop
        self._archives, self._duplicates = Archives(), Duplicates()
        self.finder = Finder(self._archives, options.line_by_line or options.as_is, output)
        choices = Choices(
            options.text_column,
            options.encoding,
            options.speaker,
            options.line_by_line,
            options.as_is,
        )
        self.reader = Reader(self._archives, choices, self._advance)
        self.accounts: list[Account] = []
        self.has_dropped_duplicates = False
        self.training: list[Item] = []
        self.held_out: list[Item] = []
        self._done = self._end_of_file = self._total = 0  # bytes

    def __enter__(self) -> Self:
        try:
            self._find()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._archives.close()
        self._duplicates.close()

    def _find(self) -> None:
        options = self._options
        given, found = self.finder.find(options.eval_data), self.finder.find(options.data)
        measured = {one.source.path for one in given}
        others = [one for one in found if one.source.path not in measured]
        self.measures_on_training = bool(found) and not others
        if self.measures_on_training:
            report.notice("--eval-data is the training text, so it cannot show overfitting.")
        found = others or found
        validation = [one for one in found if one.is_validation]
        if given or not options.held_out:
            for one in validation:
                self.finder.leave_out(one.source.name, Message("the validation split"))
            validation = []
        self.training = items_of(one for one in found if not one.is_validation)
        self.held_out = items_of(given or validation)
        self._left_out_at_first = self.finder.left_out
        self._refused_at_first = len(self.finder.refusals)

    @property
    def files(self) -> list[Found]:
        return [*chain(*self.training, *self.held_out)]

    def find_speaker(self, is_needed: bool = True) -> None:
        """Raises an error that lists the speakers, if it is not clear whom to learn."""
        reader, wanted = self.reader, self._options.speaker
        reader.find_speaker([*self.training, *self.held_out])
        if reader.speakers.totals and reader.speaker is None and (is_needed or wanted):
            raise reader.speakers.unclear(wanted)
        if wanted and not reader.speakers.totals:
            report.notice("--speaker has no effect, because none of the files is a chat export.")

    def start_again(self) -> None:
        """Forgets what has been read, so that the files can be read once more."""
        self._duplicates.close()
        self._duplicates, self.accounts = Duplicates(), []
        self.finder.left_out = {why: [*names] for why, names in self._left_out_at_first.items()}
        del self.finder.refusals[self._refused_at_first :]
        self._done, self._total = 0, sum(one.source.size for one in self.files)

    def _advance(self, size: int) -> None:
        self._check_stop()
        if self._total:
            self._done = min(self._done + size, self._end_of_file)
            report.progress(report.Stage.TOKENISING, self._done, self._total)

    def documents(self, item: Item, by_line: bool = False) -> Iterator[Document]:
        """Yields a file's documents. Each must be consumed before the next is requested."""
        first, size = item[0], sum(one.source.size for one in item)
        self._end_of_file = self._done + size
        name, options = first.source.name, self._options
        is_compared = not (options.as_is or self.measures_on_training)
        if (
            is_compared
            and not item[1:]
            and size
            and (twin := self._duplicates.earlier_file(first.source))
        ):
            self._leave_out_duplicate(name, twin)
        else:
            self.accounts.append(account := Account(name, first.format))
            try:
                by_line = options.line_by_line or (by_line and first.format in _RUNNING_TEXT)
                found = self._tidied(item, account, by_line)
                if is_compared:
                    found = self._unique(found, account, by_line or bool(options.text_column))
                yield from self._counted(found, account)
            except ModelError as error:
                is_unrelated = isinstance(error, UnclearColumn) and not account.characters
                if first.was_named or not (first.format in BOOKS or is_unrelated):
                    raise
                self.accounts.pop()  # a bad book or a stray table need not stop its folder
                self.finder.refusals.append(str(error))
        self._advance(size)

    def _leave_out_duplicate(self, name: str, original: str) -> None:
        self.finder.leave_out(name, Message("a duplicate of {}", original))
        self.has_dropped_duplicates = True

    def _tidied(self, item: Item, account: Account, by_line: bool) -> Iterator[Document]:
        format, ending = item[0].format, item[0].source.ending
        for document in self.reader.documents(item, account):
            if isinstance(document, Conversation):
                yield document
            elif format not in _RUNNING_TEXT:
                yield tidying.in_parts(document)
            elif by_line:
                yield from (tidying.in_parts([line]) for line in lines_of(document, account.name))
            elif self._options.as_is:
                yield tidying.in_parts(document)
            else:
                is_plain = format == Format.TEXT and ending in TEXT_ENDINGS
                tidied = tidying.tidied(document, account, is_plain or format == Format.HTML)
                yield tidying.in_parts(tidied)

    def _unique(
        self, documents: Iterator[Document], account: Account, keeps_repeats: bool
    ) -> Iterator[Document]:
        """Lines and named columns are taken as they are: their repeats may be meant as weights."""
        repeats, twin = 0, ""
        for document in documents:
            parts = iter(parts_of(document))
            first = list(islice(parts, _COMPARED_PARTS))
            is_whole = 0 < len(first) < _COMPARED_PARTS
            earlier = is_whole and self._duplicates.earlier_text("".join(first), account.name)
            if earlier:
                repeats, twin = repeats + 1, earlier
            if keeps_repeats or not earlier:
                yield document if isinstance(document, Conversation) else chain(first, parts)
        if repeats and keeps_repeats:
            account.note(
                Message(
                    "{} has {:repeated line or row|repeated lines or rows}. Repeats are kept, and "
                    "can make the held-out loss look too good.",
                    account.name,
                    repeats,
                )
            )
        elif repeats and not account.characters:
            self.accounts.pop()
            self._leave_out_duplicate(account.name, twin)
        elif repeats:
            account.left_out[Message("duplicates")] += repeats

    def _counted(self, documents: Iterator[Document], account: Account) -> Iterator[Document]:
        junk = checked = 0

        def counting(parts: Text) -> Iterator[str]:
            nonlocal junk, checked
            for number, part in enumerate(parts):
                self._check_stop()
                account.texts += number == 0
                account.characters += len(part)
                if checked < _JUNK_SAMPLE:
                    junk, checked = junk + tidying.junk_characters(part), checked + len(part)
                yield part

        for document in documents:
            if isinstance(document, Conversation):
                self._check_stop()
                account.conversations += 1
                account.characters += sum(len(turn.content) for turn in document.turns)
                yield document
            else:
                yield counting(document)
        if junk > _MOST_JUNK * checked:
            account.note(
                Message(
                    "{:.0%} of {} is markup or base64, which the model will learn to write. If "
                    "that is not meant, save the file as plain text.",
                    junk / checked,
                    account.name,
                )
            )
        elif not account.characters and self.accounts[-1:] == [account]:
            account.note(Message("{} contains no text.", account.name))
