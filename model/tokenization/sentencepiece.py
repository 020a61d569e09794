"""SentencePiece models, run by their own library, and CPM-1's rules around one."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.options import read_bytes
from ..checkpoints.record import TextHints
from ..errors import ModelError
from .base import Tokenizer, fallback_byte, save_core
from .declarations import Declarations
from .standard import set_prefix

_CPM_SPACE, _CPM_NEWLINE, _CPM_END = "\u2582", "\u2583", "<eod>"
_STARTED_TYPES = ("llama", "mistral", "mixtral", "gemma", "gemma2")  # trained with <s> first


def recognises(head: bytes) -> bool:
    """Whether `head` starts a SentencePiece protobuf: a piece whose first field is its text."""
    return len(head) > 4 and head[0] == head[2] == 0x0A and head[3] + 2 <= head[1] < 0x80


def looks_like_cpm(head: bytes) -> bool:
    """Whether CPM-1's special tokens are among the first pieces of a SentencePiece model."""
    special = (_CPM_SPACE, _CPM_NEWLINE, _CPM_END)
    return recognises(head) and all(piece.encode("utf-8") in head for piece in special)


def load(path: Path, declared: Declarations, rows: int, hints: TextHints) -> "SentencePiece":
    from sentencepiece import SentencePieceProcessor

    try:  # from bytes, since it cannot open every path on Windows
        processor = SentencePieceProcessor(model_proto=read_bytes(path))
        processor.id_to_piece(list(range(len(processor))))  # a piece may not be UTF-8
    except (RuntimeError, ValueError):
        raise ModelError(
            Message("{} is a damaged SentencePiece model. Download it again.", path)
        ) from None
    *spaces, end = processor.piece_to_id([_CPM_SPACE, _CPM_NEWLINE, _CPM_END])
    named = path.stem == "chinese_vocab" or declared.class_name == "CpmTokenizer"
    unknown = processor.unk_id()
    kind = Cpm if unknown not in spaces and (end != unknown or named) else SentencePiece
    return kind(path, processor, declared, rows, hints)


class SentencePiece(Tokenizer):
    def __init__(
        self, path: Path, processor: Any, declared: Declarations, rows: int, hints: TextHints
    ) -> None:
        self.name, self._processor = f"{type(self).__name__}, {path.name}", processor
        self._own_size, self.unknown_id = processor.vocab_size(), processor.unk_id()
        self._added = {
            i: t.content for i, t in declared.added.items() if self._own_size <= i < rows
        }
        self._added_ids = {piece: token for token, piece in self._added.items()}
        longest_first = sorted(self._added_ids, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.size = max([self._own_size - 1, *self._added]) + 1

        special = [i for i in hints.claimed_end_ids if i in self._added or self._is_special(i)]
        ends = [self._id(declared.roles.get("eos_token")), processor.eos_id(), *special]
        self.end_ids = tuple(dict.fromkeys(token for token in ends if token >= 0))
        self.special_ids = tuple(i for i in self._added if declared.added[i].special)
        bos = processor.bos_id()
        started = hints.needs_start_token or hints.model_type in _STARTED_TYPES
        self._prefix = [bos] if declared.settings.get("add_bos_token", started) and bos >= 0 else []
        self.start_id = next(i for i in (bos, *self.end_ids, processor.unk_id()) if i >= 0)

    def _is_special(self, token: int) -> bool:
        in_range = 0 <= token < self._own_size and token != self._processor.unk_id()
        piece = self._processor.id_to_piece(token) if in_range else ""
        return re.fullmatch(r"<(?!0x).+>|\[.+]", piece) is not None

    def _id(self, piece: str | None) -> int:
        token = self._added_ids.get(piece or "", self._processor.piece_to_id(piece or ""))
        return -1 if token == self._processor.unk_id() else int(token)

    def encode(self, text: str) -> list[int]:
        ids = list(self._prefix)
        for part in self._added_pattern.split(text):
            ids += (
                [self._added_ids[part]] if part in self._added_ids else self._processor.encode(part)
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        own = self._processor.id_to_piece
        pieces = [own(i) if i < self._own_size else self._added.get(i, "") for i in ids]
        return str(self._processor.decode_pieces([piece for piece in pieces if piece]))

    def _raw_piece(self, token: int) -> bytes | None:
        return fallback_byte(self._processor.id_to_piece(token)) if token < self._own_size else None

    def save(self, folder: Path) -> None:
        from .sentencepiece_export import as_core

        core = as_core(self._processor.serialized_model_proto())
        core.add_tokens([self._added[token] for token in sorted(self._added)])
        set_prefix(core, self._prefix)
        # Special tokens in the input are encoded as ordinary text.
        core.encode_special_tokens = True
        ids = {"bos_token": self.start_id, "eos_token": (*self.end_ids, self.start_id)[0]}
        save_core(core, folder, {role: core.id_to_token(token) for role, token in ids.items()})


class Cpm(SentencePiece):
    """CPM-1 joins jieba's words with spaces, and has special tokens for real white space."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.name = self.name.replace("Cpm", "jieba and SentencePiece (CPM-1)", 1)
        if (end := self._id(_CPM_END)) >= 0:
            self.start_id, self.end_ids = end, (end,)

    @cached_property
    def _words(self) -> Any:
        from jieba3 import jieba3  # jieba's algorithm and dictionary, available as a wheel

        return jieba3(model="base").cut_text

    def encode(self, text: str) -> list[int]:
        white_space = str.maketrans(" \n", _CPM_SPACE + _CPM_NEWLINE)
        return super().encode(" ".join(word.translate(white_space) for word in self._words(text)))

    def decode(self, ids: list[int]) -> str:
        return super().decode(ids).translate(str.maketrans(_CPM_SPACE + _CPM_NEWLINE, " \n", " "))

    def save(self, folder: Path) -> None:
        super().save(folder)
        # Solotron itself loads this file.
        (folder / "spiece.model").write_bytes(self._processor.serialized_model_proto())
        report.notice(
            "No Hugging Face tokenizer splits words as CPM-1 does. Outside Solotron, split a text "
            "with jieba, write spaces as U+2582 and line breaks as U+2583, and join the words by "
            "spaces."
        )
