"""Settings stored with a checkpoint, read with no trust in their shape."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpu_compat.files.containers import impostor
from mpu_compat.files.unpickle import Foreign

from ..errors import ModelError

MAX_TEXT_BYTES = 128 << 20
Options = dict[str, Any]


def read_text(path: Path) -> str:
    """UTF-8, or whatever Notepad and PowerShell save with a byte order mark."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ModelError(f"{path} is past the limit of {MAX_TEXT_BYTES >> 20} MiB for such a file.")
    raw = path.read_bytes()
    if problem := impostor(raw[:512]):
        raise ModelError(f"{path} {problem}.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8. Save it as UTF-8, or download it again.") from None


def read_json(path: Path) -> Options:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}). Mend or download it again."
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} should hold a JSON object. Download it again.")
    return value


def _unwrap(value: Any) -> Any:
    """The data inside a pickled Namespace, config object, dict subclass or OmegaConf node."""
    if not isinstance(value, Foreign):
        return value
    state = value.state[0] if isinstance(value.state, tuple) and value.state else value.state
    if value.items or not isinstance(state, dict):
        return value.items or value
    return state.get("_content", state.get("_val", state))


def as_options(value: Any) -> Options:
    value = _unwrap(value)
    if not isinstance(value, dict):
        return {}
    return {key: _unwrap(item) for key, item in value.items() if isinstance(key, str)}


def find_options(value: Any, *keys: str) -> Options:
    """The outermost mapping under `value` that has one of the keys."""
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
    """For messages: a pickled container can take for ever to print."""
    return repr(value)[:60] if isinstance(value, str | float | bool | None) else "that value"


def count(options: Options, *keys: str) -> int:
    """The first of the keys that holds a positive whole number, as 12, 12.0 or "12"; else 0."""
    for value in map(options.get, keys):
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            with suppress(ValueError, OverflowError):
                if 0 < (number := float(value)) < 1 << 40 and number.is_integer():
                    return int(number)
    return 0


def epsilon(options: Options, *keys: str) -> float:
    for key in keys:
        if (value := options.get(key)) is not None:
            try:
                number = float(value)  # YAML reads 1e-05 as text
            except (TypeError, ValueError, OverflowError):
                number = math.nan
            if not 0 <= number < 1:
                raise ModelError(f"The setting {key} cannot be {shown(value)}. Mend the config.")
            return number
    return 1e-5
