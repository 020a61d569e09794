"""What the rest of the package needs from a tokenizer."""

import json
from pathlib import Path
from typing import Any, Protocol


class Tokenizer(Protocol):
    name: str
    size: int  # ids from here on are padding
    start_id: int  # stands in for an empty prompt
    end_ids: tuple[int, ...]
    banned_ids: tuple[int, ...]

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def unsettled(self, text: str) -> int:
        """How many characters at the end of a decoded text a later token could still change."""

    def fixed_piece(self, token: int) -> str | None:
        """What `token` adds to any settled text, leaving it settled; None if that may vary."""

    def save(self, folder: Path) -> None:
        """Write files that `AutoTokenizer` loads with the same ids."""


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
