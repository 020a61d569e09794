"""Turns a model's Jinja chat template into the Go template that Ollama needs.

Nearly every template only puts fixed texts between the messages, chosen by the roles on either
side. Those texts are found by rendering short conversations, and the result is checked on longer
ones.
"""

from contextlib import suppress
from itertools import pairwise

from .format import ChatFormat
from .messages import Turn
from .renderer import TemplateFailed

_SYSTEM, _USER, _ASSISTANT, _START, _REPLY = "system", "user", "assistant", "start", "reply"
_CHECKED = (
    (_USER,),
    (_SYSTEM, _USER),
    (_USER, _ASSISTANT, _USER, _ASSISTANT, _USER),
    (_SYSTEM, _USER, _ASSISTANT, _USER, _ASSISTANT, _USER),
)
_PROBES = (  # the first that shows a pair of roles decides its text
    *_CHECKED,
    (_ASSISTANT, _USER),
    (_SYSTEM, _ASSISTANT, _USER),
    (_USER, _ASSISTANT, _SYSTEM, _USER),
    (_USER, _SYSTEM, _USER),
    (_USER, _USER),
)
_USUAL_BEFORE = {_SYSTEM: _ASSISTANT, _USER: _ASSISTANT, _ASSISTANT: _USER}


def _conversation(roles: tuple[str, ...]) -> list[Turn]:
    return [{"role": role, "content": f"Mzx{number}q"} for number, role in enumerate(roles)]


def quoted(text: str) -> str:
    """Returns a Go string. A Modelfile loses unprintable characters, so they are escaped."""
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    letters = (escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(letters)}"'


class GoTemplate:
    """Raises `TemplateFailed` if the template renders not even one question."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self.between: dict[tuple[str, str], str] = {}  # by the roles before and after the text
        self.first_prompt = self._rendered(_conversation((_USER,)))
        for roles in _PROBES:
            with suppress(TemplateFailed):
                self._learn(roles)

    def _rendered(self, turns: list[Turn]) -> str:
        turns = self._chat.adapted(turns)
        return self._chat.renderer.render(turns, [(len(turns), True)])[0]

    def _learn(self, roles: tuple[str, ...]) -> None:
        turns, texts = _conversation(roles), []
        rest = self._rendered(turns)
        for turn in turns:
            before, found, rest = rest.partition(turn["content"])
            if not found:
                return
            texts.append(before)
        for pair, text in zip(pairwise((_START, *roles, _REPLY)), [*texts, rest]):
            self.between.setdefault(pair, text)

    def _text(self, before: str, role: str) -> str:
        usual = self.between.get((_USUAL_BEFORE.get(role, _USER), role), "")
        return self.between.get((before, role), usual)

    def _as_ollama_renders(self, turns: list[Turn]) -> str:
        roles = (_START, *(turn["role"] for turn in turns), _REPLY)
        contents = [*(turn["content"] for turn in turns), ""]
        return "".join(self._text(*pair) + text for pair, text in zip(pairwise(roles), contents))

    def is_exact(self) -> bool:
        """Whether Ollama's prompts equal ours, with and without a system message."""
        try:
            return all(
                self._as_ollama_renders(turns) == self._rendered(turns)
                for turns in map(_conversation, _CHECKED)
            )
        except TemplateFailed:
            return False

    def drops_old_reasoning(self) -> bool:
        """Whether the Jinja template leaves out earlier answers' reasoning, as Go's cannot."""
        turns, (opening, closing) = _conversation((_USER, _ASSISTANT, _USER)), self._chat.tags
        turns[1]["content"] = f"{opening}\nRzx1\n{closing}\n\n{turns[1]['content']}"
        with suppress(TemplateFailed):
            return "Rzx1" not in self._rendered(turns)
        return False

    def source(self, without_start: str = "") -> str:
        """`without_start` is the text of a start token that Ollama will add by itself."""
        lead = self._chat.layout.lead if self._chat.layout else ""
        lines = [
            f'{{{{- $before := "{_START}" }}}}',
            "{{- range .Messages }}",
            '{{- $role := .Role }}{{ if eq $role "tool" }}{{ $role = "user" }}{{ end }}',
        ]
        for role in (_SYSTEM, _USER, _ASSISTANT):
            # Ollama keeps the space that a reply begins with, so it must not be written again.
            is_written = lead.isspace() and self._text(_USER, role).endswith(lead)
            optional = lead if role == _ASSISTANT and is_written else ""
            lines.append(f'{{{{- if eq $role "{role}" }}}}')
            for before in (_START, _SYSTEM, _USER, _ASSISTANT):
                text = self._text(before, role).removeprefix(without_start * (before == _START))
                lines.append(_only_if(f'eq $before "{before}"', text.removesuffix(optional)))
            has_no_lead = f'ne (printf "%.{len(optional)}s" .Content) {quoted(optional)}'
            lines += [_only_if(has_no_lead, optional), "{{- end }}"]
        lines += ["{{- .Content }}{{ $before = $role }}", "{{- end }}"]
        lines.append(_only_if(f'ne $before "{_ASSISTANT}"', self._text(_USER, _REPLY)))
        return "\n".join(filter(None, lines))


def _only_if(condition: str, text: str) -> str:
    return f"  {{{{- if {condition} }}}}{{{{ {quoted(text)} }}}}{{{{ end }}}}" if text else ""
