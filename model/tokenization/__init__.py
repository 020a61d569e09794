"""Finding the tokenizer that goes with a checkpoint."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mpu_compat.yttm_file import looks_like_vocabulary

from ..checkpoints.locate import Source, resolve
from ..checkpoints.record import Checkpoint
from ..errors import ModelError
from . import auto, standard
from .base import Tokenizer
from .dictionary import Dictionary
from .youtokentome import YouTokenToMe

_PUBLISHED = {  # by embedding rows
    50048: "ruGPT2's is vocab_50000.bpe, a separate download",
    50264: "for ruGPT-3, try --tokenizer ai-forever/rugpt3small_based_on_gpt2",
    50277: "for RWKV's Pile models, try --tokenizer EleutherAI/gpt-neox-20b",
    50304: "for an English Megatron model, try --tokenizer openai-community/gpt2",
}
Candidates = dict[Path, Callable[[], Tokenizer]]


def find_tokenizer(
    source: Source, checkpoint: Checkpoint, given: str | os.PathLike[str] | None
) -> Tokenizer:
    if given is not None:
        path = resolve(given, weights=False, vocabulary=True)
        found = _in_folder(path, checkpoint) if path.is_dir() else _from_file(path, checkpoint)
        if not found:
            raise ModelError(f"There is no tokenizer in {path}. Give {_wanted(checkpoint)}.")
        return _choose(found, checkpoint)
    for folder in [*filter(None, [source.bundled]), *source.nearby()]:
        if found := _in_folder(folder, checkpoint):
            return _choose(found, checkpoint)
    hint = _PUBLISHED.get(checkpoint.config.vocab)
    raise ModelError(
        f"There is no tokenizer in {source.folder} or above it. Put {_wanted(checkpoint)} there, "
        f"or give --tokenizer PATH{f' ({hint})' if hint else ''}."
    )


def _wanted(checkpoint: Checkpoint) -> str:
    if checkpoint.dictionary_start is not None:
        return "the model's dict.txt"
    return "the model's .bpe vocabulary, its tokenizer.json, or its vocab.json and merges.txt"


def _files(folder: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path for path in found if path.is_file() and not path.name.startswith(".")]


def _merges_for(vocab: Path) -> Path | None:
    twin = vocab.with_name(vocab.stem.replace("vocab", "merges") + ".txt")
    others = _files(vocab.parent, "*merges*.txt", "vocab.bpe")
    return (
        twin if twin.is_file() else next((p for p in others if not looks_like_vocabulary(p)), None)
    )


def _in_folder(folder: Path, checkpoint: Checkpoint) -> Candidates:
    if checkpoint.dictionary_start is not None:
        files = _files(folder, "dict*.txt", "data-bin/dict.txt")
    else:
        files = [p for p in _files(folder, "*.bpe", "*.model") if looks_like_vocabulary(p)]
        files = files or _files(folder, "tokenizer.json") or _files(folder, "*tokenizer.json")
        files = files or _files(folder, "*vocab*.json", "encoder.json") or _files(folder, "*.bpe")
    return {path: load for file in files for path, load in _from_file(file, checkpoint).items()}


def _from_file(path: Path, checkpoint: Checkpoint) -> Candidates:
    config = checkpoint.config
    if checkpoint.dictionary_start is not None:
        return {path: partial(Dictionary, path, checkpoint.dictionary_start)}
    limits = (config.vocab, checkpoint.end_ids)
    if path.suffix == ".json" and "vocab" not in path.name and path.name != "encoder.json":
        if checkpoint.auto_tokenizer and path.with_name("config.json").is_file():
            return {path: partial(auto.from_folder, path, *limits)}
        return {path: partial(standard.from_json, path, *limits)}
    if path.suffix == ".json":
        if merges := _merges_for(path):
            return {path: partial(standard.from_pair, path, merges, *limits)}
        raise ModelError(f"{path} needs its merges.txt beside it. Download that too.")
    if not looks_like_vocabulary(path):
        vocabs = _files(path.parent, "*vocab*.json", "encoder.json")
        if vocab := next((vocab for vocab in vocabs if _merges_for(vocab) == path), None):
            return _from_file(vocab, checkpoint)
    return {path: partial(YouTokenToMe, path, config.vocab, checkpoint.megatron)}


def _choose(found: Candidates, checkpoint: Checkpoint) -> Tokenizer:
    rows = checkpoint.config.vocab
    padding = max(512, 128 * checkpoint.tensor_shards, rows // 10)
    if checkpoint.dictionary_start is not None:
        padding = 0
    loaded = {path: load() for path, load in found.items()}
    fitting = {path: t for path, t in loaded.items() if rows - padding <= t.size <= rows}
    if not fitting:
        path, tokenizer = next(iter(loaded.items()))
        raise ModelError(
            f"The tokenizer {path} has {tokenizer.size} tokens, and the model's embedding has "
            f"{rows} rows. Give the tokenizer that the model was trained with, using --tokenizer."
        )
    if len({path.read_bytes() for path in fitting}) > 1:
        names = ", ".join(path.name for path in fitting)
        raise ModelError(f"Several tokenizers fit this model ({names}). Choose with --tokenizer.")
    return next(iter(fitting.values()))
