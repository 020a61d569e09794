"""The corpus's conversations. Each example is a sample of its own, with a loss mask.

Their tokens follow those of the texts in `tokens.bin`. `chats.bin` has a row for each example,
`mask.bin` a byte for each of their tokens, and `questions.jsonl` the turns before the first
answer of each.
"""

import json
import shutil
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from mpu_compat.messages import Message

from ... import report
from ...chat.examples import Example, Examples
from ...chat.format import ChatFormat
from ...chat.messages import Turn, with_parsed_arguments
from ...errors import ModelError
from ...readers.content import Conversation
from ..options import Options
from . import summary

ID = np.dtype("<u4")
_COLUMNS = 4  # an example's start and end, its conversation's number, and its number of targets
_NO_ANSWER = Message("conversations without an answer to a question")


class NeedsChatFormat(Exception):
    """The data holds a conversation, and the corpus is being written without a chat format."""


@dataclass(frozen=True)
class Chats:
    folder: Path
    spans: NDArray[np.int64]  # [examples, start and end] in `tokens.bin`
    conversations: NDArray[np.int64]
    targets: NDArray[np.int64]
    training: int  # the examples of --eval-data come after this many

    @classmethod
    def open(cls, folder: Path, first_token: int, training: int | None) -> Self:
        """`training` is None for a corpus of texts alone."""
        rows = (
            np.zeros(0, np.int64) if training is None else np.fromfile(folder / "chats.bin", "<i8")
        )
        rows = rows[: len(rows) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS)
        return cls(folder, rows[:, :2] + first_token, rows[:, 2], rows[:, 3], training or 0)

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def tokens(self) -> int:
        return int(np.diff(self.spans).sum())

    @property
    def longest(self) -> int:
        """The most inputs in one example."""
        return int(np.diff(self.spans).max(initial=1)) - 1

    def is_whole(self) -> bool:
        return not len(self) or (self.folder / "mask.bin").stat().st_size == self.tokens

    def holds(self, starts: NDArray[np.int64] | int) -> NDArray[np.bool_]:
        """Returns whether the sample at each of `starts` is an example, and not a text."""
        return np.greater_equal(starts, self.spans[0, 0] if len(self) else np.inf)

    def number_at(self, starts: NDArray[np.int64] | int) -> NDArray[np.intp]:
        return np.asarray(np.searchsorted(self.spans[:, 0], starts))

    def mask(self, start: int, end: int) -> NDArray[np.bool_]:
        offset = start - int(self.spans[0, 0])
        return np.fromfile(self.folder / "mask.bin", np.bool_, end - start, offset=offset)

    def question(self, start: int) -> list[Turn]:
        with (self.folder / "questions.jsonl").open(encoding="utf-8") as file:
            return list(json.loads(next(islice(file, int(self.number_at(start)), None))))


def for_the_template(conversation: Conversation) -> list[Turn]:
    """A template knows only one user. So in a group chat, each turn begins with its writer."""
    turns = conversation.as_messages()
    is_group = len({turn.get("name") for turn in turns if turn["role"] == "user"}) > 1
    for turn in turns:
        name = turn.pop("name", None) if turn["role"] != "tool" else None
        if name and is_group and turn["role"] == "user":
            turn["content"] = f"{name}: {turn['content']}"
        if "tool_calls" in turn:
            turn["tool_calls"] = list(map(with_parsed_arguments, turn["tool_calls"]))
    return turns


class ChatWriter(ExitStack):
    """Writes conversations beside a corpus's texts."""

    def __init__(self, folder: Path, chat: ChatFormat, block_size: int, options: Options) -> None:
        super().__init__()
        if chat.layout is None:
            raise ModelError(
                Message(
                    "The answers cannot be found in what the chat template of {} writes, so "
                    "it cannot be tuned on conversations. Give a tokenizer with another "
                    "chat_template.jinja as --tokenizer.{}",
                    options.tokenizer or options.model,
                    Message(" The template says: {}", chat.failure) if chat.failure else "",
                )
            )
        self._folder, self._masks = folder, options.train_on == "answers"
        self._examples = Examples(chat, chat.layout, block_size + 1)
        self._rows, self._conversations, self.tokens = array("q"), 0, 0
        self._waiting = folder / "chat-tokens.bin"
        paths = self._waiting, folder / "mask.bin", folder / "questions.jsonl"
        self._ids, self._mask, self._questions = (self.enter_context(p.open("wb")) for p in paths)

    def __len__(self) -> int:
        return len(self._rows) // _COLUMNS

    def add(self, conversation: Conversation) -> Iterator[list[int]]:
        """Writes the conversation's examples, and yields the ids of each."""
        before, dropped = len(self), self._examples.dropped.total()
        for example in self._examples.of(for_the_template(conversation)):
            self._write(example)
            yield example.ids
        self._conversations += 1
        if len(self) == before and self._examples.dropped.total() == dropped:
            self._examples.dropped[_NO_ANSWER] += 1

    def _write(self, example: Example) -> None:
        mask = np.zeros(len(example.ids), np.bool_)
        for start, end in example.answers if self._masks else [(1, len(mask))]:
            mask[start:end] = True
        self._ids.write(np.array(example.ids, ID).tobytes())
        self._mask.write(mask.tobytes())
        self._questions.write(json.dumps(example.question).encode() + b"\n")
        start, self.tokens = self.tokens, self.tokens + len(mask)
        self._rows.extend((start, self.tokens, self._conversations, int(mask.sum())))

    def finish(self, tokens: IO[bytes]) -> None:
        """Appends the examples' ids to `tokens`, which holds those of the texts."""
        self.close()
        with self._waiting.open("rb") as file:
            shutil.copyfileobj(file, tokens)
        self._waiting.unlink()
        (self._folder / "chats.bin").write_bytes(np.array(self._rows, "<i8").tobytes())
        if dropped := +self._examples.dropped:
            report.notice(
                Message(
                    "Some conversations could not be used in full: {}.", summary.counts(dropped)
                )
            )
        if self._examples.failure:
            report.notice(Message("The model's chat template failed: {}", self._examples.failure))
