"""Every setting of a request, once. Flags, widgets, the API and the docs derive from this."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from .errors import SettingError

DEFAULT_MODEL = "openai-community/gpt2"
PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8", "int4")
MAX_PROMPT_CHARACTERS = 2_000_000


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: int = Field(128, ge=0, le=1_000_000, description="Most tokens to write")
    min_new_tokens: int = Field(
        0, ge=0, le=1_000_000, description="Tokens to write before the end token is allowed"
    )
    temperature: float = Field(
        0.8, ge=0, le=100, description="Higher is more varied; 0 is the same as greedy"
    )
    top_k: int = Field(50, ge=0, description="Choose among this many likeliest tokens; 0 is off")
    top_p: float = Field(
        0.95, ge=0, le=1, description="Choose among the likeliest tokens that sum to this; 0 is off"
    )
    min_p: float = Field(
        0, ge=0, le=1, description="Drop tokens below this share of the likeliest one; 0 is off"
    )
    repetition_penalty: float = Field(
        1, ge=0.01, le=100, description="Scale down the logits of tokens in the text; 1 is off"
    )
    presence_penalty: float = Field(
        0, ge=-2, le=2, description="Subtract this from the logits of tokens already written"
    )
    frequency_penalty: float = Field(
        0, ge=-2, le=2, description="Subtract this for each time that a token has been written"
    )
    no_repeat_ngram_size: int = Field(
        6, ge=0, le=1000, description="Never repeat a run of this many tokens; 0 is off"
    )
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...] = Field(
        (), max_length=64, description="End before this text"
    )
    seed: int | None = Field(
        None, gt=-(2**63), lt=2**64, description="Makes a run repeatable; by default a new one"
    )
    num_samples: int = Field(
        1, ge=1, le=100_000, description="Samples for each prompt; sample i uses seed + i"
    )
    greedy: bool = Field(
        False, description="Always take the likeliest token, with no default penalty"
    )
    tidy_spaces: bool = Field(
        False, description="Close up the spaces that ruGPT2's tokenizer leaves in new text"
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_type_it(cls, value: Any, info: Any) -> Any:
        if info.field_name == "stop":
            return () if value is None else (value,) if isinstance(value, str) else value
        if isinstance(value, str) and cls.model_fields[info.field_name].annotation is float:
            return value.replace(",", ".")
        return value

    @model_validator(mode="after")
    def _lengths_agree(self) -> "Settings":
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens is above max_new_tokens ({self.max_new_tokens}); raise the latter"
            )
        return self

    @model_validator(mode="after")
    def _greedy_drops_the_default_penalty(self) -> "Settings":
        """In the field itself, so that equal settings behave alike."""
        if self.takes_likeliest and "no_repeat_ngram_size" not in self.model_fields_set:
            vars(self)["no_repeat_ngram_size"] = 0
        return self

    @property
    def takes_likeliest(self) -> bool:
        return self.greedy or self.temperature == 0 or self.top_k == 1

    @property
    def banned_run(self) -> int:
        """The length of the runs that may not be repeated; 0 for none."""
        return self.no_repeat_ngram_size


def parse_settings(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            message = f"{fault['msg'].removeprefix('Value error, ')}."
            raise SettingError(message, "max_new_tokens") from None
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            known = ", ".join(Settings.model_fields)
            raise SettingError(
                f"There is no setting {name!r}. The settings are: {known}."
            ) from None
        given = repr(fault["input"])[:60]
        raise SettingError(f"{name} cannot be {given}. {fault['msg']}.", name) from None
