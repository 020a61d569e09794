"""A few excerpts of a file, to show what training would read."""

import random
from collections.abc import Iterator

from ...readers.content import Conversation, Document

_COUNT, CHARACTERS = 3, 400


class Excerpts:
    """Keeps the beginning of a file, and a few excerpts from random places in the rest."""

    def __init__(self) -> None:
        self.kept: list[str] = []  # one that goes on has a character more than `CHARACTERS`
        self._seen, self._random = 0, random.Random(0)

    def watching(self, document: Document) -> Iterator[str]:
        """Yields a text's parts, or nothing for a conversation, and keeps some of either."""
        if isinstance(document, Conversation):
            self._offer(document.as_text())
            return
        for number, part in enumerate(document):
            if number == 0:
                self._offer(part)
            if len(part) > 4 * CHARACTERS and (start := part.find("\n", len(part) // 2) + 1):
                self._offer(part[start:].lstrip("\n"))
            yield part

    def _offer(self, text: str) -> None:
        self._seen += 1
        if len(self.kept) < _COUNT:
            self.kept.append(text[: CHARACTERS + 1])
        elif (place := self._random.randrange(1, self._seen)) < _COUNT:
            self.kept[place] = text[: CHARACTERS + 1]

    def shown(self) -> list[str]:
        return list(map(with_ellipsis, self.kept))


def with_ellipsis(excerpt: str) -> str:
    return excerpt[:CHARACTERS] + "…" * (len(excerpt) > CHARACTERS)
