"""The chat template that lies beside a tokenizer. It is only read here, never run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..checkpoints.options import as_options, read_text
from .declarations import Declarations

_FILE = "chat_template.jinja"


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]  # bos_token and the like, which templates refer to

    @classmethod
    def beside(cls, tokenizer: Path) -> Self | None:
        declared, file = Declarations.read(tokenizer.parent), tokenizer.with_name(_FILE)
        source = read_text(file) if file.is_file() else declared.settings.get("chat_template")
        if isinstance(source, list):
            named = map(as_options, source)
            source = next(
                (one.get("template") for one in named if one.get("name") == "default"), ""
            )
        if not source or not isinstance(source, str):
            return None
        return cls(source.encode(errors="replace").decode(), declared.roles)

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.source, encoding="utf-8", newline="")
