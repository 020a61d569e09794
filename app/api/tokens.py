"""The tokenizer routes, with llama.cpp's field names and vLLM's (for lm-evaluation-harness)."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from app.api.request import MAX_PROMPT, Form, Switch, checked
from model import ModelError
from model.errors import SettingError
from model.settings import MAX_PROMPT_CHARACTERS

if TYPE_CHECKING:
    from model.engine import Model

_END = "<|endoftext|>"  # stands for an end token that has no text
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


def _end(loaded: "Model") -> tuple[str | None, int]:
    """Returns the end token's text and id.

    The text is None if it does not encode to that id, as with ruGPT2's and fairseq's tokenizers.
    """
    tokenizer = loaded.tokenizer
    token = (*tokenizer.end_ids, tokenizer.start_id)[0]
    name = tokenizer.decode([token])
    return name if name and _plain_ids(loaded, name) == [token] else None, token


def _plain_ids(loaded: "Model", text: str) -> list[int]:
    return loaded.encode(text)[len(loaded.encode("")) :]


def ids_of(loaded: "Model", text: str) -> list[int]:
    """Encodes `text` without adding a start token. Special tokens that it spells out are kept."""
    name, token = _end(loaded)
    if name:
        return _plain_ids(loaded, text)
    return [i for part in text.split(_END) for i in (token, *_plain_ids(loaded, part))][1:]


def tokenize(loaded: "Model", body: Any) -> dict[str, Any]:
    form = checked(_Tokenize, body)
    if form.content is None and form.prompt is None:
        raise SettingError("Give the text as content.", "content")
    special = form.add_special_tokens if form.content is None else form.add_special
    ids = loaded.encode("") * special + ids_of(loaded, form.content or form.prompt or "")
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
    start = loaded.tokenizer.decode(prefix := loaded.encode(""))
    return {
        "eos_token": _end(loaded)[0] or _END,
        "bos_token": start if len(prefix) == 1 and ids_of(loaded, start) == prefix else None,
        "pad_token": None,
        "model_max_length": loaded.context,
        "chat_template": loaded.chat_template and loaded.chat_template.source,
    }
