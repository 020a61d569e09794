"""Cuts a conversation into training examples, and marks the tokens that count in the loss.

Each answer that counts is preceded by exactly the prompt that would ask for it in a chat. So where
a template rewrites earlier turns, an answer that has lost its prompt gets an example of its own.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mpu_compat.messages import Message

from .format import ChatFormat, Layout
from .messages import Turn, exchange_starts, leading_system
from .renderer import TemplateFailed

_FEW_TURNS = 24  # a longer conversation is measured first, as rendering takes quadratic time
CUT_SHORT, TOO_LONG = (
    Message("answers longer than the block size"),
    Message("answers whose question fills the block size"),
)
NOT_FOUND = Message("answers that the chat template hides or refuses")
NO_REASONING = Message("reasoning that the chat template does not show")


class Example(NamedTuple):
    ids: list[int]
    answers: list[tuple[int, int]]  # spans of `ids`, each with its end-of-turn token
    question: list[Turn]  # the turns before the first answer
    is_whole: bool = True  # False if the template does not show the last answer's reasoning


def counts(turn: Turn) -> bool:
    """As in OpenAI's data, an answer of weight 0 is only context."""
    return turn["role"] == "assistant" and turn.get("weight") != 0


class Examples:
    """Makes examples of at most `most_tokens`. `dropped` counts the cut or skipped answers."""

    def __init__(self, chat: ChatFormat, layout: Layout, most_tokens: int) -> None:
        self._chat, self._ending, self._most = chat, layout.ending, most_tokens
        self._preamble = layout.preamble
        self._overhead = len(chat.spelling.encode(layout.asking + layout.lead + layout.between))
        self.dropped = Counter[str]()
        self.failure = ""  # the template's latest error

    def of(self, turns: list[Turn]) -> Iterator[Example]:
        """Cuts a long conversation before turns of the user, and repeats its system message."""
        system, starts = turns[: leading_system(turns)], exchange_starts(turns)
        exchanges = [turns[a:b] for a, b in zip(starts, [*starts[1:], len(turns)])]
        if len(turns) <= _FEW_TURNS and self._fit(whole := self._rendered(turns)):
            yield from self._kept(whole, turns)
            return
        sizes, room = list(map(self._estimate, exchanges)), self._most - self._estimate(system)
        first = 0
        while first < len(exchanges):
            end, used = first + 1, sizes[first]
            while end < len(exchanges) and (used := used + sizes[end]) <= room:
                end += 1
            while True:
                part = system + [turn for exchange in exchanges[first:end] for turn in exchange]
                if self._fit(found := self._rendered(part)) or end == first + 1:
                    break
                end -= max(1, (end - first) // 8)
            yield from self._kept(found, part)
            first = end

    def _estimate(self, turns: list[Turn]) -> int:
        text = " ".join(turn["content"] for turn in turns)
        return len(self._chat.spelling.encode(text)) + self._overhead * -(-len(turns) // 2)

    def _fit(self, examples: list[Example]) -> bool:
        return all(example.answers[-1][1] <= self._most for example in examples)

    def _kept(self, examples: list[Example], turns: list[Turn]) -> Iterator[Example]:
        """An answer that is cut short loses its end-of-turn token, so it teaches no early end."""
        wanted = sum(map(counts, self._chat.adapted(turns)[1:]))
        self.dropped[NOT_FOUND] += wanted - sum(len(example.answers) for example in examples)
        for ids, answers, question, is_whole in examples:
            self.dropped[NO_REASONING] += not is_whole
            kept = [(start, min(end, self._most)) for start, end in answers if start < self._most]
            self.dropped[TOO_LONG] += len(answers) - len(kept)
            self.dropped[CUT_SHORT] += sum(start < self._most < end for start, end in answers)
            if kept:
                yield Example(ids[: self._most], kept, question)

    def _rendered(self, turns: list[Turn]) -> list[Example]:
        turns = self._chat.adapted(turns)
        waiting = [at for at, turn in enumerate(turns) if at and counts(turn)]
        examples: list[Example] = []
        if not waiting:
            return examples
        try:
            cuts = [*((at, True) for at in waiting), (waiting[-1] + 1, False)]
            *texts, finished = self._chat.renderer.render(turns, cuts)
            prompts = dict(zip(waiting, texts))
            while waiting:
                if example := self._up_to_last(turns, waiting, prompts, finished):
                    examples.insert(0, example)
                if waiting:
                    [finished] = self._chat.renderer.render(turns, [(waiting[-1] + 1, False)])
        except TemplateFailed as error:
            self.failure = error.cause
        return examples

    def _up_to_last(
        self, turns: list[Turn], waiting: list[int], prompts: dict[int, str], finished: str
    ) -> Example | None:
        """Returns the example that ends with the last waiting answer.

        It also has every other answer that it shows after its own prompt.
        They are removed from `waiting`.
        """
        last = first = waiting.pop()
        if not (answer := self._chat.answer_after(prompts[last], finished, turns[last])):
            # Some templates move the system message into the last question, but only in a prompt.
            content = turns[last]["content"].strip()
            if "tool_calls" in turns[last] or content not in finished:
                return None
            answer = self._preamble + content + self._ending
        text, start = prompts[last] + answer, len(prompts[last])
        if not (end := self._end_of(turns[last], text, start, len(text))):
            has_spaces_first = self._ending[0].isspace()
            text = (text.rstrip() if has_spaces_first else text) + self._ending
            end = len(text)
        places = [start, end]
        for at in reversed(waiting.copy()):
            start = len(prompts[at])
            if text.startswith(prompts[at]) and (
                end := self._end_of_earlier(turns, at, text, start, places[0])
            ):
                places, first = [start, end, *places], at
                waiting.remove(at)
        ids, bounds = self._chat.spelling.encode_and_count(text, places)
        starts = (max(1, start) for start in bounds[::2])
        has_reasoning = self._chat.reasoning_of(turns[last]) in answer
        return Example(ids, list(zip(starts, bounds[1::2])), turns[:first], has_reasoning)

    def _end_of_earlier(
        self, turns: list[Turn], at: int, text: str, start: int, limit: int
    ) -> int | None:
        """Returns None if the answer has lost its reasoning there, or includes a tool's result."""
        if not (end := self._end_of(turns[at], text, start, limit)):
            return None
        learned, result = text[start:end], turns[at + 1]
        has_result = result["role"] == "tool" and result["content"].strip() in learned
        return end if self._chat.reasoning_of(turns[at]) in learned and not has_result else None

    def _end_of(self, answer: Turn, text: str, start: int, limit: int) -> int | None:
        """Returns where the answer's turn ends in `text`. The answer may quote the ending."""
        own = answer["content"].rpartition(self._chat.tags.closing)[2].strip()
        after = max(
            start, text.find(own, start, limit) + len(own) if own in text[start:limit] else 0
        )
        endings = (self._ending, *self._chat.spelling.end_names)
        ends = (at + len(one) for one in endings if (at := text.find(one, after, limit)) >= 0)
        return min(ends, default=None)
