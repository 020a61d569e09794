"""Vocabularies that are plain tables: of characters, and RWKV World's of byte strings."""

import ast
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from mpu_compat.files.containers import naming_damage
from mpu_compat.files.stored import Region
from mpu_compat.files.unpickle import Unpickler
from mpu_compat.messages import Message

from ..checkpoints.options import MAX_TEXT_BYTES, as_options, read_json, read_text
from ..errors import ModelError
from .base import Tokenizer, save_core
from .cores import byte_letters

_END = "<|end of text|>"  # with a plain space, which no byte-level text can spell
_MAX_CHARACTER_TABLE_BYTES = 4 << 20
_WORLD_LINE = re.compile(
    r"""([0-9]{1,7}) (b?(?:'(?:[^'\\]|\\.)+'|"(?:[^"\\]|\\.)+")) ([0-9]{1,3})"""
)


class Characters(Tokenizer):
    spaces_lead = False

    def __init__(self, path: Path, table: dict[Any, Any]) -> None:
        self._characters: list[Any] = [table.get(token) for token in range(len(table))]
        if not table or not all(isinstance(c, str) and len(c) == 1 for c in self._characters):
            raise ModelError(
                Message(
                    "{} is not a table of single characters, numbered from 0 on. Give the "
                    "model's own tokenizer, using --tokenizer.",
                    path,
                )
            )
        self._ids = {character: token for token, character in enumerate(self._characters)}
        self.name, self.size = f"characters, {path.name}", len(table)
        self.start_id = self._ids.get("\n", 0)

    def _as_trained(self, text: str) -> str:
        """Converts CRLF to LF, as Python did when it read the training text, unless CR is known."""
        return text if "\r" in self._ids else text.replace("\r\n", "\n")

    def unknown_characters(self, text: str) -> set[str]:
        return set(self._as_trained(text)) - self._ids.keys()

    def encode(self, text: str) -> list[int]:
        return [self._ids[c] for c in self._as_trained(text) if c in self._ids]

    def decode(self, ids: list[int]) -> str:
        return "".join(self._characters[token] for token in ids if token < self.size)

    def unsettled(self, text: str) -> int:
        return 0

    def fixed_piece(self, token: int) -> str | None:
        return self.decode([token])

    def save(self, folder: Path) -> None:
        core = tokenizers.Tokenizer(models.BPE(self._ids, []))
        core.decoder = decoders.Fuse()
        save_core(core, folder, {})


def from_nanogpt(path: Path) -> Characters:
    """Loads nanoGPT's `meta.pkl`, which is parsed as data and never executed."""
    region = Region.whole(path)
    with naming_damage(region), region.part(0, min(region.size, MAX_TEXT_BYTES)).open() as file:
        meta = Unpickler().load(file)
    table = meta.get("itos") if isinstance(meta, dict) else None
    if isinstance(table, list):
        table = dict(enumerate(table))
    return Characters(path, table if isinstance(table, dict) else {})


def from_rwkv(path: Path) -> Characters | None:
    """Loads RWKV's `vocab.json`, which maps ids to characters. Returns None for other JSON."""
    if path.stat().st_size > _MAX_CHARACTER_TABLE_BYTES or not re.match(
        r'\s*\{\s*"[0-9]+"\s*:\s*"', read_text(path)
    ):
        return None
    table = as_options(read_json(path))
    return Characters(
        path, {int(k) if re.fullmatch("[0-9]{1,7}", k) else k: c for k, c in table.items()}
    )


def from_training_text(path: Path, rows: int) -> Characters:
    """minGPT saves no vocabulary: its ids number the training text's characters in sorted order."""
    characters = sorted(set(re.sub("\r\n?", "\n", read_text(path))))
    if len(characters) != rows:
        raise ModelError(
            Message(
                "{} has {} different characters, and the model knows {}. Give the very text "
                "that it was trained on, or its tokenizer, as --tokenizer.",
                path,
                len(characters),
                rows,
            )
        )
    return Characters(path, dict(enumerate(characters)))


