"""Trains a new tokenizer on the data, or adds special tokens to an existing one."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers

from mpu_compat.messages import Message

from ...checkpoints.options import read_text
from ...checkpoints.record import TextHints
from ...errors import SettingError
from ...files.whole_files import write_json
from ...tokenization import cores, open_tokenizer
from ...tokenization.base import END, Tokenizer, save_core
from ...tokenization.declarations import ROLES
from ...tokenization.dictionary import SPECIAL_SYMBOLS, Dictionary
from ...tokenization.sentencepiece import Cpm

_WORD_END = "</w>"


def learn(texts: Iterable[str], size: int, folder: Path) -> None:
    """Trains a byte-level BPE like GPT-2's, or a character vocabulary if `size` is 0."""
    if size:
        core = cores.as_byte_level(tokenizers.Tokenizer(models.BPE()), add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            show_progress=False,
            special_tokens=[END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
        core.train_from_iterator(texts, trainer)
    else:
        characters = sorted({"\n"}.union(chain.from_iterable(texts)))
        core = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(characters)}, []))
        core.decoder = decoders.Fuse()
        core.add_special_tokens([END])
    save_core(core, folder, {"bos_token": END, "eos_token": END})


def learn_dictionary(texts: Iterable[str], size: int, folder: Path) -> None:
    """Writes fairseq's `dict.txt` and subword-nmt's `bpecodes`. A `size` of 0 learns no merges."""
    core = tokenizers.Tokenizer(models.BPE(end_of_word_suffix=_WORD_END))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, show_progress=False, end_of_word_suffix=_WORD_END
    )
    core.train_from_iterator(texts, trainer)
    learned = json.loads(core.to_str())["model"]
    pieces = {*learned["vocab"], *(c + _WORD_END for c in learned["vocab"] if len(c) == 1)}
    symbols = {p.removesuffix(_WORD_END) if p.endswith(_WORD_END) else f"{p}@@" for p in pieces}
    symbols -= {"", *SPECIAL_SYMBOLS}
    _write_lines(folder / "dict.txt", (f"{symbol} 1" for symbol in sorted(symbols)))
    _write_lines(folder / "bpecodes", ["#version: 0.2", *map(" ".join, learned["merges"])])


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


def with_special_tokens(
    tokenizer: Tokenizer, special_tokens: Sequence[str], hints: TextHints, folder: Path
) -> Tokenizer:
    """Returns the tokenizer with special tokens added.

    Existing ids do not change. `folder` must be empty, and receives the new tokenizer's files.
    """
    if not all(token.strip() and token == token.strip() for token in special_tokens):
        raise _cannot(Message("A special token cannot be empty, or begin or end with a space."))
    tokenizer.save(folder)
    if isinstance(tokenizer, Dictionary):
        file = folder / "dict.txt"
        if any(len(token.split()) > 1 for token in special_tokens):
            raise _cannot(Message("A fairseq dictionary cannot hold a token with a space in it."))
        lines = read_text(file).rstrip("\r\n").split("\n")
        known = {line.split(" ")[0] for line in lines} | {*SPECIAL_SYMBOLS}
        _write_lines(
            file, [*lines, *(f"{t} 0" for t in dict.fromkeys(special_tokens) if t not in known)]
        )
        return open_tokenizer(file, hints).tokenizer

    file = folder / "tokenizer.json"
    if isinstance(tokenizer, Cpm) or not file.is_file():
        raise _cannot(Message("The tokenizer ({}) cannot take new tokens.", tokenizer.name))
    core = cores.from_description(file)
    core.add_tokens([f"<|unused {i}|>" for i in range(core.get_vocab_size(), tokenizer.rows)])
    # If the tokenizer splits special tokens like ordinary text, only a non-special added token is
    # matched whole.
    config = json.loads(read_text(folder / "tokenizer_config.json"))
    if any(config.get(role) in special_tokens for role in ROLES):  # which is always special
        config["split_special_tokens"] = False
        write_json(folder / "tokenizer_config.json", config)
    special = not config["split_special_tokens"]
    core.add_tokens(
        [AddedToken(token, special=special, normalized=False) for token in special_tokens]
    )
    file.write_text(core.to_str(), encoding="utf-8")
    grown = open_tokenizer(file, TextHints()).tokenizer
    if tokenizer.end_ids:
        grown.start_id, grown.end_ids = tokenizer.start_id, tokenizer.end_ids
    elif END in special_tokens:
        grown.end_ids = (core.token_to_id(END),)
    return grown


def _cannot(problem: str) -> SettingError:
    return SettingError(Message("{} Change --special-tokens.", problem), "special_tokens")
