"""Turns the messages of a chat into conversations, in which one person is the assistant."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from mpu_compat.messages import Message

from ...errors import SettingError, first_of
from ..content import Account, Conversation, Document, Turn

LONG_PAUSE_SECONDS = 3 * 3600
MAX_MESSAGES = 2000  # of one conversation: a busy group never pauses
SERVICE, FORWARDS = Message("service messages"), Message("forwarded messages")
MEDIA = Message("messages without text")


class Said(NamedTuple):
    speaker: str
    text: str
    time: float | None  # in seconds, from any origin


class Chat(NamedTuple):
    messages: Iterable[Said]  # to be consumed before the next chat is requested
    is_channel: bool = False
    title: str | None = None  # if only this name writes, the chat is a channel
    owner: str | None = None  # of the account, if the export says who that is


@dataclass
class Speakers:
    """Who writes in the chats. It is counted in a first pass, before anything is read."""

    totals: Counter[str] = field(default_factory=Counter)
    owners: set[str] = field(default_factory=set)

    def count(self, chat: Chat) -> set[str] | None:
        """Returns those who write in a chat, or None if it is a channel."""
        counts = Counter(message.speaker for message in chat.messages)
        if chat.is_channel or set(counts) == {chat.title}:
            return None
        self.totals += counts
        self.owners |= {chat.owner} if chat.owner else set()
        return set(counts)

    def choose(self, wanted: str | None) -> str | None:
        """Returns the speaker that `wanted` names, or the only plausible one, or None."""
        if wanted is None:
            plausible = self.owners & self.totals.keys() or self.totals.keys()
            return next(iter(plausible)) if len(plausible) == 1 else None
        key = wanted.casefold().split()
        for matches in (
            [name for name in self.totals if name == wanted],
            [name for name in self.totals if name.casefold().split() == key],
            [name for name in self.totals if name.casefold().split()[: len(key)] == key],
        ):
            if len(matches) == 1:
                return matches[0]
        return None

    def listed(self, most: int = 20) -> str:
        return first_of([f"{name[:60]} ({n})" for name, n in self.totals.most_common()], most)

    def unclear(self, wanted: str | None) -> SettingError:
        if wanted is None:
            message = Message(
                "Give --speaker, the person whom the model should learn to write like. The "
                "speakers, with their numbers of messages, are {}.",
                self.listed(),
            )
        else:
            message = Message(
                "{} is not the name of exactly one speaker. Give --speaker one of {}.",
                repr(wanted),
                self.listed(),
            )
        return SettingError(message, "speaker")


def _between_pauses(messages: Iterable[Said]) -> Iterator[list[Said]]:
    run: list[Said] = []
    last_time = None
    for message in messages:
        is_late = None not in (last_time, message.time) and (
            (message.time or 0) - (last_time or 0) >= LONG_PAUSE_SECONDS
        )
        if run and (is_late or len(run) == MAX_MESSAGES):
            yield run
            run = []
        run.append(message)
        last_time = message.time
    if run:
        yield run


def documents(
    chat: Chat, members: set[str] | None, speaker: str | None, account: Account
) -> Iterator[Document]:
    """`members` is what `Speakers.count` gave. With no `speaker`, everyone is a user."""
    if members is None:
        yield from ([message.text] for message in chat.messages)
        return
    for run in _between_pauses(chat.messages):
        is_silent = speaker is not None and all(said.speaker != speaker for said in run)
        if is_silent and (len(members) > 2 or speaker not in members):
            account.left_out[Message("conversations without the speaker")] += 1
            continue
        yield Conversation(
            [
                Turn(
                    "assistant" if name == speaker else "user",
                    "\n".join(s.text for s in said),
                    name,
                )
                for name, said in groupby(run, key=lambda said: said.speaker)
            ]
        )
