"""Separates a reply's reasoning from its text, as the reply streams in."""

from typing import Literal

from .format import ChatFormat
from .prompts import ChatPrompt


class ReplySplitter:
    """The parts that `push` returns add up to `reasoning` and `text`. Tags are in neither."""

    def __init__(self, chat: ChatFormat, prompt: ChatPrompt, is_constrained: bool = False) -> None:
        self._opening, self._closing = chat.tags
        self._lead = chat.layout.lead if chat.layout else ""
        self._state: Literal["start", "reasoning", "after reasoning", "text"] = "start"
        if is_constrained or (prompt.in_text and not prompt.in_reasoning):
            self._state = "text"
        elif prompt.in_reasoning:
            self._state = "reasoning"
        self._is_fresh = prompt.text.rstrip().endswith(self._opening) or not prompt.in_reasoning
        self._held = ""  # may be the beginning of a tag
        self.reasoning = self.text = ""

    def push(self, piece: str, final: bool = False) -> tuple[str, str]:
        """Returns the new reasoning and the new text."""
        self._held, reasoning, text = self._held + piece, "", ""
        if self._state == "start":
            self._begin(final)
        if self._state == "reasoning":
            reasoning = self._take_reasoning(final)
        if self._state == "after reasoning":
            self._skip_to_text(final)
        if self._state == "text":
            text, self._held = self._held, ""
        self.reasoning, self.text = self.reasoning + reasoning, self.text + text
        return reasoning, text

    def _begin(self, final: bool) -> None:
        bare, lead = self._held.lstrip(), self._lead.strip()
        if bare.startswith(self._opening):
            self._state, self._held = "reasoning", bare.removeprefix(self._opening)
        elif bare.startswith(self._closing):  # the model has nothing to think about
            self._state, self._held = "after reasoning", bare.removeprefix(self._closing)
        elif lead and bare.startswith(lead):
            self._state = "after reasoning"
        elif final or not any(tag.startswith(bare) for tag in (self._opening, self._closing, lead)):
            self._state, self._held = "text", self._held.removeprefix(self._lead)

    def _take_reasoning(self, final: bool) -> str:
        if self._is_fresh and not self.reasoning:
            self._held = self._held.lstrip()
        reasoning, found, rest = self._held.partition(self._closing)
        if found:
            self._state, self._held = "after reasoning", rest
            return reasoning.rstrip()
        if not final:
            sizes = range(len(self._closing) - 1, -1, -1)
            begun = next(size for size in sizes if reasoning.endswith(self._closing[:size]))
            reasoning = reasoning[: len(reasoning) - begun].rstrip()
        self._held = self._held[len(reasoning) :]
        return reasoning

    def _skip_to_text(self, final: bool) -> None:
        """Drops the lead, and the header of a second message where a template has one."""
        bare, lead = self._held.lstrip(), self._lead.strip()
        if lead and lead in bare:
            bare, self._lead = bare.partition(lead)[2].lstrip(), ""
        elif lead and not final and bare[:1] in ("<", lead[0]) and len(bare) < len(lead) + 40:
            return
        self._held = bare
        if bare:
            self._state = "text"
