"""The tokenised corpus on disk. It is written once, and read a sample at a time."""

import io
import math
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from mpu_compat.messages import Message

from ... import report
from ...errors import ModelError
from ...files.whole_files import save_json
from ...readers.content import Conversation
from ...readers.formats import Format
from ...readers.reader import Item
from ...readers.sources import Source
from ...tokenization.base import Tokenizer
from ...tokenization.dictionary import Dictionary
from ..options import Options
from ..storage.records import FORMAT, read_versioned
from . import summary
from .chats import ID, Chats, ChatWriter, NeedsChatFormat
from .encoder import Encoder
from .selection import Selection

_WITH_CHATS = 2  # the format of a corpus that has conversations
_IDS_AT_ONCE = 1 << 22
_MOST_VALIDATION_TOKENS = 1 << 17  # of a data set's own split; every evaluation reads them all


class _About(BaseModel):
    format: int = FORMAT
    training_documents: int
    training_chats: int | None = None


@dataclass(frozen=True)
class Corpus:
    file: Path
    ends: NDArray[np.int64]  # where each text ends
    training_documents: int  # the documents of --eval-data come after these
    chats: Chats

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        about = read_versioned(folder / "corpus.json", _About, _WITH_CHATS)
        ends = np.fromfile(folder / "ends.bin", "<i8")
        chats = Chats.open(folder, int(ends.max(initial=0)), about.training_chats)
        corpus = cls(folder / "tokens.bin", ends, about.training_documents, chats)
        size = corpus.file.stat().st_size
        if not size or size != corpus.tokens * ID.itemsize or not chats.is_whole():
            raise ModelError(Message("{} is cut short. Copy the run's folder again.", corpus.file))
        return corpus

    @property
    def tokens(self) -> int:
        return int(self.ends.max(initial=0)) + self.chats.tokens

    @property
    def training_tokens(self) -> int:
        """Of conversations, this counts the tokens that are learned."""
        in_texts = self.ends[: self.training_documents].max(initial=0)
        return int(in_texts + self.chats.targets[: self.chats.training].sum())

    def longest(self, by_document: bool) -> int:
        """Returns an upper bound on the number of target tokens in one sample."""
        lengths = np.diff(self.ends, prepend=0) if by_document else self.ends
        return max(1, int(lengths.max(initial=0)) - 1, self.chats.longest)

    def longer_than(self, block_size: int) -> int:
        """Returns the number of documents that do not fit one sample."""
        return int((np.diff(self.ends, prepend=0) - 1 > block_size).sum())

    def holds(self, tokens: list[int]) -> list[int]:
        """Returns those of `tokens` that occur in the corpus."""
        found: set[int] = set()
        for start in range(0, self.tokens if tokens else 0, _IDS_AT_ONCE):
            ids = self.read(start, min(start + _IDS_AT_ONCE, self.tokens))
            found.update(ids[np.isin(ids, tokens)].tolist())
        return sorted(found)

    def read(self, start: int, end: int) -> NDArray[np.int64]:
        ids = np.fromfile(self.file, ID, end - start, offset=start * ID.itemsize)
        return ids.astype(np.int64)


def _stored_ids(source: Source, rows: int) -> Iterator[list[int]]:
    """RWKV-LM's `.npy` files hold a corpus that is tokenised already."""
    try:
        if source.path is None or source.is_packed:
            ids = np.load(io.BytesIO(source.whole()), allow_pickle=False)
        else:
            ids = np.load(source.path, mmap_mode="r", allow_pickle=False)
        sound = ids.ndim == 1 and ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < rows
    except (ValueError, EOFError, AttributeError):
        sound = False
    if not sound:
        raise ModelError(
            Message(
                "{} should contain one row of token ids below {}. Give the texts instead.",
                source.name,
                rows,
            )
        )
    for start in range(0, len(ids), _IDS_AT_ONCE):
        yield ids[start : start + _IDS_AT_ONCE].tolist()


class _Writer:
    """Writes texts to `file`, and hands conversations to `chats`."""

    def __init__(
        self,
        file: IO[bytes],
        selection: Selection,
        tokenizer: Tokenizer,
        chats: ChatWriter | None,
        options: Options,
    ) -> None:
        self._file, self._selection, self._tokenizer, self._chats = (
            file,
            selection,
            tokenizer,
            chats,
        )
        self.encoder = Encoder(tokenizer, options.line_by_line)
        self.ends, self._text_tokens = array("q"), 0

    @property
    def _tokens(self) -> int:
        return self._text_tokens + (0 if self._chats is None else self._chats.tokens)

    def _documents(self, item: Item) -> Iterator[Iterator[list[int]] | Conversation]:
        if item[0].format == Format.TOKEN_IDS:
            yield _stored_ids(item[0].source, self._tokenizer.rows)
            return
        by_line = isinstance(self._tokenizer, Dictionary)  # as fairseq reads
        for one in self._selection.documents(item, by_line):
            yield one if isinstance(one, Conversation) else self.encoder.encode(one)

    def write(
        self, items: list[Item], check_stop: Callable[[], None], most: float = math.inf
    ) -> int:
        """Returns the number of tokens. It stops after the document that passes `most`."""
        before = self._tokens
        for document in (document for item in items for document in self._documents(item)):
            if (written := self._tokens - before) > most:
                report.notice(
                    Message(
                        "Only the first {:token|tokens} of the validation split are used.", written
                    )
                )
                break
            if isinstance(document, Conversation):
                self._write_conversation(document)
                continue
            start = self._text_tokens
            for ids in document:
                check_stop()
                self._text_tokens += self._file.write(np.array(ids, ID).tobytes()) // ID.itemsize
            if self._text_tokens > start:
                self.ends.append(self._text_tokens)
        return self._tokens - before

    def _write_conversation(self, conversation: Conversation) -> None:
        if self._chats is None:
            raise NeedsChatFormat
        ids = [token for part in self._chats.add(conversation) for token in part]
        self.encoder.count_unknown("".join(turn.content for turn in conversation.turns), ids)


def write_corpus(
    folder: Path,
    selection: Selection,
    tokenizer: Tokenizer,
    options: Options,
    check_stop: Callable[[], None],
    chats: ChatWriter | None = None,
) -> None:
    """Tokenises the training files and then the held-out ones into a corpus in `folder`.

    Without `chats`, the first conversation raises `NeedsChatFormat`.
    """
    selection.start_again()
    with (folder / "tokens.bin").open("wb") as file:
        writer = _Writer(file, selection, tokenizer, chats, options)
        training_tokens = writer.write(selection.training, check_stop)
        about = _About(training_documents=len(writer.ends))
        if chats is not None:
            about.format, about.training_chats = _WITH_CHATS, len(chats)
        most = math.inf if options.eval_data else _MOST_VALIDATION_TOKENS
        held_out_tokens = writer.write(selection.held_out, check_stop, most)
        for message in summary.short_form(selection):
            report.notice(message)
        if chats is not None:
            chats.finish(file)
    writer.encoder.report_unknown()
    if training_tokens < 2 and chats is not None:
        raise ModelError(
            "No conversation has an answer that can be learned. Give others, or a greater "
            "--block-size."
        )
    if training_tokens < 2:
        raise _no_text("--data")
    if options.eval_data and held_out_tokens < 2 and not selection.has_dropped_duplicates:
        raise _no_text("--eval-data")
    (folder / "ends.bin").write_bytes(np.array(writer.ends, "<i8").tobytes())
    save_json(folder / "corpus.json", about.model_dump(exclude_none=True))


def _no_text(flag: str) -> ModelError:
    return ModelError(Message("The files given as {} contain no text. Give others.", flag))
