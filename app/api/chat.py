"""The body of a chat request, checked."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import Field

from app.api import tools
from app.api.fields import MAX_TOKENS, names_of
from app.api.request import MAX_PROMPT, Alternatives, Common, Completion, Switch, checked
from model.errors import SettingError

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.chatting import Question


class _Chat(Common):
    messages: list[dict[str, Any]] = Field(
        min_length=1, fail_fast=True, description="a list of objects with a role and text content"
    )
    logprobs: Switch = False
    top_logprobs: Alternatives = None
    chat_template_kwargs: dict[str, Any] = Field({}, description="an object")
    continue_final_message: Switch = True
    add_generation_prompt: Switch = False
    tools: Any = None
    tool_choice: Any = None


@dataclass(frozen=True)
class Chat:
    completion: Completion  # it has no prompts yet
    messages: list[dict[str, Any]]
    continues: bool  # whether a last message of the assistant is continued
    template_values: dict[str, Any]
    demanded: list[tools.Tool]  # the reply must call one of these, if there are any

    def question(self, loaded: "Model") -> "Question":
        from model.chat import messages

        if loaded.chat_template is None:
            raise SettingError(
                "This is a base model: it continues text, and has no chat template. Use "
                "/v1/completions, or load a model that was tuned to chat.",
                "model",
            )
        turns, values = messages.checked(self.messages), self.template_values
        if self.demanded and "tools" in loaded.chat_template.source:
            values = values | {"tools": [tool.given for tool in self.demanded]}
        elif self.demanded:
            turns = tools.with_tools_described(turns, self.demanded)
        try:
            loaded.requests([], self.completion.settings)  # compiles any constraint on this thread
        except SettingError as error:
            raise error.renamed({"json_schema": "tools"} if self.demanded else {}) from None
        continues = self.continues and not self.demanded
        return loaded.question(turns, self.completion.settings, continues, values)


def parse_chat(body: Any) -> Chat:
    """Tools that are only offered are ignored, since a call could not be told from an answer."""
    form = checked(_Chat, body)
    if sum(map(_size, form.messages)) > MAX_PROMPT:
        raise SettingError(f"messages are past the limit of {MAX_PROMPT:,} characters.", "messages")
    fields, values = form.model_extra or {}, form.chat_template_kwargs
    if "reasoning_effort" in fields:
        values = {"reasoning_effort": fields.pop("reasoning_effort")} | values
    if demanded := tools.demanded(form.tools, form.tool_choice):
        fields.pop("response_format", None)
        fields["json_schema"] = tools.schema_of_call(demanded)
    logprobs = (form.top_logprobs or 0) if form.logprobs else None
    completion = form.completion([], MAX_TOKENS, logprobs, clamps=True)
    if form.tools and not demanded:
        completion.ignored = names_of(dict.fromkeys([*completion.ignored, "tools"]))
    # vLLM's clients ask for a new turn with either of these fields.
    asks_anew = form.add_generation_prompt and "continue_final_message" not in form.model_fields_set
    continues = form.continue_final_message and not asks_anew
    return Chat(completion, form.messages, continues, values, demanded)


def _size(message: dict[str, Any]) -> int:
    return sum(len(str(value)) + 1 for value in message.values())
