"""Fits a conversation to what a template can show. Training and chatting both go through this."""

import json
from functools import cached_property, partial
from typing import Any

from .messages import Turn, leading_system
from .probes import ANSWER, NEXT_QUESTION, PROBE, QUESTION, SYSTEM, shows, turns_of
from .renderer import Renderer

_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": ANSWER, "arguments": {}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class Adapter:
    """It probes the template for each ability when a conversation first needs that."""

    def __init__(self, renderer: Renderer) -> None:
        self._shows = partial(shows, renderer)

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows(turns_of("system", SYSTEM, "user", QUESTION), SYSTEM)

    @cached_property
    def _takes_any_order(self) -> bool:
        turns = turns_of("assistant", ANSWER, "user", QUESTION, "user", NEXT_QUESTION)
        return self._shows(turns, QUESTION, NEXT_QUESTION)

    @cached_property
    def _takes_calls(self) -> bool:
        return self._shows([PROBE[0], _CALLING, PROBE[2]], ANSWER)

    @cached_property
    def _takes_results(self) -> bool:
        result = {"role": "tool", "content": SYSTEM, "tool_call_id": _CALL["id"], "name": ANSWER}
        return self._shows([PROBE[0], _CALLING, result], SYSTEM)

    @cached_property
    def _takes_system_anywhere(self) -> bool:
        notes = [SYSTEM + place for place in "abc"]
        first, second, third = turns_of(*(part for note in notes for part in ("system", note)))
        return self._shows([first, second, *PROBE[:2], third, PROBE[2]], *notes)

    def adapted(self, turns: list[Turn]) -> list[Turn]:
        """Rewrites what the template would refuse or drop, so that the model still sees it."""
        return self._alternating(self._with_known_roles(self._with_one_system(turns)))

    def _with_one_system(self, turns: list[Turn]) -> list[Turn]:
        """Joins the leading system messages. If need be, they begin the first question."""
        count = leading_system(turns)
        if count and not self._takes_system:
            role, count = "user", count + (count < len(turns) and turns[count]["role"] == "user")
        elif count > 1 and not self._takes_system_anywhere:
            role = "system"
        else:
            return turns
        return [
            *turns_of(role, "\n\n".join(turn["content"] for turn in turns[:count])),
            *turns[count:],
        ]

    def _with_known_roles(self, turns: list[Turn]) -> list[Turn]:
        """Spells tool calls out, and gives their results and later system messages to the user."""
        first = leading_system(turns) + 1
        known = turns[:first]
        for turn in turns[first:]:
            if "tool_calls" in turn and not self._takes_calls:
                turn = _with_calls_as_text(turn)
            elif (turn["role"] == "tool" and not self._takes_results) or (
                turn["role"] == "system" and not self._takes_system_anywhere
            ):
                [turn] = turns_of("user", turn["content"])
            known.append(turn)
        return known

    def _alternating(self, turns: list[Turn]) -> list[Turn]:
        """Joins neighbouring turns of one role, and asks an empty question if none comes first."""
        joined: list[Turn] = []
        for turn in turns:
            role, last = turn["role"], joined[-1]["role"] if joined else "system"
            opens_with_answer = role == "assistant" and last == "system"
            repeats = role == last and role in ("user", "assistant") and "tool_calls" not in turn
            if (opens_with_answer or repeats) and not self._takes_any_order:
                if opens_with_answer:
                    joined += turns_of("user", "")
                else:
                    turn = turn | {"content": f"{joined.pop()['content']}\n{turn['content']}"}
            joined.append(turn)
        return joined


def _with_calls_as_text(turn: Turn) -> Turn:
    calls: list[Any] = [
        c.get("function", c) if isinstance(c, dict) else c for c in turn["tool_calls"]
    ]
    lines = [turn["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
    kept = {key: value for key, value in turn.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, lines))}
