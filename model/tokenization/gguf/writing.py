"""Describes one of our tokenizers in GGUF's metadata, as closely as llama.cpp allows."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from gguf import TokenType

from mpu_compat.messages import Message

from ... import report
from ...checkpoints.options import Options, read_json
from ...errors import ModelError
from ...files.scratch import Scratch
from .. import cores
from ..base import END, Tokenizer, fallback_byte
from ..sentencepiece import Cpm
from ..sentencepiece_rules import SPACE
from ..youtokentome import NEWLINE
from .reading import PREFIX
from .splitting import SPLITTINGS, Splitting

_TO_SPLIT = (  # every pre-tokenizer splits this differently
    " It's 1234567 o'clock, WE'LL see: camelCase(a+b)/x.\n/ Жил-был кот… и\u0306 `й` "
    "中文a。\r\n\n  \tend ?!\n\n 12  "
)
_NEVER_MERGED = -1e9


@dataclass(frozen=True)
class Described:
    metadata: Options
    kept: int  # the model's own tokens. Any after them are added, and must never be generated.
    takes_spaces: bool  # its special tokens take the spaces after them, as Phi-3's do

    @property
    def size(self) -> int:
        return len(self.metadata[f"{PREFIX}tokens"])


class _Tokens:
    """The text and the kind of each token, without the padding."""

    def __init__(self, tokenizer: Tokenizer, saved: Options) -> None:
        vocab = saved["model"]["vocab"]
        names = (
            dict(enumerate(piece for piece, _ in vocab))
            if isinstance(vocab, list)
            else {token: piece for piece, token in vocab.items()}
        )
        kinds = {token: TokenType.BYTE for token, piece in names.items() if fallback_byte(piece)}
        for added in saved["added_tokens"]:
            names[added["id"]] = added["content"]
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        kinds |= dict.fromkeys((*tokenizer.special_ids, *tokenizer.end_ids), TokenType.CONTROL)
        self.unknown = saved["model"].get("unk_id", tokenizer.unknown_id)
        if self.unknown is not None:
            kinds[self.unknown] = TokenType.UNKNOWN
        rows = range(tokenizer.rows)
        self.pieces: list[str] = [names.get(token) or f"<|unnamed {token}|>" for token in rows]
        self.kinds = [
            kinds.get(i, TokenType.NORMAL if i in names else TokenType.UNUSED) for i in rows
        ]

    def add(self, piece: str, kind: TokenType) -> int:
        self.pieces.append(piece)
        self.kinds.append(kind)
        return len(self.pieces) - 1


def descriptions(
    tokenizer: Tokenizer, end_ids: tuple[int, ...], roles: Mapping[str, str]
) -> Iterator[Described]:
    """Yields each description that may fit. Only reading one back shows how well it does.

    `roles` are the names of the special tokens that the chat template uses.
    """
    if isinstance(tokenizer, Cpm):
        _refuse(tokenizer)
    scratch = Scratch()
    with report.held_back():
        tokenizer.save(scratch.path)
    if not (file := scratch.path / "tokenizer.json").is_file():
        _refuse(tokenizer)
    saved = read_json(file)
    model, tokens = saved["model"], _Tokens(tokenizer, saved)
    if model["type"] == "Unigram":
        variants = _unigram(saved, tokens)
    elif (
        model["type"] != "BPE" or model["end_of_word_suffix"] or model["continuing_subword_prefix"]
    ):
        _refuse(tokenizer)
    elif '"ByteLevel"' in json.dumps([saved["pre_tokenizer"], saved["decoder"]]):
        variants = [_byte_level(model, cores.from_description(file))]
    else:
        variants = _merged_by_score(model, tokens)
    keys = _special_ids(tokenizer, tokens, end_ids, roles)
    keys |= {"tokens": tokens.pieces, "token_type": list(map(int, tokens.kinds))}
    takes_spaces = any(added["rstrip"] for added in saved["added_tokens"])
    for variant in variants:
        if scores := variant.get("scores"):
            scores += [0.0] * (len(tokens.pieces) - len(scores))
        metadata = {PREFIX + key: value for key, value in (variant | keys).items()}
        yield Described(metadata, tokenizer.rows, takes_spaces)


def _refuse(tokenizer: Tokenizer) -> NoReturn:
    raise ModelError(
        Message(
            "llama.cpp cannot split text as this model's tokenizer does ({}), so it cannot be "
            "written as GGUF. Use it with Solotron, or convert it to a folder.",
            tokenizer.name,
        )
    )


def _special_ids(
    tokenizer: Tokenizer, tokens: _Tokens, end_ids: tuple[int, ...], roles: Mapping[str, str]
) -> Options:
    """A template's `bos_token` and `eos_token` are, in llama.cpp, the texts of these ids."""
    ids = {piece: token for token, piece in enumerate(tokens.pieces)}
    ends = sorted(end_ids, key=lambda token: tokens.pieces[token] != roles.get("eos_token"))
    if not ends:  # llama.cpp would take an ordinary token for the end
        ends = [ids[END] if END in ids else tokens.add(END, TokenType.CONTROL)]
    prefix = tokenizer.encode("")
    start = prefix[0] if prefix else ids.get(roles.get("bos_token", ""), tokenizer.start_id)
    keys: Options = dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends))
    keys |= {"bos_token_id": start, "add_bos_token": bool(prefix), "add_eos_token": False}
    if tokens.unknown is not None:
        keys["unknown_token_id"] = tokens.unknown
    return keys | ({"eos_token_ids": ends} if ends[1:] else {})


