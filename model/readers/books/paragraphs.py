"""Collects the text of a document as paragraphs and lines."""

import re

_SPACES = re.compile(r"[ \t\n\r\f]+")
_INVISIBLE = dict.fromkeys(map(ord, "\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\ufeff\u2060"))
LINE, PARAGRAPH = 1, 2  # the line feeds that each break takes


class Paragraphs:
    """Breaks that follow each other merge, so nested and empty elements leave no gaps."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._break = 0
        self._gap = ""
        self._after_line_break = False

    def add(self, text: str) -> None:
        """Adds text in which any run of white space, line feeds included, means one space."""
        text = _SPACES.sub(" ", text)
        if text.startswith(" "):
            self.gap(" ")
        if self._break and not text.strip():  # a paragraph of no-break spaces is only a spacer
            return
        self.add_exactly(text.strip(" "))
        if text.endswith(" "):
            self.gap(" ")

    def add_run(self, text: str) -> None:
        """Adds a word processor's text. Spaces count, except at a paragraph's start or end."""
        if self._after_line_break and text.startswith("  "):  # the indent of code or of verse
            self.add_exactly(text)
            return
        words = (text.lstrip() if self._break else text).rstrip(" ")
        self.add_exactly(words)
        if text.endswith(" "):
            self.gap(" ")

    def add_exactly(self, text: str) -> None:
        if text := text.translate(_INVISIBLE):
            if self._parts:
                self._parts.append("\n" * self._break or self._gap)
            self._parts.append(text)
            self._break, self._gap, self._after_line_break = 0, "", False

    def gap(self, separator: str) -> None:
        """Separates the next text from the last, unless a break does. A tab outranks a space."""
        self._gap = min(self._gap or separator, separator)

    def end(self, kind: int = PARAGRAPH) -> None:
        self._break, self._after_line_break = max(self._break, kind), False

    def line_break(self) -> None:
        """Two in a row end a paragraph or a stanza."""
        self._break, self._after_line_break = min(self._break + 1, PARAGRAPH), True

    def text(self) -> str:
        return "".join(self._parts)
