"""The samples of a run. Their prompts and seed never change, so only the model differs."""

from collections.abc import Iterator
from itertools import islice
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
        found = prompts(samples, origin.tokenizer, chat, options, _QUESTIONS)
        self._questions = [prompt for prompt in found if not isinstance(prompt, str)]
        self._prompt = found[0] if isinstance(found[0], str) else ""

    def write(self) -> list[Preview]:
        """Returns replies to a few questions, or else one continuation, by the current weights."""
        self._learner.network.eval()
        with report.held_back():
            model = Model(self._learner.backend(), self._origin.tokenizer, self._origin.rows, {})
            if self._chat and self._questions:
                return list(self._replies(model, self._chat))
            [sample] = model.generate(self._prompt, **self._settings)
        return [Preview(sample.prompt, sample.text)]

    def _replies(self, model: Model, chat: ChatFormat) -> Iterator[Preview]:
        settings = parse_settings(self._settings, CHAT_DEFAULTS)
        for turns in self._questions:
            [reply] = model.replies_to(Question(chat, turns, settings, model.context))
            yield Preview(turns[-1]["content"], reply.text or reply.reasoning, is_reply=True)


def prompts(
    samples: Samples, tokenizer: Tokenizer, chat: ChatFormat | None, options: Options, count: int
) -> list[str | list[Turn]]:
    """Returns up to `count` questions or beginnings, preferably from held-out samples."""
    if (given := options.sample_prompt) is not None:
        return [[{"role": "user", "content": given}] if len(samples.corpus.chats) else given]
    if chat and (asked := _questions(samples, count) or _questions_in_text(samples, chat)):
        return [*asked[:count]]
    spans = [*samples.held_out[:count].tolist(), *samples.training[:count].tolist()]
    found = (_first_words(samples, span, tokenizer, options.line_by_line) for span in spans)
    return [*islice(dict.fromkeys(found), count)]


def _questions(samples: Samples, count: int) -> list[list[Turn]]:
    """Returns the questions of a few conversations, preferably held-out ones."""
    chats = samples.corpus.chats
    for spans in (samples.held_out, samples.training):
        if starts := spans[chats.holds(spans[:, 0]), 0].tolist():
            spread = starts[:: -(-len(starts) // count)]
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
            return [[{"role": "user", "content": question}] for question in found]
    return []


def _first_words(samples: Samples, span: list[int], tokenizer: Tokenizer, whole: bool) -> str:
    """Returns the first words of a sample, to use as a prompt.

    Unless `whole` is set, a sample may start mid-line, so its partial start is skipped.
    """
    start, end = span
    ids = samples.corpus.read(start, min(end, start + 500)).tolist()
    special = {*tokenizer.end_ids, *tokenizer.encode(""), tokenizer.unknown_id}
    special |= {tokenizer.start_id} if tokenizer.end_ids else set()
    text = tokenizer.decode([token for token in ids if token not in special]).replace("\ufffd", "")
    return opening_words(text, may_be_cut=not whole and start > 0)


def opening_words(text: str, may_be_cut: bool = False) -> str:
    lines = [words for line in text.split("\n") if (words := line.split())] or [[]]
    if may_be_cut:
        lines = lines[1:] or [lines[0][1:]]
    return " ".join(lines[0][:_WORDS])[:_CHARACTERS]
