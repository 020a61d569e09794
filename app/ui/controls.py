"""The settings as the page shows them, derived from `Settings`, and the presets over them."""

import re
from typing import Any

from app.api.fields import MAX_TOKENS
from app.ui.translations import Words
from model import lorebook, presets
from model.errors import SettingError
from model.settings import CHAT_DEFAULTS, TEXT_LISTS, Settings, parse_settings
from mpu_compat.messages import Message

MAX_COMPARED = 8
# A word or phrase in a list that commas part. In quotation marks, it may hold a comma itself.
_LISTED = re.compile(
    r"""\s*(?:"([^"]+)"|«([^»]+)»|“([^”]+)”|'([^']+)'|([^,;]+?))\s*(?:[,;]|$|(?<=["»”]\s))"""
)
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
    "typical_p": (0, 1),
    "dry_multiplier": (0, 5),
    "dry_base": (1, 4),
    "dry_allowed_length": (1, 10),
    "dry_penalty_last_n": (-1, 4096),
    "num_beams": (1, 16),
    "length_penalty": (-2, 2),
    "num_samples": (2, MAX_COMPARED),
}
_LINES = {
    "stop": 2,
    "ban": 2,
    "dry_sequence_breakers": 2,
    "memory": 3,
    "authors_note": 2,
    "json_schema": 3,
    "grammar": 3,
}
STORY = ("memory", "authors_note", "world_info")  # the settings that add to the prompt
ALWAYS_SHOWN = ("max_new_tokens", "temperature", *STORY, "ban", "num_samples")
_LEFT_OUT = ("preset", "logit_bias", "greedy")  # `greedy` would silently override Temperature
SHOWN = [
    name for name in dict.fromkeys([*ALWAYS_SHOWN, *Settings.model_fields]) if name not in _LEFT_OUT
]
DEFAULTS = Settings().model_dump() | {"max_new_tokens": 64, "num_samples": 3}


def _preset(changes: dict[str, Any]) -> dict[str, Any]:
    values = {key: DEFAULTS[key] for key in presets.STYLE} | changes
    if values.pop("greedy"):
        values["temperature"] = 0
    return values


PRESETS = {name.capitalize(): _preset(changes) for name, changes in presets.PRESETS.items()}
FOR_NEW_DRAFTS = PRESETS["Story"] | {"memory": "", "ban": ""}


IN_CHAT = ("max_new_tokens", "temperature", "top_p", "repetition_penalty", "json_schema")


def describe_for_chat(say: Words) -> list[dict[str, Any]]:
    fields = [describe(name, say) for name in IN_CHAT]
    fields[0] |= {"value": CHAT_DEFAULTS["max_new_tokens"], "max": MAX_TOKENS}
    return fields


def describe(name: str, say: Words) -> dict[str, Any]:
    """Returns the description from which the page's script builds a setting's control."""
    annotation, value = Settings.model_fields[name].annotation, DEFAULTS[name]
    label, info = say.setting(name)
    common = {
        "name": name,
        "label": label,
        "info": info,
        "value": value,
        "alwaysShown": name in ALWAYS_SHOWN,
    }
    if name == "world_info":
        return common | {"kind": "lorebook"}
    if annotation is bool:
        return common | {"kind": "switch"}
    if annotation not in (int, float):
        listed: Any = value if name in TEXT_LISTS else ()
        text = "\n".join(one.replace("\n", "\\n") for one in listed)
        return common | {"kind": "text", "value": text, "lines": _LINES.get(name, 1)}
    low, high = _RANGES.get(name, (0, max(1, 2 * value)))
    return common | {
        "kind": "number",
        "min": low,
        "max": high,
        "step": 0.01 if annotation is float else 1,
    }


def steering_of(settings: dict[str, Any]) -> dict[str, str]:
    """Returns those of the stored settings that steer a text with words of their own."""
    texts = {name: settings.get(name) or "" for name in STORY}
    if texts["world_info"]:
        entries = lorebook.parse(texts["world_info"]).entries
        texts["world_info"] = "; ".join(one.name for one in entries if not one.disabled)[:2000]
    texts["ban"] = ", ".join(settings.get("ban") or ())
    return {name: text for name, text in texts.items() if text.strip()}


def summary_of(settings: dict[str, Any], say: Words) -> list[tuple[str, str]]:
    """Returns the label and the value of each stored setting that differs from its default."""
    usual = Settings().model_dump(mode="json")
    changed = {
        name: settings[name] for name in SHOWN if settings.get(name, usual[name]) != usual[name]
    }
    changed.pop("num_samples", None)
    listed = []
    for name, value in (changed | steering_of(settings)).items():
        if isinstance(value, bool):
            value = say("yes") if value else say("no")
        elif isinstance(value, float):
            value = say.message(Message("{:g}", value))
        text = ", ".join(map(repr, value)) if isinstance(value, list) else str(value)
        listed.append((say.setting(name)[0], text if len(text) <= 200 else f"{text[:200]}…"))
    return listed


def _phrases_in(line: str) -> list[str]:
    """A line without letters, such as a comma or a line break, is meant as it is."""
    if not re.search(r"\w", line) or "\n" in line:
        return [line]
    phrases = ("".join(groups) for groups in _LISTED.findall(line[:10_000]))
    return [phrase for phrase in phrases if phrase.strip()]


def settings_from(values: dict[str, Any]) -> Settings:
    """Builds Settings from the controls. Lists have one item per line, and blanks are unset."""
    given = {name: value for name, value in values.items() if value is not None and value != ""}
    for name in TEXT_LISTS:
        if isinstance(lines := values.get(name), str):
            given[name] = [line.replace("\\n", "\n") for line in lines.split("\n") if line]
    if isinstance(values.get("ban"), str):
        given["ban"] = [phrase for line in given["ban"] for phrase in _phrases_in(line)]
    # The page always sends the penalties' values, which would otherwise turn `spare_words` off.
    settings = parse_settings({"spare_words": True} | given)
    if settings.max_new_tokens > MAX_TOKENS:
        message = Message(
            "The page writes {} tokens at a time at most. Lower max_new_tokens.", MAX_TOKENS
        )
        raise SettingError(message, "max_new_tokens")
    return settings
