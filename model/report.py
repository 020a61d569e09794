"""Sends notices and progress to the current listener. Without a listener, notices are logged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import Protocol

from mpu_compat.messages import Message

from .hub_names import with_ids


class Notice(Message):
    """A notice that code acts on is told apart by its type, never by its text."""


class WindowSlid(Notice):
    context: int

    @staticmethod
    def at(context: int) -> "WindowSlid":
        notice = WindowSlid(
            "The text is longer than the model's context of {} tokens, so it sees only "
            "the latest part.",
            context,
        )
        notice.context = context
        return notice


class ReadAs(Notice):
    """A file was decoded with a detected encoding that is not Unicode."""

    encoding: str

    @staticmethod
    def of(name: str, encoding: str, first_line: str) -> "ReadAs":
        notice = ReadAs(
            "Reading {} as {}, which gives “{}”. If that is wrong, give --encoding.",
            name,
            encoding,
            first_line,
        )
        notice.encoding = encoding
        return notice


class Logged(Notice):
    """A notice that repeats in words what the log of a training run holds."""

    @classmethod
    def of(cls, message: Message) -> "Logged":
        return cls(message.template, *message.arguments)


class Stage(StrEnum):
    """The labels of progress, apart from downloads."""

    UNPACKING = "Unpacking files"
    LOADING = "Loading weights"
    MEASURING = "Measuring the head count"
    TUNING = "Tuning the kernels for this GPU"
    SCORING = "Scoring tokens"
    WRITING = "Writing weights"
    TOKENISING = "Reading the texts"
    PREPARING_REPLAY = "Sampling texts from the base, for replay"
    TRAINING = "Training"
    JUDGING = "Measuring for the report"


class Listener(Protocol):
    def notice(self, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class _Collector(list[str]):
    def notice(self, message: str) -> None:
        self.append(message)

    def progress(self, label: str, done: int, total: int) -> None:
        """Ignores progress, which is not shown while notices are held back."""


@contextmanager
def held_back() -> Iterator[list[str]]:
    """Collects notices instead of showing them. The caller can pass them on or drop them."""
    with listening(collector := _Collector()):
        yield collector


def current() -> Listener | None:
    return _listener.get()


def notice(message: str) -> None:
    message = with_ids(message)
    if (listener := current()) is not None:
        listener.notice(message)
    else:
        logging.getLogger("solotron").warning(message)


def progress(label: str, done: int, total: int) -> None:
    if (listener := current()) is not None:
        listener.progress(label, done, total)
