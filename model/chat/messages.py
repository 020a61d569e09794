"""Checks messages in OpenAI's form, and puts them in the form that templates expect."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mpu_compat.messages import Message

from .. import inputs
from ..errors import SettingError
from ..settings import MAX_PROMPT_CHARACTERS

Turn = dict[str, Any]  # has a role and a text as its content, and perhaps more
MAX_MESSAGES = 20_000
_ROLES = {"developer": "system", "function": "tool"}


def checked(given: Any) -> list[Turn]:
    """A text stands for one message of the user."""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MAX_MESSAGES:
        raise SettingError(
            Message("Give the messages as a list of 1 to {:,}.", MAX_MESSAGES), "messages"
        )
    turns = [_turn(message, number) for number, message in enumerate(given, 1)]
    inputs.as_text("".join(map(_all_text, turns)), MAX_PROMPT_CHARACTERS)
    return turns


def _all_text(turn: Turn) -> str:
    return (
        json.dumps(turn, ensure_ascii=False, default=str)
        if len(turn) > 2
        else turn["role"] + turn["content"]
    )


def _turn(message: Any, number: int) -> Turn:
    malformed = Message("Message {} must have a role, and text as its content.", number)
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise SettingError(malformed, "messages")
    content = message.get("content")
    if isinstance(content, list):
        parts: list[Any] = [
            part.get("text") if isinstance(part, dict) else None for part in content
        ]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    if not isinstance(content, str | None):
        raise SettingError(malformed, "messages")
    turn: Turn = {"role": _ROLES.get(role, role), "content": content or ""}
    kept = ("tool_call_id", "name") if turn["role"] == "tool" else ("reasoning_content",)
    turn |= {key: value for key in kept if (value := message.get(key)) and isinstance(value, str)}
    if (calls := message.get("tool_calls")) and isinstance(calls, list):
        turn["tool_calls"] = list(map(with_parsed_arguments, calls))
    return turn


def with_parsed_arguments(call: Any) -> Any:
    """OpenAI gives a call's arguments as JSON text, and templates take them as an object."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    return call


def leading_system(turns: list[Turn]) -> int:
    """Returns the number of system messages at the start."""
    return next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def exchange_starts(turns: list[Turn]) -> list[int]:
    """Returns the places where a conversation may be cut: each begins with the user's turn."""
    first = leading_system(turns)
    later = range(first + 1, len(turns))
    return [first, *(at for at in later if turns[at]["role"] == "user" != turns[at - 1]["role"])]
