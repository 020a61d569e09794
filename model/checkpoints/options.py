"""Reads the settings stored with a checkpoint, treating their types and sizes as untrusted."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpu_compat.files.containers import impostor
from mpu_compat.files.unpickle import Foreign
from mpu_compat.messages import Message

from ..errors import ModelError, on_one_line

MAX_TEXT_BYTES = 128 << 20
MAX_YAML_BYTES = 1 << 20
CLASS_KEY = "_pickled_class"  # the key that holds an unpickled object's class name
Options = dict[str, Any]


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ModelError(
            Message("{} is over the limit of {} MiB for such a file.", path, MAX_TEXT_BYTES >> 20)
        )
    raw = path.read_bytes()
    if problem := impostor(raw[:512], path):
        raise ModelError(problem)
    return raw


def read_text(path: Path) -> str:
    """Reads UTF-8, or the encodings with a byte order mark that Notepad and PowerShell save."""
    raw = read_bytes(path)
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise ModelError(
            Message("{} is not UTF-8. Save it as UTF-8, or download it again.", path)
        ) from None


def text_settings(config: Options) -> Options:
    """Returns the language model's settings, which a multimodal model keeps in `text_config`."""
    return as_options(config.get("text_config")) or config


def with_text_settings(config: Options, **changes: Any) -> Options:
    """Returns the config with its language model's settings changed, at every level they appear."""
    if not (inner := as_options(config.get("text_config"))):
        return config | changes
    repeated = {key: value for key, value in changes.items() if key in config}
    return config | repeated | {"text_config": inner | changes}


def read_json(path: Path) -> Options:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            Message("{} is not valid JSON ({}). Fix it, or download it again.", path, error)
        ) from None
    if not isinstance(value, dict):
        raise ModelError(Message("{} should contain a JSON object. Download it again.", path))
    return value


def parse_yaml(text: str, where: str) -> Options:
    import yaml

    try:
        if len(text) > MAX_YAML_BYTES:
            raise ValueError("it is past the limit of 1 MiB")
        depth = aliases = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > 32 or aliases > 16:  # merged aliases grow exponentially
                raise ValueError("it is nested too deeply, or has too many aliases")
        return as_options(yaml.safe_load(text))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        cause = on_one_line(error, 200)
        raise ModelError(
            Message("The config in {} cannot be read: {}. Fix it.", where, cause)
        ) from None


def _unwrap(value: Any) -> Any:
    """Returns the data in a pickled Namespace, config object, dict subclass or OmegaConf node."""
    if not isinstance(value, Foreign):
        return value
    state = value.state[0] if isinstance(value.state, tuple) and value.state else value.state
    if value.items or not isinstance(state, dict):
        return value.items or value
    return state.get("_content", state.get("_val", state | {CLASS_KEY: value.name}))


def as_options(value: Any) -> Options:
    value = _unwrap(value)
    if not isinstance(value, dict):
        return {}
    return {key: _unwrap(item) for key, item in value.items() if isinstance(key, str)}


def find_options(value: Any, *keys: str) -> Options:
    """Returns the outermost mapping under `value` that has one of the keys, or an empty one."""
    level = [value]
    for _ in range(5):
        found = [as_options(item) for item in level[:200]]
        for options in found:
            if any(key in options for key in keys):
                return options
        level = [item for options in found for item in options.values() if _holds_more(item)]
    return {}


def _holds_more(value: Any) -> bool:
    return isinstance(value, dict | Foreign)


def shown(value: Any) -> str:
    """Formats a value for a message. Containers are left out: a pickled one can be huge."""
    brief = isinstance(value, str | float | bool | None) or (
        isinstance(value, int) and value.bit_length() < 64
    )
    return repr(value)[:60] if brief else Message("that value")


def whole_number(value: Any) -> int | None:
    """Converts 12, 12.0 or "12" to an int. Returns None for other values, such as negative ones."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 <= (found := float(value)) < 1 << 40 and found.is_integer():
                return int(found)
    return None


def count(options: Options, *keys: str) -> int:
    """Returns the first positive integer among the keys' values, or 0."""
    return next(filter(None, (whole_number(options.get(key)) for key in keys)), 0)


def text_of(options: Options, *keys: str) -> str:
    """Returns the first non-empty string among the keys' values, or ""."""
    return next((value for value in map(options.get, keys) if value and isinstance(value, str)), "")


def number(options: Options, *keys: str, default: float, below: float = 1e30) -> float:
    """Returns the value of the first key that is set. It must be a number in [0, `below`)."""
    for key in keys:
        if (value := options.get(key)) is not None:
            try:
                found = float(value)  # YAML reads 1e-05 as text
            except (TypeError, ValueError, OverflowError):
                found = math.nan
            if not 0 <= found < below:
                raise ModelError(
                    Message("The setting {} cannot be {}. Fix the config.", key, shown(value))
                )
            return found
    return default


def epsilon(options: Options, *keys: str) -> float:
    return number(options, *keys, default=1e-5, below=1)
