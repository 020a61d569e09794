"""The passages that models are measured on. Each model encodes a passage in its own way."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...chat.examples import Examples
from ...chat.messages import Turn
from ...engine import Model
from ...tokenization.base import shared_prefix

_MOST_CHAT_TOKENS = 512


class Encoded(NamedTuple):
    ids: list[int]
    counted: list[bool]  # for each id, whether it is measured; the first never is


class Passage(Protocol):
    def encoded(self, model: Model) -> Encoded: ...


@dataclass(frozen=True)
class Tokens:
    """A run's sample, exactly as it was trained on."""

    ids: list[int]
    counted: list[bool]

    def encoded(self, model: Model) -> Encoded:
        """The base lacks the tokens that the run has added, and gets its start token for them."""
        start = model.tokenizer.start_id
        ids = [token if token < model.vocab else start for token in self.ids]
        return Encoded(ids, [False, *self.counted[1:]])


@dataclass(frozen=True)
class Text:
    """A text whose first word is given, so that every tokenizer is measured on the same rest."""

    text: str

    def encoded(self, model: Model) -> Encoded:
        first_word = re.match(r"\s*\S{0,20}", self.text)
        return _after(first_word[0] if first_word else "", self.text, model)


@dataclass(frozen=True)
class Chat:
    """A conversation whose last turn is measured. A model without a template reads a transcript."""

    turns: list[Turn]

    def encoded(self, model: Model) -> Encoded:
        chat = model.chat_format if model.chat_template else None
        if not (chat and chat.layout):
            asking = transcript(self.turns[:-1])
            return _after(asking, f"{asking} {self.turns[-1]['content']}", model)
        examples = Examples(chat, chat.layout, min(model.context, _MOST_CHAT_TOKENS))
        for example in list(examples.of(self.turns))[-1:]:
            start, end = example.answers[-1]
            end -= example.ids[end - 1] in (*chat.stop_ids, *model.tokenizer.end_ids)
            return Encoded(example.ids, [start <= at < end for at in range(len(example.ids))])
        return Encoded([], [])


def transcript(turns: list[Turn]) -> str:
    """Returns a prompt that asks a model without a chat template for the next answer."""
    lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns]
    return "\n".join([*lines, "Assistant:"])


def _after(given: str, whole: str, model: Model) -> Encoded:
    ids = model.tokenizer.with_one_start(model.encode(whole))
    first = max(1, shared_prefix(model.prompt_ids(given), ids))
    return Encoded(ids, [at >= first for at in range(len(ids))])
