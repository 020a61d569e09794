"""Loads a vocabulary with the tokenization rules of the library that saved it.

If transformers saved it, the result must match `AutoTokenizer`, whose classes rebuild a tokenizer
by their own rules. Importing them takes seconds, so the two simplest, `PreTrainedTokenizerFast` and
`GPT2Tokenizer`, are reproduced here wherever the folder holds nothing that could make the results
differ.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import models

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.record import TextHints
from ..errors import ModelError
from . import cores, in_transformers, sentencepiece
from .base import END, Tokenizer
from .declarations import FLAGS, LISTS, ROLES, Declarations, named_tokens, piece_of, token
from .standard import StandardTokenizer, set_prefix

_STANDARD_NAMES = ("tokenizer.json", "vocab.json", "vocab.txt")
_GPT2_TYPES = ("", "gpt2", "opt", "gpt_neo", "gptj")  # they imply GPT2Tokenizer
# For these, AutoTokenizer uses the class that the folder names.
_TRUSTING_TYPES = (*_GPT2_TYPES, "llama", "qwen3", "gpt_neox")
_AS_STORED = ("PreTrainedTokenizer", "TokenizersBackend")
_GPT2_ROLES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END)
_UNDERSTOOD = {
    *ROLES,
    *LISTS,
    *("add_bos_token", "add_eos_token", "add_prefix_space", "added_tokens_decoder"),
    *("split_special_tokens", "tokenizer_class"),
    *("backend", "chat_template", "clean_up_tokenization_spaces", "errors", "is_local"),
    *("local_files_only", "model_input_names", "model_max_length", "max_len", "name_or_path"),
    *("padding_side", "truncation_side", "special_tokens_map_file", "vocab_size"),
}


def from_description(path: Path, rows: int, hints: TextHints) -> Tokenizer:
    """Loads a `tokenizer.json`. Without transformers' config files, it is used as it is."""
    declared, core = Declarations.read(path.parent), cores.from_description(path)
    plain = declared.class_name in _AS_STORED or (
        declared.model_type in ("", "gpt2") and not declared.exist
    )
    if plain or path.name not in _STANDARD_NAMES:
        sure = not declared.exist or _follows_stored(core, declared)
        if not declared.exist:
            _make_end_special(core)
    else:
        sure = _follows_gpt2(core, declared, described=True)
    as_stored = partial(StandardTokenizer, path.name, declared=declared, rows=rows, hints=hints)
    if sure:
        return as_stored(core)
    return _by_transformers(
        path, declared, rows, hints, lambda: as_stored(cores.from_description(path))
    )


def from_pair(vocab: Path, merges: Path | None, rows: int, hints: TextHints) -> Tokenizer:
    declared = Declarations.read(vocab.parent)

    build = partial(_build_pair, vocab, merges, declared, rows, hints)
    if declared.class_name in ("", "GPT2Tokenizer") and declared.model_type in _TRUSTING_TYPES:
        tokenizer, sure = build()
        if sure:
            return tokenizer
    return _by_transformers(vocab, declared, rows, hints, lambda: build()[0])


def _build_pair(
    vocab: Path, merges: Path | None, declared: Declarations, rows: int, hints: TextHints
) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether transformers is sure to build the same one."""
    if merges is None:
        raise ModelError(Message("{} needs its merges.txt beside it. Download that too.", vocab))
    core, sure = cores.from_pair(vocab, merges), not declared.class_name
    byte_level = core.normalizer is None
    if byte_level and (declared.exist or declared.model_type):
        sure = _follows_gpt2(core, declared, described=False)
    else:
        _make_end_special(core)
    name = f"{'byte-level BPE' if byte_level else 'BPE'}, {vocab.name}"
    return StandardTokenizer(name, core, declared, rows, hints), sure


def from_word_pieces(path: Path, rows: int, hints: TextHints) -> Tokenizer:
    declared = Declarations.read(path.parent)

    def ours() -> Tokenizer:
        core = cores.from_word_pieces(path, declared.settings)
        _add(core, declared.added, named_tokens(declared.settings))
        return StandardTokenizer(f"WordPiece, {path.name}", core, declared, rows, hints)

    return _by_transformers(path, declared, rows, hints, ours) if _has_class(declared) else ours()


def from_sentencepiece(path: Path, rows: int, hints: TextHints) -> Tokenizer:
    declared = Declarations.read(path.parent)
    ours = sentencepiece.load(path, declared, rows, hints)
    if not _has_class(declared) or isinstance(ours, sentencepiece.Cpm):
        return ours
    return _by_transformers(path, declared, rows, hints, lambda: ours)


def _has_class(declared: Declarations) -> bool:
    """Whether the folder names or implies a class that may read files other than GPT-2's."""
    return bool(declared.class_name) or declared.model_type not in (*_TRUSTING_TYPES, "mistral")


