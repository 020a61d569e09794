"""The saved chats of the Chat tab and the `chat` command. Each file is valid training data."""

import textwrap
from typing import Any

from pydantic import Field

from app.ui.drafts import MAX_CHARACTERS
from app.ui.shelf import Item, Refusals, Shelf
from model import ModelError
from mpu_compat.messages import Message

FORMAT = 1


class Chat(Item):
    messages: list[dict[str, Any]]  # in OpenAI's form
    settings: dict[str, Any] = Field({})

    def content(self) -> Any:
        return self.messages, self.settings

    def beginning(self) -> str:
        texts = [message.get(key) for message in self.messages for key in ("role", "content")]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError
        return _first_question(self.messages)[:80]

    def check_length(self) -> None:
        if sum(len(str(message.get("content"))) for message in self.messages) > MAX_CHARACTERS:
            raise ModelError(
                Message("A chat can have {:,} characters at most. Begin a new one.", MAX_CHARACTERS)
            )


# The deleted chats are hidden, so that training on the folder leaves them out.
shelf = Shelf(
    Chat,
    FORMAT,
    "chats",
    ".deleted",
    Refusals(
        Message("That chat is no longer there. Another tab may have moved it."),
        Message("Another tab has changed this chat. Look at it, and try again."),
        Message("There is a chat called {} already. Choose another name.", ""),
    ),
)


def _first_question(messages: list[dict[str, Any]]) -> str:
    return next((str(one["content"]) for one in messages if one["role"] == "user"), "")


def name_for(messages: list[dict[str, Any]]) -> str:
    words = _first_question(messages)[:200].encode(errors="replace").decode()
    return next(iter(textwrap.wrap(words.strip(), 40)), "Chat")


def latest() -> Chat:
    if not (entries := [entry for entry in shelf.listed() if not entry.unreadable]):
        raise ModelError("No chat has been saved yet. Begin a new one.")
    return shelf.load(entries[0].id)
