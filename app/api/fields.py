"""Builds Settings from a request's fields, accepting other servers' names for them."""

import json
from contextlib import suppress
from typing import Any

from model.errors import SettingError
from model.settings import TEXT_LISTS, Settings, parse_settings

MAX_TOKENS = 4096
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "no_repeat_ngram_size": 0}
_MOST_NAMED = 200
_IN_ERRORS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "num_samples": "n"}
_NAMES = {name: (name,) for name in (*Settings.model_fields, "do_sample")} | {  # the first wins
    "max_new_tokens": ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict"),
    "min_new_tokens": ("min_tokens", "min_new_tokens"),
    "num_samples": ("n", "num_samples", "num_return_sequences"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty", "rep_pen"),
    "typical_p": ("typical_p", "typical"),
    "stop": ("stop", "stopping_strings", "stop_strings"),
    "ban": ("ban", "banned_strings", "banned_tokens"),
    "ignore_eos": ("ignore_eos", "ban_eos_token"),
}


def settings_of(
    fields: dict[str, Any], length: int, clamps: bool = False
) -> tuple[Settings, list[str]]:
    """Returns the settings, and the names of the fields that had no effect.

    `length` is the route's default for max_tokens. With `clamps`, a larger one than the limit is
    lowered to it.
    """
    values, ignored = {}, dict(fields)
    for setting, names in _NAMES.items():
        if given := [name for name in names if name in fields]:
            values[setting] = _tidied(setting, fields[given[0]])
            for name in given:
                if fields[name] == fields[given[0]]:
                    del ignored[name]
    if values.get("top_p") == 0:  # here it means the likeliest token alone, not "off"
        values["top_k"] = 1
    # To OpenAI's clients, -1 is a seed like any other. To those of llama.cpp's server, which show
    # themselves by fields that we ignore, it asks for a new one.
    if values.get("seed") == -1 and ignored:
        del values["seed"]
    if clamps and type(wanted := values.get("max_new_tokens")) is int:
        values["max_new_tokens"] = min(wanted, MAX_TOKENS)
    if values.pop("ignore_eos", False):
        values["min_new_tokens"] = values.get("max_new_tokens", length)
    try:
        settings = parse_settings(values, UNFILTERED | {"max_new_tokens": length})
    except SettingError as error:
        raise error.renamed(_IN_ERRORS) from None
    if settings.max_new_tokens > MAX_TOKENS:
        raise SettingError(f"max_tokens is past the limit of {MAX_TOKENS}.", "max_tokens")
    return settings, names_of(ignored)


def names_of(fields: dict[str, Any]) -> list[str]:
    return [name[:100] for name in sorted(fields)[:_MOST_NAMED]]


def _tidied(setting: str, value: Any) -> Any:
    """Converts other servers' ways of writing a value to the one that Settings takes."""
    if setting == "dry_sequence_breakers" and isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if setting in TEXT_LISTS and isinstance(value, str | list):
        return [text for text in ([value] if isinstance(value, str) else value) if text != ""]
    if setting == "logit_bias" and isinstance(value, list):
        return [[p[0], -100] if isinstance(p, list) and _is_ban(p) else p for p in value]
    if setting == "json_schema" and value == {}:  # some clients send this for "none"
        return None
    if value == -1:
        return {"top_k": 0, "max_new_tokens": MAX_TOKENS}.get(setting, value)
    return value


def _is_ban(pair: list[Any]) -> bool:
    return len(pair) == 2 and pair[1] is False
