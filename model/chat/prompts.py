"""Turns a conversation into a prompt that fits the model's context."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from mpu_compat.messages import Message

from ..errors import SettingError
from ..tokenization.base import shared_prefix
from ..window import window_start
from .format import ChatFormat
from .messages import Turn, exchange_starts, leading_system
from .renderer import TemplateFailed


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    ids: list[int]
    pinned: int  # the leading ids, those of the system message, that stay when the window slides
    in_reasoning: bool  # whether the reply begins inside the reasoning
    in_text: bool  # whether it continues a text that has begun
    left_out_turns: int
    left_out_tokens: int

    @property
    def notice(self) -> Message | None:
        if not self.left_out_turns:
            return None
        return Message(
            "The chat is longer than the model's context, so it does not see the "
            "first {:message|messages}.",
            self.left_out_turns,
        )


@dataclass(frozen=True)
class Asking:
    """How the reply is to be asked for."""

    new_tokens: int
    continues: bool = True  # whether a last message of the assistant is continued
    may_reason: bool = True  # a constrained reply has no room for reasoning
    values: dict[str, Any] | None = None  # further variables for the template


def prompt_for(chat: ChatFormat, turns: list[Turn], context: int, asking: Asking) -> ChatPrompt:
    """Leaves out the oldest whole turns if need be, but never the system message."""
    system, starts = turns[: leading_system(turns)], exchange_starts(turns)
    continues = asking.continues and turns[-1]["role"] == "assistant"
    continues &= "tool_calls" not in turns[-1]
    if continues and turns[-1]["content"] and not asking.may_reason:
        raise SettingError(
            "A reply cannot be continued under a schema, regex or grammar. Write it again.",
            "messages",
        )

    @cache
    def from_turn(start: int) -> tuple[str, list[int]]:
        text = _text_of(chat, chat.adapted(system + turns[start:]), continues, asking)
        seen = text.rstrip(" ") if continues and chat.tokenizer.spaces_lead else text
        return text, chat.spelling.encode(seen)

    room = context - min(asking.new_tokens, context // 4)
    start = _first_kept(starts, lambda start: len(from_turn(start)[1]), room)
    (text, ids), pinned = from_turn(start), 0
    if len(ids) + asking.new_tokens > context:
        other = chat.adapted([*system, {"role": "user", "content": "\N{SECTION SIGN}"}])
        opening = chat.spelling.encode(_text_of(chat, other, False, asking))
        pinned = min(shared_prefix(ids, opening), context // 2)
    in_text = continues and bool(turns[-1]["content"])
    in_reasoning = chat.leaves_reasoning_open(text)
    if continues:
        opening_tag, closing_tag = chat.tags
        own = turns[-1]["content"] or opening_tag * ("reasoning_content" in turns[-1])
        in_reasoning |= own.lstrip().startswith(opening_tag) and closing_tag not in own
    left_out = len(from_turn(starts[0])[1]) - len(ids)
    return ChatPrompt(text, ids, pinned, in_reasoning, in_text, start - starts[0], left_out)


def _first_kept(starts: list[int], tokens_from: Callable[[int], int], room: int) -> int:
    """Returns the first of `starts` from which the chat fits the `room`, or else the last one.

    Every new start invalidates the KV cache. So a quarter of the room is freed at a time, and the
    next few turns of the chat keep the same start.
    """
    whole = tokens_from(starts[0])
    if whole <= room:
        return starts[0]
    most = whole - window_start(whole, room)
    found = bisect_left(starts, True, key=lambda start: tokens_from(start) <= most)
    return starts[min(found, len(starts) - 1)]


def _text_of(chat: ChatFormat, turns: list[Turn], continues: bool, asking: Asking) -> str:
    if continues and len(turns) == 1:
        raise SettingError("There is no message to reply to. Begin with the user's.", "messages")
    [prompt] = chat.renderer.render(turns, [(len(turns) - continues, True)], asking.values)
    is_open, last = chat.leaves_reasoning_open(prompt), turns[-1]
    if continues and last["content"].strip():
        return prompt + _begun_answer(chat, prompt, turns, asking)
    if continues and (reasoning := last.get("reasoning_content")):
        return prompt + chat.tags.opening * (not is_open) + str(reasoning)
    if not asking.may_reason:  # the form begins where an answer's text does
        empty = [*turns[: len(turns) - continues], {"role": "assistant", "content": ""}]
        with suppress(TemplateFailed):
            return prompt + _begun_answer(chat, prompt, empty, asking).rstrip(" ")
    return prompt


def _begun_answer(chat: ChatFormat, prompt: str, turns: list[Turn], asking: Asking) -> str:
    """Returns the last message as training would have it, without the end of its turn."""
    last, (opening, closing), marker = turns[-1], chat.tags, "Ezx1"
    content = str(last["content"])
    if content.lstrip().startswith(opening) and closing not in content:
        return content.lstrip().removeprefix(opening * chat.leaves_reasoning_open(prompt))
    marked = [*turns[:-1], last | {"content": content + marker}]  # or a last space is trimmed
    [finished] = chat.renderer.render(marked, [(len(marked), False)], asking.values)
    begun, found, _ = (chat.answer_after(prompt, finished, marked[-1]) or "").rpartition(marker)
    return begun if found else content
