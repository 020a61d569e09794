"""Reads the tokenizer class, special tokens and added tokens from transformers' config files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ..checkpoints.options import Options, as_options, read_json, text_of

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
LISTS = ("additional_special_tokens", "extra_special_tokens")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Declarations:
    settings: Options  # tokenizer_config.json, updated by special_tokens_map.json in older folders
    added: dict[int, Any]  # AddedTokens by id
    class_name: str  # without "Fast"; empty if none is named
    model_type: str  # of the config.json beside them, if there is one
    exist: bool  # whether transformers ever saved a tokenizer here

    @classmethod
    def read(cls, folder: Path) -> "Declarations":
        def file(name: str) -> Options:
            return read_json(folder / name) if (folder / name).is_file() else {}

        settings, config = file("tokenizer_config.json"), file("config.json")
        listed = as_options(settings.get("added_tokens_decoder"))
        added = {
            int(i): token(value) for i, value in listed.items() if i.isdecimal() and piece_of(value)
        }
        if "added_tokens_decoder" not in settings:  # which replaced two older files
            settings |= file("special_tokens_map.json")
            special = set(map(piece_of, named_tokens(settings)))
            for piece, i in file("added_tokens.json").items():
                if type(i) is int:
                    added[i] = token(piece, special=piece in special)
        name = text_of(settings, "tokenizer_class") or text_of(config, "tokenizer_class")
        # `convert` wrote the whole tokenizer, which a family's own class must not rebuild.
        model_type = "" if "solotron_format" in config else text_of(config, "model_type")
        exist = bool(settings or added or name) or (folder / "tokenizer_config.json").is_file()
        return cls(settings, added, name.removesuffix("Fast"), model_type, exist)

    @property
    def roles(self) -> dict[str, str]:
        return {role: piece for role in ROLES if (piece := piece_of(self.settings.get(role)))}


def named_tokens(settings: Options) -> list[Any]:
    """Returns the tokens that have a role or are listed as special, in the order of adding."""
    lists = [value for key in LISTS if isinstance(value := settings.get(key), list)]
    named = [*map(settings.get, ROLES), *(item for items in lists for item in items)]
    return [value for value in named if piece_of(value)]


def piece_of(value: Any) -> str | None:
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


def token(value: Any, **overrides: bool) -> Any:
    """Builds an `AddedToken` from a string, or from a config's mapping of content and flags."""
    flags = {flag: bool(value[flag]) for flag in FLAGS if flag in as_options(value)}
    return AddedToken(piece_of(value), **flags | overrides)
