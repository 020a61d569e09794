"""The bodies of OpenAI's requests, checked."""

from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from app.api.fields import MAX_TOKENS, settings_of
from model import ModelError
from model.errors import SettingError
from model.settings import Settings

MAX_PROMPT = 200_000  # characters or ids
MAX_SAMPLES = 128  # prompts times n
MAX_LOGPROBS = 20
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

    def __post_init__(self) -> None:
        if max(map(len, self.prompts), default=0) > MAX_PROMPT:
            message = f"prompt is past the limit of {MAX_PROMPT:,} characters or ids."
            raise SettingError(message, "prompt")
        if max(1, len(self.prompts)) * self.settings.num_samples > MAX_SAMPLES:
            message = f"n times the number of prompts is past the limit of {MAX_SAMPLES}."
            raise SettingError(message, "n")


class _Common(Form):
    """Any other field is a setting, or is ignored."""

    stream: Switch = False
    stream_options: dict[str, Any] = Field({}, description="an object")
    model: Any = None
    user: Any = None
    best_of: Any = 1

    def completion(self, prompts: list[Any], length: int, logprobs: int | None) -> Completion:
        fields = self.model_extra or {}
        for name in ("suffix", "tools", "functions", "response_format"):
            if (value := fields.pop(name, None)) and value != {"type": "text"}:
                raise SettingError(f"{name} is not supported. Leave it out.", name)
        settings, ignored = settings_of(fields, length)
        if self.best_of not in (1, settings.num_samples):
            message = "best_of is not supported. Use n, and choose among the samples."
            raise SettingError(message, "best_of")
        usage = bool(self.stream_options.get("include_usage"))
        return Completion(prompts, settings, logprobs, False, self.stream, usage, ignored)


class _Text(_Common):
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


class _Part(Form):
    text: str


class _Message(Form):
    role: str
    content: str | list[_Part]


class _Chat(_Common):
    messages: list[_Message] = Field(
        min_length=1, fail_fast=True, description="a list of objects with a role and text content"
    )
    logprobs: Switch = False
    top_logprobs: Alternatives = None


def parse_chat(body: Any) -> tuple[Completion, list[dict[str, str]]]:
    """Returns the request and its messages. The caller renders the messages as the prompt."""
    form = checked(_Chat, body)
    messages = [
        {
            "role": "system" if one.role == "developer" else one.role,
            "content": one.content
            if isinstance(one.content, str)
            else "\n".join(part.text for part in one.content),
        }
        for one in form.messages
    ]
    if sum(len(text) + 1 for message in messages for text in message.values()) > MAX_PROMPT:
        raise SettingError(f"messages are past the limit of {MAX_PROMPT:,} characters.", "messages")
    logprobs = (form.top_logprobs or 0) if form.logprobs else None
    return form.completion([], MAX_TOKENS, logprobs), messages
