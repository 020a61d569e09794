"""The chat template that a base model gets when it is tuned on conversations.

Each turn is a line with a label, and the model's own end token ends an answer, so that every tool
stops there. The template is plain enough for transformers and for llama.cpp's Jinja.
"""

import json

from ..tokenization.base import Tokenizer
from ..tokenization.chat_template import ChatTemplate

_ROLES = ("system", "user", "assistant", "tool")
_LABELS = (  # the first that the vocabulary can write is taken
    ("System:", "User:", "Assistant:", "Tool:"),
    ("system:", "user:", "assistant:", "tool:"),
    ("Правила:", "Вопрос:", "Ответ:", "Итог:"),
    ("правила", "вопрос", "ответ", "итог"),
    ("...", "?", "!", "."),
)


def _can_write(tokenizer: Tokenizer, text: str) -> bool:
    return not tokenizer.unknown_characters(text) and tokenizer.unknown_id not in tokenizer.encode(
        text
    )


def _written(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def simple_template(tokenizer: Tokenizer, start: str, end: str) -> ChatTemplate:
    """`start` and `end` are the names of the start token, if texts have one, and the end token."""
    gap = next((gap for gap in "\n " if _can_write(tokenizer, gap)), "")
    space = " " * _can_write(tokenizer, " ")
    labels = next((own for own in _LABELS if _can_write(tokenizer, space.join(own))), None)
    if tokenizer.spaces_trail:  # it splits at spaces before it looks for special tokens
        start, end = start and f"{start} ", f" {end}"
    lines = [_written(start), "{%- for message in messages %}"]
    for number, role in enumerate(_ROLES):
        label = labels[number] + space if labels else ""
        ending = end + gap if role == "assistant" or not labels else gap
        test = f"{{%- {'elif' if number else 'if'} message['role'] == '{role}' %}}"
        lines.append(f"{test}{_written(label)}{{{{ message['content'] }}}}{_written(ending)}")
    lines += [
        "{%- else %}{{ raise_exception('The roles are system, user, assistant and tool.') }}",
        "{%- endif %}",
        "{%- endfor %}",
        f"{{%- if add_generation_prompt %}}{_written(labels[2] if labels else '')}{{% endif %}}",
    ]
    roles = {"eos_token": end.strip()} | ({"bos_token": start.strip()} if start else {})
    return ChatTemplate("\n".join(filter(None, lines)), roles)
