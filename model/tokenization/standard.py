"""Tokenizers that the `tokenizers` library runs, with truncation, padding and dropout off."""

import json
import re
from bisect import bisect_right
from itertools import takewhile
from pathlib import Path
from typing import Any

from tokenizers import decoders, processors

from ..checkpoints.record import TextHints
from ..files.whole_files import write_json
from .base import END, Tokenizer, fallback_byte, save_core
from .cores import byte_letters, within_rows
from .declarations import ROLES, Declarations

_PADDING = "<|padding {}|>"
_PIECES = [
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]
_CHINESE = "\u3001-\u30ff\u3400-\u9fff\uff01-\uff5e"  # with kana and full-width punctuation
_SPACE_IN_CHINESE = re.compile(f"(?<=[{_CHINESE}]) (?=[{_CHINESE}])")


class StandardTokenizer(Tokenizer):
    def __init__(
        self, name: str, core: Any, declared: Declarations, rows: int, hints: TextHints
    ) -> None:
        prefix = [token for token in _prefix_of(core) if token < rows]
        self.name, self._core = name, within_rows(core, rows)
        core = self._core
        core.no_truncation()
        core.no_padding()
        if getattr(core.model, "dropout", None):
            core.model.dropout = None
        core.encode_special_tokens = bool(declared.settings.get("split_special_tokens"))
        self._roles = {r: p for r, p in declared.roles.items() if core.token_to_id(p) is not None}
        self._joins_pieces = _joins_pieces(core.decoder)
        self._spaces_characters = isinstance(core.decoder, decoders.WordPiece)
        self.spaces_trail = isinstance(core.decoder, decoders.BPEDecoder)
        self.unknown_id = next(iter(self._ids([getattr(core.model, "unk_token", None)])), None)
        self._alphabet: set[str] | None = None  # set only for a character-level tokenizer
        if isinstance(core.decoder, decoders.Fuse) and not (core.pre_tokenizer or core.normalizer):
            self._alphabet, self.spaces_lead = {*core.get_vocab(), "\r"}, False
        self.size = core.get_vocab_size()
        while self.size and core.id_to_token(self.size - 1) == _PADDING.format(self.size - 1):
            self.size -= 1

        # Many configs carry their base's end id over to a vocabulary where it is an ordinary word.
        claimed = [core.id_to_token(i) for i in hints.claimed_end_ids if 0 <= i < self.size]
        added = {token.content for token in core.get_added_tokens_decoder().values()}
        self.special_ids = tuple(i for i, t in core.get_added_tokens_decoder().items() if t.special)
        special = [p for p in claimed if p and (p in added or re.fullmatch(r"<.+>|\[.+]", p))]
        ends = [self._roles.get("eos_token"), *special]
        self.end_ids = self._ids([*ends, END, None if any(ends) else "</s>"])
        starts = self._ids([self._roles.get("bos_token"), "<s>"]) or self.end_ids
        set_prefix(core, prefix or list(starts[: hints.needs_start_token]))
        self.start_id = (starts or self.encode("\n") or self._ids(["[CLS]"]) or [0])[0]

    def _ids(self, pieces: list[str | None]) -> tuple[int, ...]:
        ids = (self._core.token_to_id(piece) for piece in pieces if piece)
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    def unknown_characters(self, text: str) -> set[str]:
        if self._alphabet is None or self.unknown_id is not None:
            return set()
        for token in self._core.get_added_tokens_decoder().values():
            text = text.replace(token.content, "")
        return set(text) - self._alphabet

    def encode(self, text: str) -> list[int]:
        return list(self._core.encode(text).ids)

    def encode_and_count(self, text: str, places: list[int]) -> tuple[list[int], list[int]]:
        encoded = self._core.encode(text)
        ends = [end for _, end in encoded.offsets]
        return encoded.ids, [bisect_right(ends, place) for place in places]

    def decode(self, ids: list[int]) -> str:
        text = str(self._core.decode(ids, skip_special_tokens=False))
        return _SPACE_IN_CHINESE.sub("", text) if self._spaces_characters else text

    def fixed_piece(self, token: int) -> str | None:
        if not self._joins_pieces or "\ufffd" in (twice := self.decode([token, token])):
            return None
        return twice[len(self.decode([token])) :]  # the first may have lost a space

    def _raw_piece(self, token: int) -> bytes | None:
        name, values = self._core.id_to_token(token), {c: b for b, c in byte_letters().items()}
        spelled = all(letter in values for letter in name)
        return fallback_byte(name) or (
            bytes(values[letter] for letter in name) if spelled else None
        )

    def save(self, folder: Path) -> None:
        # transformers treats every token named here as special, so name only the added tokens.
        special = {token.content for token in self._core.get_added_tokens_decoder().values()}
        roles = dict.fromkeys(ROLES[:3], END) | self._roles
        save_core(self._core, folder, {r: p for r, p in roles.items() if p in special})


def _prefix_of(core: Any) -> list[int]:
    """Returns the special tokens added before a text. Those after it would end the prompt."""
    if core.post_processor is None:
        return []
    probe = core.encode(f"a {core.id_to_token(core.get_vocab_size() // 2)}")
    flagged = zip(probe.ids, probe.special_tokens_mask)
    return [token for token, _ in takewhile(lambda pair: pair[1], flagged)]


def set_prefix(core: Any, ids: list[int]) -> None:
    start = {"id": "start", "ids": ids, "tokens": [core.id_to_token(token) or "" for token in ids]}
    template = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    core.post_processor = template if ids else None


def _joins_pieces(decoder: Any) -> bool:
    """Whether it only joins the pieces' texts, as byte-level and SentencePiece decoders do."""
    description = json.loads(decoder.__getstate__()) if decoder else {}
    steps = description.get("decoders", [description])
    return description.get("type") == "ByteLevel" or steps in (_PIECES, _PIECES[:-1])


def name_padding_rows(path: Path, rows: int) -> None:
    """Adds a placeholder piece for each padding row, as CTranslate2 needs. No merge yields one."""
    description = json.loads(path.read_text(encoding="utf-8"))
    if description["model"]["type"] == "BPE":
        ids = description["model"]["vocab"]
        ids |= {token["content"]: token["id"] for token in description["added_tokens"]}
        ids |= {_PADDING.format(row): row for row in range(len(ids), rows)}
        write_json(path, description)
