"""How a chat template lays a conversation out.

Few templates say where an answer begins and ends. So that is found by rendering a short probe, and
an answer is whatever the template writes between its generation prompt and the end of the turn.
"""

import re
from functools import cached_property
from typing import NamedTuple

from ..tokenization.base import Tokenizer
from ..tokenization.chat_template import ChatTemplate
from ..tokenization.spelling import Spelling
from .adapting import Adapter
from .messages import Turn
from .probes import ANSWER, NEXT_QUESTION, PROBE, QUESTION, shows
from .renderer import Renderer, TemplateFailed


class ReasoningTags(NamedTuple):
    opening: str
    closing: str


_REASONING_TAGS = (  # those that are not a kind of <think>
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|>"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningTags("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
_THINK = re.compile(r"</((\w+:)?think(:\w+)?)>")
_FIRST_MARKER = re.compile(r"\A\s*(<\S*?>|\S+)")
_SPECIAL_LOOKING = re.compile(rb"<\S.*>|\[\S+]")


class Layout(NamedTuple):
    """The texts that a template puts around an answer."""

    asking: str  # between a question and the start of the reply
    preamble: str  # what a reply without reasoning has before its text
    lead: str  # what of that comes after any closing tag
    ending: str  # what follows an answer, up to the token or the text that ends the turn
    between: str  # all that lies between an answer and the next question


class ChatFormat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self.tokenizer = template, tokenizer
        self.failure = ""  # the template's own error, if that is why there is no `layout`
        self.renderer, self.spelling = (
            Renderer(template),
            Spelling(tokenizer, template.special_tokens),
        )
        self.adapted = Adapter(self.renderer).adapted

    @cached_property
    def tags(self) -> ReasoningTags:
        """The tags around reasoning. A template may build them from parts."""
        for tags in _REASONING_TAGS:
            if tags.opening in self.template.source or shows(
                self.renderer, PROBE[:1], tags.opening
            ):
                return tags
        name = found[1] if (found := _THINK.search(self.template.source)) else "think"
        return ReasoningTags(f"<{name}>", f"</{name}>")

    def leaves_reasoning_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.tags.opening)

    def answer_after(self, prompt: str, finished: str, answer: Turn) -> str | None:
        """Returns what the model should write after `prompt`, to the end of `finished`.

        `finished` is the rendering with the answer. Many reasoning templates end a prompt with tags
        that they leave out there, so those are mended. Any other difference gives None.
        """
        opening, closing = self.tags
        if finished.startswith(prompt):
            text = finished[len(prompt) :]
            return (
                closing + text
                if self.leaves_reasoning_open(prompt) and closing not in text
                else text
            )
        before, found, after = prompt.rpartition(opening)
        if not found or after.strip() not in ("", closing) or not finished.startswith(before):
            return None
        text = finished[len(before) :].lstrip().removeprefix(opening)
        reasoning, found, rest = text.partition(closing)
        if not (found and answer["content"].rpartition(closing)[2].strip() in rest):
            reasoning, rest = "", text
        if after.strip():
            return rest
        return f"{reasoning.strip() or self.reasoning_of(answer)}{closing}{rest}"

    def reasoning_of(self, answer: Turn) -> str:
        """Returns an answer's reasoning, whether it has a field of its own or is in the text."""
        own, found, _ = (
            answer["content"].lstrip().removeprefix(self.tags.opening).partition(self.tags.closing)
        )
        return str(answer.get("reasoning_content") or own * bool(found)).strip()

    @cached_property
    def layout(self) -> Layout | None:
        """It is None for a template in whose text the answers cannot be found."""
        try:
            prompt, finished, later = self.renderer.render(
                PROBE, [(1, True), (2, False), (3, True)]
            )
        except TemplateFailed as error:
            self.failure = error.cause
            return None
        answer = self.answer_after(prompt, finished, PROBE[1])
        if not answer or ANSWER not in answer or QUESTION not in prompt:
            return None
        preamble, _, tail = answer.partition(ANSWER)
        between = later.partition(ANSWER)[2].partition(NEXT_QUESTION)[0]
        asking = prompt.rpartition(QUESTION)[2]
        # A template may add the generation prompt even after an answer.
        ending = self._ending(tail.removesuffix(_FIRST_MARKER.sub("", asking)), between)
        lead = preamble.rpartition(self.tags.closing)[2]
        return Layout(asking, preamble, lead, ending, between) if ending else None

    def _ending(self, tail: str, between: str) -> str:
        """`tail` follows the last answer, and `between` an earlier one.

        Some templates end a turn only by beginning the next, and some with plain text.
        """
        for text in (tail, between):
            ends = [text.find(name) + len(name) for name in self.spelling.end_names if name in text]
            if ends:
                return text[: min(ends)]
        first_marker = _FIRST_MARKER.match(between)
        return tail.rstrip() or (first_marker[0] if first_marker else between)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The token that ends a turn, if the model's files do not list it as an end token."""
        last = self.spelling.encode(self.layout.ending)[-1:] if self.layout else []
        special = (i for i in last if _SPECIAL_LOOKING.fullmatch(self.tokenizer.piece(i).strip()))
        return tuple(token for token in special if token not in self.tokenizer.end_ids)

    @cached_property
    def stop_strings(self) -> tuple[str, ...]:
        """The part of a turn's ending that is not a token at which generation stops anyway."""
        ending = self.layout.ending if self.layout else ""
        names = [*self.spelling.end_names, *(self.tokenizer.decode([i]) for i in self.stop_ids)]
        if last := next((name for name in names if ending.endswith(name)), None):
            ending = ending.removesuffix(last).rstrip()
        return (ending,) if ending else ()
