"""A Hugging Face folder's tokenizer as `AutoTokenizer` gives it.

Its classes adjust `tokenizer.json`, but importing them takes seconds. So the two plainest are
followed here, and only where the folder's files agree with each other.
"""

from pathlib import Path
from typing import Any

from tokenizers import decoders, models, pre_tokenizers

from ..checkpoints.options import Options, as_options, read_json
from . import standard
from .standard import ROLES, StandardTokenizer, declared_in, piece_of

_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_TRUSTING_TYPES = ("llama", "qwen3", "gpt_neox")  # for these, the class that is named is used
_AS_STORED = ("PreTrainedTokenizerFast", "TokenizersBackend")
_GPT2 = ("GPT2Tokenizer", "GPT2TokenizerFast")
_GPT2_ROLES = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_UNDERSTOOD = {
    *ROLES,
    *_LISTS,
    *("add_bos_token", "add_eos_token"),  # not read beside a tokenizer.json
    *("add_prefix_space", "added_tokens_decoder", "split_special_tokens", "tokenizer_class"),
    *("backend", "chat_template", "clean_up_tokenization_spaces", "errors", "is_local"),
    *("local_files_only", "model_input_names", "model_max_length", "padding_side", "vocab_size"),
}


def from_folder(path: Path, rows: int, claimed: tuple[int, ...]) -> StandardTokenizer:
    """`path` is the `tokenizer.json`."""
    declared = declared_in(path.parent)
    core = standard.read_core(path, rows)
    if not _adjusted_here(core, path.parent, declared):
        core = _from_transformers(path.parent, rows) or core
    return StandardTokenizer(path.name, core, declared, rows, claimed)


def _adjusted_here(core: Any, folder: Path, declared: Options) -> bool:
    """If this is False, `core` is unchanged."""
    name = declared.get("tokenizer_class")
    if (
        name not in (*_AS_STORED, *_GPT2)
        or read_json(folder / "config.json").get("model_type") not in _TRUSTING_TYPES
        or not declared.keys() <= _UNDERSTOOD
        or not _adds_no_tokens(core, folder, (_GPT2_ROLES if name in _GPT2 else {}) | declared)
    ):
        return False
    if name in _AS_STORED:
        return not declared.get("add_prefix_space")
    if not _is_plain_bpe(core.model):
        return False
    core.normalizer, core.decoder = None, decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(bool(declared.get("add_prefix_space")))
    return True


def _adds_no_tokens(core: Any, folder: Path, declared: Options) -> bool:
    """Whether every token that the other files name is in `tokenizer.json`, with the same rules."""
    stored = {
        str(token): {flag: getattr(added, flag) for flag in _FLAGS}
        for token, added in core.get_added_tokens_decoder().items()
    }
    lists = [declared.get(key, []) for key in _LISTS]
    if not all(isinstance(pieces, list) for pieces in lists):
        return False
    named = [declared[role] for role in ROLES if role in declared] + lists[0] + lists[1]
    special = {added["content"]: added for added in stored.values() if added["special"]}
    return (
        declared.get("added_tokens_decoder", stored) == stored
        and not (folder / "added_tokens.json").exists()
        and all(
            piece_of(token) in special
            and as_options(token).items() <= special[piece_of(token)].items()
            for token in named
        )
    )


def _is_plain_bpe(model: Any) -> bool:
    return isinstance(model, models.BPE) and not any(
        (
            model.dropout,
            model.unk_token,
            model.continuing_subword_prefix,
            model.end_of_word_suffix,
            model.byte_fallback,
            model.ignore_merges,
        )
    )


def _from_transformers(folder: Path, rows: int) -> Any:
    from transformers import AutoTokenizer

    try:
        core = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        ).backend_tokenizer
    except Exception:  # a class of the repository's own, or one that needs another package
        return None
    return core if core.get_vocab_size() <= rows else None
