"""How a chat template lays a conversation out.

Few templates say where an answer begins and ends. So that is found by rendering a short probe, and
an answer is whatever the template writes between its generation prompt and the end of the turn.
"""

import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from ..tokenization.base import Tokenizer
from ..tokenization.chat_template import ChatTemplate
from ..tokenization.spelling import Spelling
from .messages import Turn, leading_system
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
_QUESTION, _ANSWER, _NEXT_QUESTION, _SYSTEM = "Qzx1", "Azx1", "Qzx2", "Szx1"
_FIRST_MARKER = re.compile(r"\A\s*(<\S*?>|\S+)")
_SPECIAL_LOOKING = re.compile(rb"<\S.*>|\[\S+]")


def _turns(*roles_and_contents: str) -> list[Turn]:
    pairs = zip(roles_and_contents[::2], roles_and_contents[1::2])
    return [{"role": role, "content": content} for role, content in pairs]


_PROBE = _turns("user", _QUESTION, "assistant", _ANSWER, "user", _NEXT_QUESTION)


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

    @cached_property
    def tags(self) -> ReasoningTags:
        """The tags around reasoning. A template may build them from parts."""
        for tags in _REASONING_TAGS:
            if tags.opening in self.template.source or self._shows(_PROBE[:1], tags.opening):
                return tags
        name = found[1] if (found := _THINK.search(self.template.source)) else "think"
        return ReasoningTags(f"<{name}>", f"</{name}>")

    def _shows(self, turns: list[Turn], *texts: str) -> bool:
        try:
            [prompt] = self.renderer.render(turns, [(len(turns), True)])
        except TemplateFailed:
            return False
        return all(text in prompt for text in texts)

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows(_turns("system", _SYSTEM, "user", _QUESTION), _SYSTEM)

    @cached_property
    def _takes_any_order(self) -> bool:
        turns = _turns("assistant", _ANSWER, "user", _QUESTION, "user", _NEXT_QUESTION)
        return self._shows(turns, _QUESTION, _NEXT_QUESTION)

    @cached_property
    def _takes_calls(self) -> bool:
        call = {
            "id": "a1b2c3d4e",
            "type": "function",
            "function": {"name": _ANSWER, "arguments": {}},
        }
        turns = [_PROBE[0], {"role": "assistant", "content": "", "tool_calls": [call]}, _PROBE[2]]
        return self._shows(turns, _ANSWER)

    def adapted(self, turns: list[Turn]) -> list[Turn]:
        """Rewrites what the template would refuse or drop, so that the model still sees it.

        A system message joins the first question, neighbouring turns of one role are joined, and
        tool calls are spelled out as JSON.
        """
        if (count := leading_system(turns)) and not self._takes_system:
            has_question = count < len(turns) and turns[count]["role"] == "user"
            text = "\n\n".join(turn["content"] for turn in turns[: count + has_question])
            turns = [*_turns("user", text), *turns[count + has_question :]]
        adapted: list[Turn] = []
        for turn in turns:
            if "tool_calls" in turn and not self._takes_calls:
                turn = _with_calls_as_text(turn)
            role, last = turn["role"], adapted[-1]["role"] if adapted else "system"
            opens_with_answer = role == "assistant" and last == "system"
            repeats = role == last and role in ("user", "assistant") and "tool_calls" not in turn
            if (opens_with_answer or repeats) and not self._takes_any_order:
                if opens_with_answer:
                    adapted += _turns("user", "")
                else:
                    turn = turn | {"content": f"{adapted.pop()['content']}\n{turn['content']}"}
            adapted.append(turn)
        return adapted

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
        own, found, _ = answer["content"].removeprefix(opening).partition(closing)
        reasoning = reasoning.strip() or answer.get("reasoning_content") or own * bool(found)
        return f"{reasoning.strip()}{closing}{rest}"

    @cached_property
    def layout(self) -> Layout | None:
        """It is None for a template in whose text the answers cannot be found."""
        try:
            prompt, finished, later = self.renderer.render(
                _PROBE, [(1, True), (2, False), (3, True)]
            )
        except TemplateFailed as error:
            self.failure = error.cause
            return None
        answer = self.answer_after(prompt, finished, _PROBE[1])
        if not answer or _ANSWER not in answer or _QUESTION not in prompt:
            return None
        preamble, _, tail = answer.partition(_ANSWER)
        between = later.partition(_ANSWER)[2].partition(_NEXT_QUESTION)[0]
        asking = prompt.rpartition(_QUESTION)[2]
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


def _with_calls_as_text(turn: Turn) -> Turn:
    calls: list[Any] = [
        c.get("function", c) if isinstance(c, dict) else c for c in turn["tool_calls"]
    ]
    lines = [turn["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
    kept = {key: value for key, value in turn.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, lines))}