def _by_transformers(
    path: Path, declared: Declarations, rows: int, hints: TextHints, ours: Callable[[], Tokenizer]
) -> Tokenizer:
    """Loads with `AutoTokenizer`, or with `ours` if that fails or does not read this file name."""
    if path.name not in _STANDARD_NAMES and path.suffix not in (".model", ".spm"):
        return ours()
    try:
        return in_transformers.load(path, declared, rows, hints)
    except in_transformers.CannotBuild as error:
        tokenizer = ours()
        report.notice(
            Message(
                "transformers cannot build this tokenizer ({}), so {} is used as it is. Any "
                "further rules of its class are left out.",
                error,
                path.name,
            )
        )
        return tokenizer


def _is_understood(declared: Declarations) -> bool:
    lists = [declared.settings.get(key) or [] for key in LISTS]
    return (
        declared.model_type in _TRUSTING_TYPES
        and declared.settings.keys() <= _UNDERSTOOD
        and all(isinstance(items, list) for items in lists)
        and not all(lists)
    )


def _follows_stored(core: Any, declared: Declarations) -> bool:
    return (
        _add(core, declared.added, named_tokens(declared.settings))
        and _is_understood(declared)
        and not declared.settings.get("add_prefix_space")
    )


def _follows_gpt2(core: Any, declared: Declarations, described: bool) -> bool:
    """Configures `core` as GPT2Tokenizer would, and returns whether that surely matches.

    `described` means that `core` was loaded from a `tokenizer.json`.
    """
    settings = _GPT2_ROLES | declared.settings
    implied = not declared.class_name and declared.model_type in _GPT2_TYPES
    sure = _is_understood(declared) and _is_plain_bpe(core.model)
    cores.as_byte_level(core, bool(settings.get("add_prefix_space")))
    sure &= _add(core, declared.added, named_tokens(settings))
    start = core.token_to_id(piece_of(settings["bos_token"]) or "")
    if settings.get("add_bos_token") and not described and start is not None:
        set_prefix(core, [start])  # beside a tokenizer.json, transformers ignores the setting
    return sure and (implied or declared.class_name == "GPT2Tokenizer")


def _make_end_special(core: Any) -> None:
    """Makes GPT-2's end token a special token, for folders with no files that declare it."""
    if core.token_to_id(END) is not None:
        _add(core, {}, [END])


def _add(core: Any, added: dict[int, Any], named: list[Any]) -> bool:
    """Adds missing tokens to `core`. Returns False if the files disagree on an id or flags."""
    stored, agreed = core.get_added_tokens_decoder(), True
    for token_id, wanted in sorted(added.items()):
        if token_id in stored:
            agreed &= _rules(stored[token_id]) == _rules(wanted)
        else:
            core.add_tokens([wanted])
            agreed &= core.token_to_id(wanted.content) == token_id and not stored
    agreed &= not added or stored.keys() <= added.keys()
    present = {own.content: own for own in core.get_added_tokens_decoder().values()}
    for value in named:
        wanted = token(value, special=True)
        if own := present.get(wanted.content):
            agreed &= own.special and (isinstance(value, str) or _rules(own) == _rules(wanted))
        else:
            core.add_tokens([wanted])
            present[wanted.content] = wanted
    return agreed


def _rules(added: Any) -> tuple[Any, ...]:
    return tuple(getattr(added, name) for name in ("content", *FLAGS))


def _is_plain_bpe(model: Any) -> bool:
    return isinstance(model, models.BPE) and not any(
        (
            model.unk_token,
            model.continuing_subword_prefix,
            model.end_of_word_suffix,
            model.byte_fallback,
            model.ignore_merges,
        )
    )
