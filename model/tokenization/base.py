"""What the rest of the package needs from a tokenizer."""

import json
import re
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any


class Tokenizer(ABC):
    name: str
    size: int  # ids from here on are padding
    start_id: int  # stands in for an empty prompt
    end_ids: tuple[int, ...] = ()
    banned_ids: tuple[int, ...] = ()
    unknown_id: int | None = None  # stands for what it has no token for
    spaces_lead = True  # a word's token carries the space before it
    spaces_trail = False  # a word's last token stands for the space after it

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write files that `AutoTokenizer` loads with the same ids."""

    @property
    def rows(self) -> int:
        """How many embedding rows it needs. An end token may lie past its own tokens."""
        return max([self.size - 1, *self.end_ids]) + 1

    def with_one_start(self, ids: list[int]) -> list[int]:
        """`encode` puts the start token before a text, even one that begins with it already."""
        start = self.encode("")
        return ids[len(start) :] if ids[: 2 * len(start)] == 2 * start else ids

    def unknown_characters(self, text: str) -> set[str]:
        """Those that it has no token for, not even one that stands for the unknown."""
        return set()

    def unsettled(self, text: str) -> int:
        """How many characters at the end of a decoded text a later token could still change."""
        return len(text) - len(text.rstrip("\ufffd"))  # half a character

    def fixed_piece(self, token: int) -> str | None:
        """What `token` adds to any settled text, leaving it settled; None if that may vary."""
        return None

    def piece(self, token: int) -> bytes:
        """What it usually adds to a text. That may be a part of a character."""
        if token not in self._known_pieces:
            self._known_pieces[token] = self._find_piece(token) if token < self.size else b""
        return self._known_pieces[token]

    @cached_property
    def _known_pieces(self) -> dict[int, bytes]:
        return {}

    def _find_piece(self, token: int) -> bytes:
        once, twice = self.decode([token]), self.decode([token, token])  # once, it loses its space
        if "\ufffd" in once and (raw := self._raw_piece(token)):
            return raw
        return (
            twice[: len(twice) - len(once)] if self.spaces_trail else twice[len(once) :]
        ).encode()

    def _raw_piece(self, token: int) -> bytes | None:
        """The bytes of a token that does not hold whole characters."""
        return None


def fallback_byte(name: str) -> bytes | None:
    """SentencePiece spells what it has no piece for as <0xD0> and the like."""
    return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else None


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def save_core(core: Any, folder: Path, roles: dict[str, str]) -> None:
    """`core` is one of the `tokenizers` library. The class that is named uses it as it is."""
    (folder / "tokenizer.json").write_text(core.to_str(), encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": core.encode_special_tokens,
    }
    write_json(folder / "tokenizer_config.json", config | roles)
