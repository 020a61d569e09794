"""What the readers give: texts, conversations, and an account of each file."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]


class Turn(NamedTuple):
    role: Role
    content: str
    name: str | None = None  # of the person, in a chat export
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    weight: int | None = None  # 0 for an answer that is context, and is not to be learned


@dataclass(frozen=True)
class Conversation:
    """The one form of every chat export and every data set of dialogues."""

    turns: list[Turn]

    def as_messages(self) -> list[dict[str, Any]]:
        """Returns the turns in OpenAI's form."""
        return [{k: v for k, v in turn._asdict().items() if v is not None} for turn in self.turns]

    def as_text(self) -> str:
        """Returns a transcript, with each turn after its speaker's name or its role."""
        lines = []
        for role, content, name, calls, *_ in self.turns:
            said = [content, json.dumps(calls, ensure_ascii=False) if calls else ""]
            lines.append(f"{name or role.capitalize()}: {' '.join(filter(None, said))}")
        return "\n".join(lines)


Text = Iterable[str]  # in parts, so that a large file is never in memory whole
Document = Text | Conversation


def parts_of(document: Document) -> Text:
    return [document.as_text()] if isinstance(document, Conversation) else document


@dataclass
class Account:
    """What was read from one file. The readers fill it in as they go."""

    name: str
    format: str
    encoding: str | None = None
    texts: int = 0
    conversations: int = 0
    characters: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # parts of the file, by their kind
    notes: list[str] = field(default_factory=list)  # whole sentences that name the file

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
