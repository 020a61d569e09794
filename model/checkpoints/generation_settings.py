"""Reads a Hugging Face folder's start and end tokens, and notes its unused generation settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mpu_compat.messages import Message

from ..errors import ModelError
from .options import Options, as_options, read_json, text_of, whole_number
from .record import Checkpoint, TextHints

FILE = "generation_config.json"
# GPT-2's tokenizer on the hub, and its vocabulary size without and with padding.
OPENAI, OPENAI_ROWS = "openai-community/gpt2", (50257, 50304)
GPT2_END = 50256  # transformers' default `eos_token_id` for GPT-2, whatever the vocabulary
_WITHOUT_EFFECT = {  # older transformers saved these defaults, even in config.json
    "do_sample": False,
    "early_stopping": False,
    "remove_invalid_values": False,
    "max_length": 20,
    "top_k": 50,
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "diversity_penalty"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "length_penalty"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
}
_NOT_ABOUT_TEXT = ("_", "output_", "return_", "cache_", "transformers_", "use_cache", "compile_")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def with_generation_settings(
    checkpoint: Checkpoint, config: Options, folders: list[Path]
) -> Checkpoint:
    """Adds the end tokens from `config` (its `config.json`) and the first `FILE` in `folders`."""
    notes, stored = list(checkpoint.notes), {}
    if file := next((f / FILE for f in folders if (f / FILE).is_file()), None):
        try:
            stored = read_json(file)
        except ModelError as error:
            notes.append(Message("Any end tokens in {} are not used. {}", FILE, error))

    in_config = _ids(config) or _ids(as_options(config.get("text_config")))
    claimed = tuple(dict.fromkeys(in_config + _ids(stored)))
    converted = "solotron_format" in config
    # A single end id in config.json is often inherited from a base model, and GPT-2's may be only a
    # default. Any other id was set on purpose.
    meant = [i for i in claimed if converted or (i != GPT2_END and in_config != (i,))]
    text = replace(checkpoint.text, claimed_end_ids=claimed, end_ids=tuple(meant))
    text = replace(text, tuned_from=text_of(config, "_name_or_path")[:200])
    if "line_by_line" in config:
        text = _as_aitextgen_reads(text, config["line_by_line"] is True, checkpoint.config.vocab)

    settings = stored if file else in_old_config(config)
    suppressed = settings.get("suppress_tokens")
    reaches_last_row = isinstance(suppressed, list) and checkpoint.config.vocab - 1 in suppressed
    if converted or reaches_last_row:  # the list bans padding rows, which we ban anyway
        settings.pop("suppress_tokens", None)
    if unused := [key[:60] for key, value in settings.items() if _matters(key, value)]:
        where, listed = FILE if file else "config.json", ", ".join(unused[:40])
        notes.append(Message("{} sets {}: not used. Solotron's own settings apply.", where, listed))
    return replace(checkpoint, text=text, notes=notes)


def in_old_config(config: Options) -> Options:
    """Returns the generation settings that older transformers saved in `config.json`."""
    return {k: config[k] for k in _WITHOUT_EFFECT if k in config and _matters(k, config[k])}


def _as_aitextgen_reads(text: TextHints, line_by_line: bool, rows: int) -> TextHints:
    """aitextgen saves no tokenizer. It uses GPT-2's, unless it tuned a hub model with another."""
    default = "/" not in text.tuned_from or text.tuned_from.startswith(("aitextgen", "EleutherAI"))
    hub_id = OPENAI if default and rows in OPENAI_ROWS else None
    return replace(text, needs_start_token=line_by_line, hub_id=hub_id)


def _ids(options: Options) -> tuple[int, ...]:
    value = options.get("eos_token_id")
    ids = map(whole_number, value if isinstance(value, list) else [value])
    return tuple(token for token in ids if token is not None)


def _matters(key: str, value: Any) -> bool:
    if key in _TOKEN_IDS or key.startswith(_NOT_ABOUT_TEXT):
        return False
    return value is not None and value is not False and value not in (_WITHOUT_EFFECT.get(key), [])
