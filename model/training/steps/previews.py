"""The samples of a run. Their prompts and seed never change, so only the model differs."""

from collections.abc import Iterator
from typing import NamedTuple

from ... import report
from ...chat.format import ChatFormat
from ...chat.messages import Turn
from ...engine import Model
from ...generation.chatting import Question
from ...settings import CHAT_DEFAULTS, parse_settings
from ...tokenization.base import Tokenizer
from ..data.samples import Samples
from ..learners.learner import Learner
from ..learners.origin import Origin
from ..options import Options

_TOKENS, _WORDS, _CHARACTERS = 60, 4, 40
_QUESTIONS = 2


class Preview(NamedTuple):
    prompt: str
    text: str
    is_reply: bool = False  # then `prompt` is the user's last message


class Previews:
    def __init__(
        self,
        learner: Learner,
        origin: Origin,
        samples: Samples,
        chat: ChatFormat | None,
        options: Options,
    ) -> None:
        self._learner, self._origin, self._chat = learner, origin, chat
        self._settings = {"max_new_tokens": _TOKENS, "seed": options.seed}
        self._prompt, self._questions = options.sample_prompt, list[list[Turn]]()
        if chat and self._prompt is None:
            self._questions = _questions(samples) or _questions_in_text(samples, chat)
        elif len(samples.corpus.chats):
            self._questions = [[{"role": "user", "content": self._prompt}]]
        if self._prompt is None and not self._questions:
            self._prompt = _first_words(samples, origin.tokenizer, options.line_by_line)

    def write(self) -> list[Preview]:
        """Returns replies to a few questions, or else one continuation, by the current weights."""
        self._learner.network.eval()
        with report.held_back():
            model = Model(self._learner.backend(), self._origin.tokenizer, self._origin.rows, {})
            if self._chat and self._questions:
                return list(self._replies(model, self._chat))
            [sample] = model.generate(self._prompt or "", **self._settings)
        return [Preview(sample.prompt, sample.text)]

    def _replies(self, model: Model, chat: ChatFormat) -> Iterator[Preview]:
        settings = parse_settings(self._settings, CHAT_DEFAULTS)
        for turns in self._questions:
            [reply] = model.replies_to(Question(chat, turns, settings, model.context))
            yield Preview(turns[-1]["content"], reply.text or reply.reasoning, is_reply=True)


def _questions(samples: Samples) -> list[list[Turn]]:
    """Returns the questions of a few conversations, preferably held-out ones."""
    chats = samples.corpus.chats
    for spans in (samples.held_out, samples.training):
        if starts := spans[chats.holds(spans[:, 0]), 0].tolist():
            spread = starts[:: -(-len(starts) // _QUESTIONS)]
            return [chats.question(start) for start in spread]
    return []


def _questions_in_text(samples: Samples, chat: ChatFormat) -> list[list[Turn]]:
    """Finds the user's messages in texts that were rendered with the chat template beforehand."""
    if not (layout := chat.layout):
        return []
    opening = layout.between.removeprefix(layout.ending).lstrip()
    if not (opening and layout.asking.strip()):
        return []
    for start, end in [*samples.held_out[:1].tolist(), *samples.training[:1].tolist()]:
        text = chat.tokenizer.decode(samples.corpus.read(start, end).tolist())
        turns = (part.partition(layout.asking) for part in text.split(opening)[1:])
        if found := [question for question, is_asked, _ in turns if is_asked]:
            return [[{"role": "user", "content": question}] for question in found[:_QUESTIONS]]
    return []


def _first_words(samples: Samples, tokenizer: Tokenizer, whole: bool) -> str:
    """Returns the first words of a sample, preferably a held-out one, to use as a prompt.

    Unless `whole` is set, a sample may start mid-line, so its partial start is skipped.
    """
    start, end = (samples.held_out if len(samples.held_out) else samples.training)[0].tolist()
    ids = samples.corpus.read(start, min(end, start + 500)).tolist()
    special = {*tokenizer.end_ids, *tokenizer.encode(""), tokenizer.unknown_id}
    special |= {tokenizer.start_id} if tokenizer.end_ids else set()
    text = tokenizer.decode([token for token in ids if token not in special]).replace("\ufffd", "")
    lines = [words for line in text.split("\n") if (words := line.split())] or [[]]
    if not whole and start:
        lines = lines[1:] or [lines[0][1:]]
    return " ".join(lines[0][:_WORDS])[:_CHARACTERS]
