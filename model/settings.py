"""Defines every generation setting. The flags, widgets, API and docs are derived from this."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from mpu_compat.messages import Message

from . import lorebook
from .errors import SettingError
from .files.faults import file_faults
from .presets import PRESETS, STYLE
from .readers.encodings import decode
from .validation import reason_for

MAX_PROMPT_CHARACTERS = 2_000_000
TEXT_LISTS = ("stop", "ban", "dry_sequence_breakers")
CONSTRAINTS = ("json_schema", "regex", "grammar")
MAX_CONSTRAINT = 100_000  # characters
LONG_LENGTH = 1024  # the default max_new_tokens for text that ends by itself
# An answer may well repeat its question, or a turn of phrase from an earlier answer.
CHAT_DEFAULTS = {"max_new_tokens": LONG_LENGTH, "no_repeat_ngram_size": 0}
_Text = Annotated[str, Field(min_length=1, max_length=1000)]
_Bias = tuple[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
_IN_TRANSFORMERS = {"num_return_sequences": "num_samples", "stop_strings": "stop"}
_NEAREST = {  # advice for transformers' settings that have no exact equivalent
    "max_length": Message("Use max_new_tokens, which does not count the prompt."),
    "min_length": Message("Use min_new_tokens, which does not count the prompt."),
    "bad_words_ids": Message("Use ban, which takes the words themselves."),
}


class _Conflict(ValueError):
    """An invalid combination of settings. `args` holds the message and the setting to change."""

    def __str__(self) -> str:
        return str(self.args[0])


def _asks_for_exact_penalties(given: dict[str, Any]) -> bool:
    """Returns whether the n-gram ban or DRY is set explicitly.

    Such a caller expects transformers' or llama.cpp's token-level definition.
    """
    return any(name == "no_repeat_ngram_size" or name.startswith("dry_") for name in given)


def _as_text(name: str, value: Any) -> Any:
    """A schema may be given as a dict or a pydantic model, and world info as data or a `Path`."""
    if name == "world_info" and isinstance(value, os.PathLike):
        with file_faults():
            return decode(Path(value).read_bytes(), Path(value).name, None)
    if name == "json_schema" and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    is_data = isinstance(value, dict) or (name == "world_info" and isinstance(value, list | tuple))
    if is_data and name in ("json_schema", "world_info"):
        try:
            return json.dumps(value, ensure_ascii=False)
        except (TypeError, RecursionError) as error:
            raise ValueError(str(error)) from None
    return "" if value is None else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    preset: str | None = Field(
        None, description=f"One of {', '.join(PRESETS)}; other settings go on top of it"
    )
    max_new_tokens: int = Field(
        128, ge=0, le=1_000_000, description="The most tokens (words or pieces of words) to write"
    )
    min_new_tokens: int = Field(
        0, ge=0, le=1_000_000, description="Do not let the model end before this many tokens"
    )
    temperature: float = Field(
        0.8,
        ge=0,
        le=100,
        description="Higher gives more varied text; 0 always takes the likeliest token",
    )
    top_k: int = Field(50, ge=0, description="Choose among this many likeliest tokens; 0 is off")
    top_p: float = Field(
        0.95,
        ge=0,
        le=1,
        description="Choose among the top tokens whose probabilities add up to this; 0 is off",
    )
    min_p: float = Field(
        0,
        ge=0,
        le=1,
        description="Skip tokens with under this share of the top token's probability; 0 is off",
    )
    typical_p: float = Field(
        1, ge=0, le=1, description="Like top-p, but for the most typical tokens; 1 is off"
    )
    repetition_penalty: float = Field(
        1,
        ge=0.01,
        le=100,
        description="Make tokens that are already in the text less likely; 1 is off",
    )
    presence_penalty: float = Field(
        0,
        ge=-2,
        le=2,
        description="Lower the score of every token that the model has written by this much",
    )
    frequency_penalty: float = Field(
        0,
        ge=-2,
        le=2,
        description="Lower a token's score by this much for each time that it was written",
    )
    no_repeat_ngram_size: int = Field(
        6, ge=0, le=1000, description="Never repeat a run of this many words or tokens; 0 is off"
    )
    dry_multiplier: float = Field(
        0,
        ge=0,
        le=100,
        description="DRY (don't repeat yourself): the penalty for repeating a phrase; 0 is off",
    )
    dry_base: float = Field(
        1.75, ge=1, le=100, description="DRY: how fast the penalty grows with the phrase's length"
    )
    dry_allowed_length: int = Field(
        2, ge=1, le=1000, description="DRY: how many words or tokens may be repeated for free"
    )
    dry_penalty_last_n: int = Field(
        -1, ge=-1, description="DRY: how many tokens to look back over; -1 is all, 0 is off"
    )
    dry_sequence_breakers: tuple[_Text, ...] = Field(
        ("\n", ":", '"', "*", "«", "»", "—"),
        max_length=64,
        description="DRY: a repeated run ends at this text",
    )
    spare_words: bool = Field(
        True, description="Penalties count words, not tokens, and never cut into a word or a name"
    )
    ban: tuple[_Text, ...] = Field(
        (), max_length=1000, description="Never write this word or phrase; word* is any ending"
    )
    logit_bias: tuple[_Bias, ...] = Field(
        (), max_length=100_000, description="By token id, what to add to its logit; -100 bans it"
    )
    stop: tuple[_Text, ...] = Field((), max_length=64, description="Stop before writing this text")
    whole_sentences: bool = Field(
        False, description="End at the last whole sentence within the length"
    )
    json_schema: str = Field(
        "", max_length=MAX_CONSTRAINT, description="Write only JSON that fits this schema"
    )
    regex: str = Field(
        "", max_length=MAX_CONSTRAINT, description="Write only text that matches this pattern"
    )
    grammar: str = Field(
        "",
        max_length=MAX_CONSTRAINT,
        description="Write only text that fits this GBNF or Lark grammar",
    )
    memory: str = Field(
        "",
        max_length=100_000,
        description="Text that the model always reads first; it is not printed",
    )
    world_info: str = Field(
        "",
        max_length=lorebook.MAX_CHARACTERS,
        description="A lorebook: each entry is read while one of its keys is in the recent text",
    )
    authors_note: str = Field(
        "",
        max_length=100_000,
        description="A direction that the model sees a few lines before the end of the text",
    )
    num_beams: int = Field(
        1,
        ge=1,
        le=64,
        description="Beam search: try this many texts at once to find the likeliest; 1 is off",
    )
    length_penalty: float = Field(
        1,
        ge=-10,
        le=10,
        description="In a beam search, above 0 favours longer texts, and below 0 shorter ones",
    )
    seed: int | None = Field(
        None,
        gt=-(2**63),
        lt=2**64,
        description="The same seed gives the same text; without one, each run differs",
    )
    num_samples: int = Field(
        1,
        ge=1,
        le=100_000,
        description="How many texts to write for each prompt; text i uses seed + i",
    )
    greedy: bool = Field(
        False, description="Always take the likeliest token, with no default penalty"
    )
    tidy_spaces: bool = Field(
        False, description="Close up the spaces that ruGPT2's tokenizer leaves in new text"
    )

    @model_validator(mode="before")
    @classmethod
    def _over_the_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if _asks_for_exact_penalties(values):
            values = {"spare_words": False} | values
        if not isinstance(name := values.get("preset"), str):
            return values
        name = name.strip().lower()
        if name not in PRESETS:
            raise _Conflict(
                Message(
                    "There is no preset {}. The presets are: {}",
                    repr(name[:60]),
                    ", ".join(PRESETS),
                ),
                "preset",
            )
        return PRESETS[name] | values | {"preset": name}

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: Any) -> Any:
        if info.field_name in TEXT_LISTS:
            return () if value is None else (value,) if isinstance(value, str) else value
        if info.field_name == "logit_bias" and isinstance(value, Mapping):
            return tuple(value.items())
        if info.field_name in (*CONSTRAINTS, "world_info", "authors_note"):
            return _as_text(info.field_name, value)
        if isinstance(value, str) and cls.model_fields[info.field_name].annotation is float:
            return value.replace(",", ".")
        return value

    @model_validator(mode="after")
    def _a_constraint_decides_the_form(self) -> "Settings":
        """Turns off what would cut or change a constrained text, and gives it room to end."""
        given = [name for name in CONSTRAINTS if getattr(self, name)]
        if given[1:]:
            raise _Conflict(Message("Give only one of {} and {}.", given[0], given[1]), given[1])
        if given:
            vars(self).update(stop=(), whole_sentences=False, tidy_spaces=False)
            for name, value in (("max_new_tokens", LONG_LENGTH), ("no_repeat_ngram_size", 0)):
                if name not in self.model_fields_set:
                    vars(self)[name] = value
        return self

    @model_validator(mode="after")
    def _they_agree(self) -> "Settings":
        if self.min_new_tokens > self.max_new_tokens:
            raise _Conflict(
                Message(
                    "min_new_tokens is above max_new_tokens ({}); raise the latter.",
                    self.max_new_tokens,
                ),
                "max_new_tokens",
            )
        if 1 < self.num_beams < self.num_samples:
            raise _Conflict(
                Message(
                    "num_samples is above num_beams ({}), and each result is a beam; "
                    "raise the latter.",
                    self.num_beams,
                ),
                "num_beams",
            )
        return self

    @model_validator(mode="after")
    def _greedy_drops_the_default_penalty(self) -> "Settings":
        """Turns off the default n-gram ban for greedy decoding.

        The field itself is changed, so that settings that compare equal behave alike.
        """
        if self.takes_likeliest and "no_repeat_ngram_size" not in self.model_fields_set:
            vars(self)["no_repeat_ngram_size"] = 0
        # With greedy decoding and no n-gram ban or DRY, an explicit penalty keeps transformers'
        # token-level definition.
        given = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        alone = self.takes_likeliest and not (self.no_repeat_ngram_size or self.dry_multiplier)
        if given and alone and "spare_words" not in self.model_fields_set:
            vars(self)["spare_words"] = False
        return self

    @property
    def has_story(self) -> bool:
        return bool(self.world_info or self.authors_note)

    def without_story(self) -> "Settings":
        return self.model_copy(update={"world_info": "", "authors_note": ""})

    @property
    def takes_likeliest(self) -> bool:
        return self.greedy or self.temperature == 0 or self.top_k == 1

    @property
    def constraint(self) -> tuple[str, str] | None:
        """The name and the text of the schema, regex or grammar, if there is one."""
        return next(((name, text) for name in CONSTRAINTS if (text := getattr(self, name))), None)

    @property
    def samples_together(self) -> int:
        """How many samples of a prompt are generated together: all in a beam search, else 1."""
        return self.num_samples if self.num_beams > 1 else 1

    def group_of(self, number: int) -> range:
        """Returns the numbers of the samples that are generated together with this one."""
        first = number - number % self.samples_together
        return range(first, first + self.samples_together)


def parse_settings(values: dict[str, Any], defaults: Mapping[str, Any] = {}) -> Settings:
    """Builds Settings from `values`, or raises SettingError.

    `defaults` replace the usual defaults for an interface that has its own. A preset takes
    precedence over them.
    """
    values = _from_transformers(values)
    if values.get("preset") is not None:
        defaults = {name: value for name, value in defaults.items() if name not in STYLE}
    try:
        settings = Settings(**{**defaults, **values})
    except ValidationError as error:
        fault = error.errors()[0]
        if isinstance(conflict := fault.get("ctx", {}).get("error"), _Conflict):
            raise SettingError(str(conflict), conflict.args[1]) from None
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            known = Message("The settings are: {}.", ", ".join(Settings.model_fields))
            step = _NEAREST.get(name, known)
            raise SettingError(Message("There is no setting {}. {}", repr(name), step)) from None
        given = repr(fault["input"])[:60]
        raise SettingError(
            Message("{} cannot be {}. {}", name, given, reason_for(fault)), name
        ) from None
    if settings.world_info:
        lorebook.parse(settings.world_info)  # so that a faulty one is refused at once
    return settings


def _from_transformers(given: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for theirs, value in given.items():
        name = _IN_TRANSFORMERS.get(theirs, theirs)
        if theirs == "do_sample":
            if value not in (True, False):
                raise SettingError("do_sample must be True or False.", theirs)
            name, value = "greedy", not value
        if name in values and values[name] != value:
            raise SettingError(
                Message("{} is given twice, once by transformers' name. Give one.", name), name
            )
        values[name] = value
    return values
