"""What the rest of the package needs from a tokenizer."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Any

from ..files.whole_files import write_json

END = "<|endoftext|>"  # GPT-2's end token, and the name of any end token that has no text


class Tokenizer(ABC):
    name: str
    size: int  # ids from here on are padding
    start_id: int  # stands in for an empty prompt
    end_ids: tuple[int, ...] = ()
    banned_ids: tuple[int, ...] = ()
    special_ids: tuple[int, ...] = ()  # of tokens that stand for no text, such as a chat's markers
    unknown_id: int | None = None  # the id of the unknown token, if there is one
    spaces_lead = True  # a word's token carries the space before it
    spaces_trail = False  # a word's last token stands for the space after it

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Writes files that `AutoTokenizer` loads with the same ids."""

    def encode_and_count(self, text: str, places: list[int]) -> tuple[list[int], list[int]]:
        """Returns the ids, and how many of them lie wholly before each of `places` in the text."""
        ids = self.encode(text)
        prefixes = (self.encode(text[:place]) for place in places)
        return ids, [shared_prefix(ids, prefix) for prefix in prefixes]

    @property
    def rows(self) -> int:
        """The number of embedding rows needed. An end token's id may be `size` or more."""
        return max([self.size - 1, *self.end_ids]) + 1

    def with_one_start(self, ids: list[int]) -> list[int]:
        """Removes the duplicate start token that `encode` adds to a text that begins with one."""
        start = self.encode("")
        return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids

    def unknown_characters(self, text: str) -> set[str]:
        """Returns the characters that `encode` drops, having no token or unknown token for them."""
        return set()

    def unsettled(self, text: str) -> int:
        """Returns how many characters at the end of a decoded text a later token could change."""
        return len(text) - len(text.rstrip("\ufffd"))  # an incomplete UTF-8 character

    def fixed_piece(self, token: int) -> str | None:
        """Returns the text that `token` adds after any final text, or None if context matters."""
        return None

    def piece(self, token: int) -> bytes:
        """Returns the bytes that `token` usually adds. They may be part of a UTF-8 character."""
        if token not in self._known_pieces:
            self._known_pieces[token] = self._find_piece(token) if token < self.size else b""
        return self._known_pieces[token]

    @cached_property
    def _known_pieces(self) -> dict[int, bytes]:
        return {}

    def _find_piece(self, token: int) -> bytes:
        # A token that is decoded alone loses its space, so it is also decoded after itself.
        once, twice = self.decode([token]), self.decode([token, token])
        if "\ufffd" in once and (raw := self._raw_piece(token)):
            return raw
        return (
            twice[: len(twice) - len(once)] if self.spaces_trail else twice[len(once) :]
        ).encode()

    def _raw_piece(self, token: int) -> bytes | None:
        """Returns the bytes of a token that does not hold whole characters."""
        return None


def shared_prefix(a: list[int], b: list[int]) -> int:
    most = min(len(a), len(b))
    if not most or a[0] != b[0]:
        return 0
    if a[:most] == b[:most]:
        return most
    return bisect_left(range(most), True, key=lambda n: a[: n + 1] != b[: n + 1])


def fallback_byte(name: str) -> bytes | None:
    """Returns the byte of a byte-fallback token such as <0xD0>, or None for any other token."""
    return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else None


def save_core(core: Any, folder: Path, roles: dict[str, str]) -> None:
    """Saves a `tokenizers.Tokenizer`, naming a transformers class that loads it unchanged."""
    (folder / "tokenizer.json").write_text(core.to_str(), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": core.encode_special_tokens,
    }
    write_json(folder / "tokenizer_config.json", config | roles)
