"""Tokenizers that the `tokenizers` library runs: `tokenizer.json`, and GPT-2's pair of files."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ..checkpoints.options import Options, as_options, read_json, read_text
from ..errors import ModelError
from .base import write_json

_END, _PADDING = "<|endoftext|>", "<|padding {}|>"
ROLES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "mask_token",
    "sep_token",
    "cls_token",
)
_PIECES = [
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


class StandardTokenizer:
    banned_ids: tuple[int, ...] = ()

    def __init__(
        self, name: str, core: Any, declared: Options, rows: int, claimed: tuple[int, ...]
    ) -> None:
        """`declared` is the tokenizer's config, and `claimed` the end ids in the model's."""
        core.no_truncation()
        core.no_padding()
        self.name, self._core = name, core
        self._roles = {role: p for role in ROLES if (p := piece_of(declared.get(role)))}
        self._roles = {r: p for r, p in self._roles.items() if core.token_to_id(p) is not None}
        extra = declared.get("additional_special_tokens")
        special = [
            _END,
            *self._roles.values(),
            *map(piece_of, extra if isinstance(extra, list) else []),
        ]
        added = {token.content for token in core.get_added_tokens_decoder().values()}
        core.add_special_tokens(
            [p for p in special if p and p not in added and core.token_to_id(p) is not None]
        )
        core.encode_special_tokens = bool(declared.get("split_special_tokens"))
        self._joins_pieces = _joins_pieces(core.decoder)
        self.size = core.get_vocab_size()
        while self.size and core.id_to_token(self.size - 1) == _PADDING.format(self.size - 1):
            self.size -= 1

        # Many configs carry GPT-2's id 50256 over to a vocabulary where it is an ordinary word.
        marks = [core.id_to_token(i) or "" for i in claimed if 0 <= i < rows]
        ends = [self._roles.get("eos_token"), *(m for m in marks if re.fullmatch(r"<.+>|\[.+]", m))]
        self.end_ids = self._ids([*ends, _END, None if any(ends) else "</s>"])
        starts = self._ids([self._roles.get("bos_token"), "<s>"]) or self.end_ids
        self.start_id = (starts or self.encode("\n") or [0])[0]

    def _ids(self, pieces: list[str | None]) -> tuple[int, ...]:
        ids = (self._core.token_to_id(piece) for piece in pieces if piece)
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    def encode(self, text: str) -> list[int]:
        return list(self._core.encode(text).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._core.decode(ids, skip_special_tokens=False))

    def unsettled(self, text: str) -> int:
        return len(text) - len(text.rstrip("\ufffd"))

    def fixed_piece(self, token: int) -> str | None:
        if not self._joins_pieces or "\ufffd" in (twice := self.decode([token, token])):
            return None
        return twice[len(self.decode([token])) :]  # the first may have lost a space

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._core.to_str(), encoding="utf-8")
        # Naming a piece makes transformers cut it out of text, so name only those that we cut out.
        special = {token.content for token in self._core.get_added_tokens_decoder().values()}
        fallback = {role: _END for role in ROLES[:3] if _END in special}
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self._core.encode_special_tokens,
        }
        write_json(folder / "tokenizer_config.json", config | fallback | self._roles)


def _joins_pieces(decoder: Any) -> bool:
    """Whether it only joins the pieces' texts, as byte-level and SentencePiece decoders do."""
    description = json.loads(decoder.__getstate__()) if decoder else {}
    steps = description.get("decoders", [description])
    return description.get("type") == "ByteLevel" or steps in (_PIECES, _PIECES[:-1])


def name_padding_rows(path: Path, rows: int) -> None:
    """CTranslate2 wants a piece for every embedding row. No merge leads to those added here."""
    description = json.loads(path.read_text(encoding="utf-8"))
    if isinstance(ids := description["model"]["vocab"], dict):
        ids |= {token["content"]: token["id"] for token in description["added_tokens"]}
        ids |= {_PADDING.format(row): row for row in range(len(ids), rows)}
        write_json(path, description)


def piece_of(value: Any) -> str | None:
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


def declared_in(folder: Path) -> Options:
    files = (folder / name for name in ("special_tokens_map.json", "tokenizer_config.json"))
    return {k: v for path in files if path.is_file() for k, v in read_json(path).items() if v}


def read_core(path: Path, rows: int) -> Any:
    try:
        text = read_text(path)
        core = tokenizers.Tokenizer.from_str(text)
        if core.get_vocab_size() > rows:  # a token added past the last row could not be looked up
            description = json.loads(text)
            description["added_tokens"] = [t for t in description["added_tokens"] if t["id"] < rows]
            core = tokenizers.Tokenizer.from_str(json.dumps(description))
    except ModelError:
        raise
    except Exception as error:  # the library raises plain Exception
        raise ModelError(
            f"{path} is not a usable tokenizer ({error}). Download it again."
        ) from None
    return core


def from_json(path: Path, rows: int, claimed: tuple[int, ...]) -> StandardTokenizer:
    return StandardTokenizer(
        path.name, read_core(path, rows), declared_in(path.parent), rows, claimed
    )


def from_pair(vocab: Path, merges: Path, rows: int, claimed: tuple[int, ...]) -> StandardTokenizer:
    ids, declared = read_json(vocab), declared_in(vocab.parent)
    lines = read_text(merges).splitlines()
    pairs = [
        tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")
    ]
    if not all(type(i) is int for i in ids.values()) or sorted(ids.values()) != [*range(len(ids))]:
        raise ModelError(f"{vocab} does not number its pieces from 0 on. Download it again.")
    if not all(len(pair) == 2 and {*pair, "".join(pair)} <= ids.keys() for pair in pairs):
        raise ModelError(f"{merges} does not go with {vocab.name}. Download both again.")
    core = tokenizers.Tokenizer(models.BPE(ids, pairs))  # type: ignore[arg-type]
    spaced = bool(declared.get("add_prefix_space"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    core.decoder = decoders.ByteLevel()

    listed = vocab.with_name("added_tokens.json")
    added = {str(i): piece for piece, i in read_json(listed).items()} if listed.is_file() else {}
    added |= as_options(declared.get("added_tokens_decoder"))
    for token in sorted(int(key) for key in added if key.isdecimal()):
        piece = piece_of(added.get(str(token)))
        if piece and token < rows and (token == core.get_vocab_size() or ids.get(piece) == token):
            core.add_tokens([piece])
    return StandardTokenizer(f"byte-level BPE, {vocab.name}", core, declared, rows, claimed)
