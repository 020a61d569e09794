"""Finds a folder's candidate tokenizer files, and detects each one's kind from its contents."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mpu_compat.files.containers import impostor
from mpu_compat.messages import Message
from mpu_compat.yttm_file import looks_like_vocabulary

from ..checkpoints.record import Checkpoint
from ..errors import ModelError
from . import auto, sentencepiece, tables
from .base import Tokenizer
from .dictionary import Dictionary
from .youtokentome import YouTokenToMe

Candidates = dict[Path, Callable[[], Tokenizer]]
_BY_PRECEDENCE = (  # the first group that matches is used, unless a file `_has_own_rules`
    ("tokenizer.json",),
    ("*tokenizer.json",),
    ("*vocab*.json", "encoder.json"),
    ("*.model", "*.spm"),
    ("*.bpe",),
    ("*vocab*.txt",),
    ("meta.pkl",),
    ("bpe_3w_new/*.model",),  # where CPM-1's repository has it
)
_KNOWN = Message(
    "tokenizer.json, vocab.json with merges.txt, BERT's vocab.txt, a SentencePiece or "
    "YouTokenToMe model, RWKV's vocabulary or nanoGPT's meta.pkl"
)


def in_folder(folder: Path, checkpoint: Checkpoint) -> Candidates:
    if checkpoint.text.dictionary_start is not None:
        files = _files(folder, "dict*.txt", "data-bin/dict.txt")
    else:
        files = [path for path in _files(folder, "*.bpe", "*.model") if _has_own_rules(path)]
        for patterns in _BY_PRECEDENCE:
            files = files or [p for p in _files(folder, *patterns) if not _is_something_else(p)]
        if checkpoint.text.from_training_text:
            files = files or _files(folder, "input.txt")
        if not files and (folder / "tokenizer").is_dir() and folder.name != "tokenizer":
            return in_folder(folder / "tokenizer", checkpoint)
    return {path: load for file in files for path, load in from_file(file, checkpoint).items()}


def _files(folder: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path for path in found if path.is_file() and not path.name.startswith(".")]


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _has_own_rules(path: Path) -> bool:
    """Whether it is YouTokenToMe's or CPM-1's, whose rules a tokenizer.json only approximates."""
    return looks_like_vocabulary(path) or sentencepiece.looks_like_cpm(_head(path))


def _is_something_else(path: Path) -> bool:
    """Whether it is a weight file named `.model`, or a JSON copy of a SentencePiece vocabulary."""
    if path.suffix == ".model":
        return _head(path).startswith((b"PK", b"\x80"))
    models = _files(path.parent, "*.model", "*.spm") if "vocab" in path.name else []
    has_model = any(sentencepiece.recognises(_head(model)) for model in models)
    return has_model and path.suffix == ".json" and not _merges_for(path)


def _merges_for(vocab: Path) -> Path | None:
    sibling = vocab.with_name(vocab.stem.replace("vocab", "merges") + ".txt")
    if sibling.is_file():
        return sibling
    others = _files(vocab.parent, "*merges*.txt", "vocab.bpe")
    return next((path for path in others if not looks_like_vocabulary(path)), None)


def from_file(path: Path, checkpoint: Checkpoint) -> Candidates:
    rows, hints, head = checkpoint.config.vocab, checkpoint.text, _head(path)
    if problem := impostor(head, path):
        raise ModelError(problem)
    if hints.dictionary_start is not None:
        return {path: partial(Dictionary, path, hints.dictionary_start)}
    if path.suffix == ".json":
        return _from_json(path, checkpoint)
    if looks_like_vocabulary(path):
        return {path: partial(YouTokenToMe, path, rows, hints.megatron)}
    if sentencepiece.recognises(head):
        return {path: partial(auto.from_sentencepiece, path, rows, hints)}
    if tables.is_world_vocabulary(head):
        return {path: partial(tables.World, path)}
    if head.startswith(b"\x80") or path.suffix == ".pkl":
        return {path: partial(tables.from_nanogpt, path)}
    for vocab in _files(path.parent, "*vocab*.json", "encoder.json"):
        if _merges_for(vocab) == path:
            return _from_json(vocab, checkpoint)
    if hints.from_training_text and path.suffix == ".txt" and "vocab" not in path.name:
        return {path: partial(tables.from_training_text, path, rows)}
    if re.match(rb"([A-Za-z0-9+/]+=* \d+\r?\n){3}", head):
        raise ModelError(
            Message(
                "{} is a tiktoken vocabulary, which does not say how text is split. Give the "
                "model's tokenizer.json, or its hub id, as --tokenizer.",
                path,
            )
        )
    if path.suffix == ".txt" and "merges" not in path.name:
        return {path: partial(auto.from_word_pieces, path, rows, hints)}
    raise ModelError(
        Message("{} is not a kind of tokenizer that Solotron reads. Give {}.", path, _KNOWN)
    )


def _from_json(path: Path, checkpoint: Checkpoint) -> Candidates:
    rows, hints = checkpoint.config.vocab, checkpoint.text
    if path.name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
        return in_folder(path.parent, checkpoint)
    if not path.name.endswith("tokenizer.json") and (characters := tables.from_rwkv(path)):
        return {path: lambda: characters}
    if "vocab" not in path.name and path.name != "encoder.json":
        return {path: partial(auto.from_description, path, rows, hints)}
    return {path: partial(auto.from_pair, path, _merges_for(path), rows, hints)}
