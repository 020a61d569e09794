"""Chat templates of each kind that models have, tiny chat models, and conversations."""

import json
import random

import transformers as hf

from model.chat.format import ChatFormat
from model.tokenization.chat_template import ChatTemplate
from tests.support import open_tokenizer
from tests.tuning import TOKENIZER, sentences, tiny_gpt2

END = "<|endoftext|>"
MARKERS = ["<turn>", "</turn>", "<think>", "</think>", "<user>", "<bot>"]
ROWS = 328


def _template(turn, asking, after=""):
    loop = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    return f"{loop}{{% if add_generation_prompt %}}{asking}{{% else %}}{after}{{% endif %}}"


_HEAD, _ASK = "<turn>{{ m.role + '\\n' }}", "<turn>assistant{{ '\\n' }}"
_TAIL = END + "{{ '\\n' }}"
_LAST_THINKS = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_STRICT = "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Take turns.') }}{% endif %}"
_UNLESS_TOLD = (
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)
_SYSTEM_IN_LAST = "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
TEMPLATES = {
    "plain": _template(_HEAD + "{{ m.content }}" + _TAIL, _ASK),
    "strict": _template(_STRICT + _HEAD + "{{ m.content | trim }}" + _TAIL, _ASK),
    "own end token": _template(_HEAD + "{{ m.content }}</turn>", _ASK),
    "ended by the next turn": _template("{{ '<user>' if m.role != 'assistant' else '<bot>' }}{{ m.content }}", "<bot>"),
    "no tokens": _template("{{ m.role }}: {{ m.content + '\\n\\n' }}", "assistant:"),
    "last answer thinks": _template(_HEAD + _LAST_THINKS + "{{ m.content }}" + _TAIL, _ASK + _UNLESS_TOLD),
    "prompt opens reasoning": _template(_HEAD + _LAST_THINKS + "{{ m.content }}" + _TAIL, _ASK + "<think>"),
    "system moves": _template("{% if m.role != 'system' %}" + _HEAD + _SYSTEM_IN_LAST + "{{ m.content }}" + _TAIL + "{% endif %}", _ASK),
    "reasoning is stripped": _template(_HEAD + "{{ m.content.split('</think>')[-1] }}" + _TAIL, _ASK + "<think>"),
}  # fmt: skip


def said(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def talks(count, most_answers=2):
    rng = random.Random(0)
    return [
        said(*(f"{line} {n}" for line in sentences(2 * rng.randint(1, most_answers), seed=n)))
        for n in range(count)
    ]


def chat_file(folder, conversations, name="chats.jsonl"):
    rows = (json.dumps({"messages": turns}) + "\n" for turns in conversations)
    (folder / name).write_text("".join(rows), encoding="utf-8")
    return folder / name


def their_tokenizer(template):
    theirs = hf.PreTrainedTokenizerFast(tokenizer_file=str(TOKENIZER), eos_token=END)
    theirs.add_special_tokens({"extra_special_tokens": MARKERS})
    theirs.chat_template = TEMPLATES.get(template, template)
    return theirs


def chat_model(folder, template="plain", **settings):
    tiny_gpt2(folder, **{"vocab_size": ROWS, "n_positions": 160} | settings)
    their_tokenizer(template).save_pretrained(folder)
    return folder


def format_of(folder, template):
    their_tokenizer(template).save_pretrained(folder)
    file = folder / "tokenizer.json"
    return ChatFormat(ChatTemplate.beside(file), open_tokenizer(file, ROWS))


def scripted(monkeypatch, loaded, text):
    """Whatever it is asked, the model writes `text` and then its end token."""
    from model.generation.writing import Writing

    script, advance = [*loaded.encode(text), loaded.tokenizer.end_ids[0]], Writing.advance

    def as_scripted(writing, choice):
        choice.token = script[len(writing._written)]
        advance(writing, choice)

    monkeypatch.setattr(Writing, "advance", as_scripted)
