"""The bodies of OpenAI's requests, checked."""

from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from app.api.fields import MAX_TOKENS, settings_of
from model import ModelError
from model.errors import SettingError
from model.settings import CONSTRAINTS, Settings

MAX_PROMPT = 200_000  # characters or ids
MAX_SAMPLES = 128  # prompts times n
MAX_LOGPROBS = 20
_ANY_OBJECT = {"type": "object"}
Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Switch = Annotated[bool, Field(description="true or false")]
Alternatives = Annotated[
    int | None, Field(ge=0, le=MAX_LOGPROBS, description=f"a whole number from 0 to {MAX_LOGPROBS}")
]


class Form(BaseModel):
    """Each field's description finishes the sentence "it must be"."""

    model_config = ConfigDict(strict=True, extra="allow")


SomeForm = TypeVar("SomeForm", bound=Form)


def checked(form: type[SomeForm], body: Any) -> SomeForm:
    if not isinstance(body, dict):
        raise ModelError("The body must be a JSON object.")
    try:
        return form.model_validate({k: v for k, v in body.items() if v is not None})
    except ValidationError as error:
        name = str(next(iter(error.errors()[0]["loc"]), None))
        if name not in form.model_fields:
            raise ModelError("The body has a key that is not text.") from None
        raise SettingError(f"{name} must be {form.model_fields[name].description}.", name) from None


@dataclass
class Completion:
    """A parsed generation request, in the form that all the API's routes share."""

    prompts: list[Any]
    settings: Settings
    logprobs: int | None = None
    echo: bool = False
    stream: bool = False
    stream_usage: bool = False
    ignored: list[str] = field(default_factory=list)
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if max(map(len, self.prompts), default=0) > MAX_PROMPT:
            message = f"prompt is past the limit of {MAX_PROMPT:,} characters or ids."
            raise SettingError(message, "prompt")
        if max(1, len(self.prompts)) * self.settings.num_samples > MAX_SAMPLES:
            message = f"n times the number of prompts is past the limit of {MAX_SAMPLES}."
            raise SettingError(message, "n")


class Common(Form):
    """Any other field is a setting, or is ignored."""

    stream: Switch = False
    stream_options: dict[str, Any] = Field({}, description="an object")
    model: Any = None
    user: Any = None
    best_of: Any = 1
    stop_token_ids: list[int] = Field(
        [], max_length=1000, description="a list of 1,000 ids at most"
    )

    def completion(
        self, prompts: list[Any], length: int, logprobs: int | None, clamps: bool = False
    ) -> Completion:
        """With `clamps`, a max_tokens past the limit is lowered to it and not refused."""
        fields = self.model_extra or {}
        for name in ("suffix", "tools", "functions"):
            if fields.pop(name, None):
                raise SettingError(f"{name} is not supported. Leave it out.", name)
        if schema := _schema_in(fields.pop("response_format", None)):
            fields["json_schema"] = schema
        is_constrained = any(map(fields.get, CONSTRAINTS))
        settings, ignored = settings_of(fields, MAX_TOKENS if is_constrained else length, clamps)
        if self.best_of not in (1, settings.num_samples):
            message = "best_of is not supported. Use n, and choose among the samples."
            raise SettingError(message, "best_of")
        usage = bool(self.stream_options.get("include_usage"))
        return Completion(
            prompts,
            settings,
            logprobs,
            False,
            self.stream,
            usage,
            ignored,
            tuple(self.stop_token_ids),
        )


def _schema_in(response_format: Any) -> Any:
    """Returns the JSON schema that a `response_format` asks for, or None for plain text."""
    match response_format or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema or _ANY_OBJECT
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:  # llama.cpp's form
            return schema or _ANY_OBJECT
        case {"type": "json_object"}:
            return _ANY_OBJECT
    raise SettingError(
        'response_format must have the type "text", "json_object", or "json_schema" with a '
        "json_schema that holds a schema.",
        "response_format",
    )


class _Text(Common):
    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, fail_fast=True)] = Field(
        "", description="a text, a list of ids, or a list of either"
    )
    logprobs: Alternatives = None
    echo: Switch = False


def parse_text(body: Any) -> Completion:
    form = checked(_Text, body)
    if "messages" in (form.model_extra or {}):
        raise SettingError("Send messages to /v1/chat/completions, or a prompt here.", "prompt")
    single = isinstance(form.prompt, str) or isinstance(form.prompt[0], int)
    asked = form.completion([form.prompt] if single else list(form.prompt), 16, form.logprobs)
    asked.echo = form.echo
    return asked
