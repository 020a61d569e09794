"""Encodes text that spells its own special tokens out, as a rendered chat does."""

import re
from collections.abc import Mapping

from . import long_texts
from .base import END, Tokenizer, shared_prefix


class Spelling:
    """An encoder that adds no start token.

    Some tokenizers, such as ruGPT2's and SentencePiece, take the names of their start and end
    tokens for ordinary text. Those are matched here. `roles` gives the names that a template uses.
    """

    def __init__(self, tokenizer: Tokenizer, roles: Mapping[str, str]) -> None:
        self._tokenizer, self._prefix = tokenizer, len(tokenizer.encode(""))
        self._unmatched: dict[str, int] = {}
        self.end_names = [name for token in tokenizer.end_ids if (name := self.name_of(token))]
        end = (*tokenizer.end_ids, tokenizer.start_id)[0]
        self.end_name = self.name_of(end) or END
        if not self.name_of(end):
            self._unmatched = dict.fromkeys([END, roles.get("eos_token", END)], end)
            self.end_names += self._unmatched if tokenizer.end_ids else ()
        if (start := roles.get("bos_token")) and not self.name_of(tokenizer.start_id):
            self._unmatched.setdefault(start, tokenizer.start_id)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, self._unmatched)) or '(?!)'})")

    def name_of(self, token: int) -> str | None:
        """Returns the token's text, or None if the tokenizer would not encode that as the token."""
        name = self._tokenizer.decode([token])
        return name if name and self._plain(name) == [token] else None

    def _plain(self, text: str) -> list[int]:
        return long_texts.encode(self._tokenizer, text)[self._prefix :]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._pattern.split(text):
            ids += [self._unmatched[part]] if part in self._unmatched else self._plain(part)
        return ids

    def encode_and_count(self, text: str, places: list[int]) -> tuple[list[int], list[int]]:
        """As the tokenizer's method of this name."""
        if self._unmatched and self._pattern.search(text):
            ids = self.encode(text)
            return ids, [shared_prefix(ids, self.encode(text[:place])) for place in places]
        ids, counts = self._tokenizer.encode_and_count(text, places)
        return ids[self._prefix :], [count - self._prefix for count in counts]
