"""The settings as the page shows them, derived from `Settings`, and the presets over them."""

from typing import Any

from app.completion_request import MAX_TOKENS
from app.ui.translations import Words
from model import ModelError
from model.settings import Settings, parse_settings

MAX_COMPARED = 8
# Useful ranges, where those that `Settings` allows are too wide for a slider.
_RANGES = {
    "max_new_tokens": (1, 1024),
    "min_new_tokens": (0, 256),
    "temperature": (0, 2),
    "top_k": (0, 200),
    "repetition_penalty": (1, 2),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "no_repeat_ngram_size": (0, 12),
    "num_samples": (2, MAX_COMPARED),
}
ALWAYS_SHOWN = ("max_new_tokens", "temperature", "num_samples")
DEFAULTS = Settings().model_dump() | {"max_new_tokens": 64, "num_samples": 3}
_STYLE = ("temperature", "top_k", "top_p", "min_p", "no_repeat_ngram_size", "greedy")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_CHANGES: dict[str, dict[str, Any]] = {
    "Balanced": {},
    "Careful": {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "no_repeat_ngram_size": 4},
    "Adventurous": {"temperature": 1.1, "top_k": 0, "top_p": 1, "min_p": 0.02},
    "Greedy": {"greedy": True, "no_repeat_ngram_size": 0},
}
PRESETS = {
    name: {key: DEFAULTS[key] for key in (*_STYLE, *_PENALTIES)} | changes
    for name, changes in _CHANGES.items()
}


def describe(name: str, say: Words) -> dict[str, Any]:
    """What the page's script builds a setting's control from."""
    annotation, value = Settings.model_fields[name].annotation, DEFAULTS[name]
    label, info = say.setting(name)
    common = {
        "name": name,
        "label": label,
        "info": info,
        "value": value,
        "alwaysShown": name in ALWAYS_SHOWN,
    }
    if annotation is bool:
        return common | {"kind": "switch"}
    if annotation not in (int, float):
        return common | {"kind": "text", "value": value or "", "lines": 2 if name == "stop" else 1}
    low, high = _RANGES.get(name, (0, max(1, 2 * value)))
    return common | {
        "kind": "number",
        "min": low,
        "max": high,
        "step": 0.01 if annotation is float else 1,
    }


def settings_from(values: dict[str, Any]) -> Settings:
    """From the controls' values: stop strings come one on each line, and no seed as a blank."""
    given = {name: value for name, value in values.items() if value is not None and value != ""}
    if isinstance(given.get("stop"), str):
        given["stop"] = [line.replace("\\n", "\n") for line in given["stop"].split("\n") if line]
    settings = parse_settings(given)
    if settings.max_new_tokens > MAX_TOKENS:
        raise ModelError(f"The page writes {MAX_TOKENS} tokens at a time at most.")
    return settings