def is_world_vocabulary(head: bytes) -> bool:
    first = head.decode("utf-8-sig", "replace").partition("\n")[0].rstrip()
    return _WORLD_LINE.fullmatch(first) is not None


class World(Tokenizer):
    """RWKV World's greedy longest-match tokenizer. Id 0 is not in the file, and ends a text."""

    start_id = 0
    end_ids = (0,)

    def __init__(self, path: Path) -> None:
        self._pieces = dict(_world_entry(line, path) for line in _lines(path))
        self._ids = {piece: token for token, piece in self._pieces.items()}
        if not all(bytes([byte]) in self._ids for byte in range(256)):
            raise ModelError(Message("{} lacks some single bytes. Download it again.", path))
        self.name, self.size = f"RWKV World, {path.name}", max(self._pieces) + 1
        self.banned_ids = tuple(i for i in range(1, self.size) if i not in self._pieces)
        lengths = defaultdict(set)
        for piece in self._ids:
            lengths[piece[:2]].add(len(piece))
        self._lengths = {start: sorted({1, *own}, reverse=True) for start, own in lengths.items()}

    def encode(self, text: str) -> list[int]:
        data, ids, at = text.encode("utf-8"), [], 0
        while at < len(data):
            pieces = (data[at : at + n] for n in self._lengths.get(data[at : at + 2], [1]))
            piece = next(piece for piece in pieces if piece in self._ids)
            ids.append(self._ids[piece])
            at += len(piece)
        return ids

    def decode(self, ids: list[int]) -> str:
        return b"".join(self._pieces.get(token, b"") for token in ids).decode("utf-8", "replace")

    def fixed_piece(self, token: int) -> str | None:
        return None if "\ufffd" in (piece := self.decode([token])) else piece

    def _raw_piece(self, token: int) -> bytes | None:
        return self._pieces.get(token)

    def save(self, folder: Path) -> None:
        """Saves it as WordPiece, which also takes the longest match.

        WordPiece is slow on long words, so the text is first split before spaces and line breaks,
        wherever no piece could span the split.
        """
        letters = byte_letters()
        ids = {"".join(letters[b] for b in piece): token for piece, token in self._ids.items()}
        model = models.WordPiece(
            {_END: 0} | ids,
            unk_token=_END,
            continuing_subword_prefix="",
            max_input_chars_per_word=1 << 30,
        )
        cuts = []
        for gap in b" \n":
            joined = {p[i] for p in self._ids for i in range(len(p) - 1) if p[i + 1] == gap} | {gap}
            before = "".join(f"\\x{{{ord(letters[byte]):x}}}" for byte in sorted(joined))
            cuts.append(f"(?<![{before}]){letters[gap]}")
        core = tokenizers.Tokenizer(model)
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
                pre_tokenizers.Split(Regex("|".join(cuts)), "merged_with_next"),
            ]
        )
        core.decoder, core.encode_special_tokens = decoders.ByteLevel(), True
        save_core(core, folder, {"bos_token": _END, "eos_token": _END})


def _lines(path: Path) -> list[str]:
    return [line.rstrip("\r ") for line in read_text(path).split("\n") if line.strip()]


def _world_entry(line: str, path: Path) -> tuple[int, bytes]:
    """Parses a line of the vocabulary: an id, a Python literal and its length in bytes."""
    try:
        if found := _WORLD_LINE.fullmatch(line[:5000]):
            value = ast.literal_eval(found[2])
            piece = value.encode("utf-8") if isinstance(value, str) else value
            if len(piece) == int(found[3]):
                return int(found[1]), piece
    except (SyntaxError, ValueError):
        pass
    raise ModelError(
        Message("{} has a malformed line, {}. Download it again.", path, repr(line[:40]))
    )