def _pairs(model: Options) -> list[list[str]]:
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]


def _byte_level(model: Options, core: Any) -> Options:
    def cuts(pre_tokenizer: Any) -> set[int]:
        words = pre_tokenizer.pre_tokenize_str(_TO_SPLIT) if pre_tokenizer else []
        return {end for _, (_, end) in words}

    def distance(splitting: Splitting) -> tuple[int, bool]:
        moved = cuts(splitting.pre_tokenizer()) ^ cuts(core.pre_tokenizer)
        return len(moved), splitting.whole_words != model["ignore_merges"]

    # The list may not be empty, and no byte-level text holds this pair.
    merges = list(map(" ".join, _pairs(model))) or [f"{SPACE} {SPACE}"]
    return {"model": "gpt2", "pre": min(SPLITTINGS[:-1], key=distance).names[0], "merges": merges}


def _merged_by_score(model: Options, tokens: _Tokens) -> list[Options]:
    """A piece's score is minus the rank of the first merge that makes it."""
    made = {a + b: -float(rank) for rank, (a, b) in reversed(list(enumerate(_pairs(model))))}
    scores = [made.get(piece, _NEVER_MERGED) for piece in tokens.pieces]
    for token, piece in enumerate(tokens.pieces):
        if tokens.kinds[token] != TokenType.NORMAL:
            continue
        if model["ignore_merges"] and len(piece) > 1 and piece not in made:
            tokens.kinds[token] = TokenType.USER_DEFINED  # a user-defined symbol of SentencePiece
            tokens.pieces[token] = piece.replace(SPACE, " ")
        elif piece == " ":  # in a vocabulary of characters
            tokens.pieces[token] = SPACE
        elif piece == SPACE + NEWLINE:  # ru_transformers has a word for a line break
            tokens.pieces[token] = "\n"
    present = set(tokens.pieces)
    for name in (f"<0x{byte:02X}>" for byte in range(256)):
        if name not in present:  # llama.cpp aborts on a character that it has no bytes for
            tokens.add(name, TokenType.BYTE)
    keys = {"model": "llama", "pre": "default", "scores": scores}
    return [keys | {"add_space_prefix": prefix} for prefix in (True, False)]


def _unigram(saved: Options, tokens: _Tokens) -> list[Options]:
    scores = [float(score) for _, score in saved["model"]["vocab"][: len(tokens.pieces)]]
    keys: Options = {"model": "t5", "pre": "default", "scores": scores}
    if table := re.search(r'"precompiled_charsmap": "([^"]+)"', json.dumps(saved["normalizer"])):
        keys["precompiled_charsmap"] = base64.b64decode(table[1])
    return [
        keys | {"add_space_prefix": prefix, "remove_extra_whitespaces": trims}
        for prefix in (True, False)
        for trims in (True, False)
    ]
