"""The body of an OpenAI completion request, checked."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from model import ModelError
from model.errors import SettingError
from model.settings import Settings, parse_settings

MAX_PROMPT = 200_000  # characters or ids
MAX_TOKENS = 4096
MAX_SAMPLES = 128  # prompts times n
MAX_LOGPROBS = 20
_THEIR_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "num_samples": "n"}
_OUR_NAMES = {theirs: ours for ours, theirs in _THEIR_NAMES.items()}
_DEFAULTS = {
    "max_new_tokens": 16,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "no_repeat_ngram_size": 0,
}
Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class Completion(BaseModel):
    """The fields that are not settings. Each description finishes the sentence "it must be"."""

    model_config = ConfigDict(strict=True, extra="allow")

    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, fail_fast=True)] = Field(
        description="a text, a list of ids, or a list of either"
    )
    logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description=f"a whole number from 0 to {MAX_LOGPROBS}"
    )
    echo: bool = Field(False, description="true or false")
    stream: bool = Field(False, description="true or false")
    stream_options: dict[str, Any] = Field({}, description="an object")
    model: Any = None
    user: Any = None
    best_of: Any = 1
    suffix: Any = None
    logit_bias: Any = None
    _settings: Settings = PrivateAttr()

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)

    @property
    def stream_usage(self) -> bool:
        return bool(self.stream_options.get("include_usage"))


def parse(body: Any) -> Completion:
    if not isinstance(body, dict):
        raise ModelError("The body must be a JSON object.")
    try:
        asked = Completion.model_validate({k: v for k, v in body.items() if v is not None})
    except ValidationError as error:
        name = next(iter(error.errors()[0]["loc"]), None)
        if name not in Completion.model_fields:
            raise ModelError("The body has a key that is not text.") from None
        raise ModelError(
            f"{name} must be {Completion.model_fields[str(name)].description}."
        ) from None
    for name in ("suffix", "logit_bias"):
        if getattr(asked, name):
            raise ModelError(f"{name} is not supported. Leave it out.")
    asked._settings = _settings(asked.model_extra or {})
    _check_limits(asked)
    return asked


def _settings(given: dict[str, Any]) -> Settings:
    values = _DEFAULTS | {_OUR_NAMES.get(name, name): value for name, value in given.items()}
    if values["top_p"] == 0:  # here it means the likeliest token alone, not "off"
        values["top_k"] = 1
    try:
        return parse_settings(values)
    except SettingError as error:
        raise error.renamed(_THEIR_NAMES) from None


def _check_limits(asked: Completion) -> None:
    prompts, settings = asked.prompts, asked.settings
    if max(map(len, prompts)) > MAX_PROMPT:
        raise ModelError(f"prompt is past the limit of {MAX_PROMPT:,} characters or ids.")
    if settings.max_new_tokens > MAX_TOKENS:
        raise ModelError(f"max_tokens is past the limit of {MAX_TOKENS}.")
    if len(prompts) * settings.num_samples > MAX_SAMPLES:
        raise ModelError(f"n times the number of prompts is past the limit of {MAX_SAMPLES}.")
    if asked.best_of not in (1, settings.num_samples):
        raise ModelError("best_of is not supported. Use n, and choose among the samples.")
