"""The tokenizer routes, with llama.cpp's field names and vLLM's (for lm-evaluation-harness)."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from app.api.request import MAX_PROMPT, Form, Switch, checked
from model import ModelError
from model.errors import SettingError
from model.settings import MAX_PROMPT_CHARACTERS

if TYPE_CHECKING:
    from model.engine import Model
    from model.tokenization.spelling import Spelling

_Text = Annotated[
    str | None,
    Field(
        max_length=MAX_PROMPT_CHARACTERS,
        description=f"a text of {MAX_PROMPT_CHARACTERS:,} characters at most",
    ),
]


class _Tokenize(Form):
    content: _Text = None
    add_special: Switch = False
    with_pieces: Switch = False
    prompt: _Text = None
    add_special_tokens: Switch = True


class _Detokenize(Form):
    tokens: list[int] = Field(
        max_length=5 * MAX_PROMPT, fail_fast=True, description="a list of a million ids at most"
    )


def _spelling(loaded: "Model") -> "Spelling":
    from model.tokenization.spelling import Spelling

    return Spelling(loaded.tokenizer, {})


def tokenize(loaded: "Model", body: Any) -> dict[str, Any]:
    form = checked(_Tokenize, body)
    if form.content is None and form.prompt is None:
        raise SettingError("Give the text as content.", "content")
    special = form.add_special_tokens if form.content is None else form.add_special
    text = loaded.checked_text(form.content or form.prompt or "", MAX_PROMPT_CHARACTERS)
    ids = loaded.encode("") * special + _spelling(loaded).encode(text)
    if not form.with_pieces:
        return {"tokens": ids}
    return {"tokens": [{"id": i, "piece": _shown(loaded.tokenizer.piece(i))} for i in ids]}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize(loaded: "Model", body: Any) -> dict[str, str]:
    try:
        text = loaded.decode(checked(_Detokenize, body).tokens)
    except ModelError as error:
        raise SettingError(str(error), "tokens") from None
    return {"content": text, "prompt": text}


def describe(loaded: "Model") -> dict[str, Any]:
    spelling = _spelling(loaded)
    start = loaded.tokenizer.decode(prefix := loaded.encode(""))
    return {
        "eos_token": spelling.end_name,
        "bos_token": start if len(prefix) == 1 and spelling.encode(start) == prefix else None,
        "pad_token": None,
        "model_max_length": loaded.context,
        "chat_template": loaded.chat_template and loaded.chat_template.source,
    }
