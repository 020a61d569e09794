"""The Modelfile with which Ollama prompts a GGUF file as Solotron prompts the model."""

import os
import re
import shlex
import zlib
from itertools import count
from pathlib import Path

from ... import report
from ...chat.format import ChatFormat
from ...chat.go_template import GoTemplate
from ...networks.config import PLANNED_TOKENS
from ...settings import LONG_LENGTH, Settings
from .vocabulary import Vocabulary

_SAME_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
_LATIN = "a,b,v,g,d,e,yo,zh,z,i,y,k,l,m,n,o,p,r,s,t,u,f,kh,ts,ch,sh,shch,,y,,e,yu,ya"
_IN_LATIN = dict(zip(map(ord, "абвгдеёжзийклмнопрстуфхцчшщъыьэюя"), _LATIN.split(",")))
_BASE_MODEL_TOKENS = 256  # such a model may never end by itself


def contents(file: Path, context: int, vocabulary: Vocabulary, chat: ChatFormat | None) -> str:
    defaults = Settings()
    parameters = [(name, getattr(defaults, name)) for name in _SAME_SETTINGS]
    parameters += [
        ("repeat_penalty", defaults.repetition_penalty),
        ("num_ctx", min(context, PLANNED_TOKENS)),
        ("num_predict", LONG_LENGTH if chat else _BASE_MODEL_TOKENS),
    ]
    template = "{{ .Prompt }}"
    if chat:
        template, theirs = _template_of(chat, vocabulary), vocabulary.theirs
        stops = [*chat.stop_strings, *(theirs.decode([token]) for token in theirs.end_ids)]
        parameters += [("stop", f'"{stop}"') for stop in stops if '"' not in stop]
    lines = [f'FROM "./{file.name}"', f'TEMPLATE """{template}"""']
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters), ""])


def _template_of(chat: ChatFormat, vocabulary: Vocabulary) -> str:
    template = GoTemplate(chat)
    if not template.is_exact():
        report.notice(
            "This chat template does more than put fixed text between the messages, so Ollama's "
            "prompts will differ from Solotron's in longer chats or with a system message. "
            "llama.cpp uses the template itself, and is not affected."
        )
    if "/no_think" in chat.template.source:
        report.notice("In Ollama, /think and /no_think in a message will not switch reasoning.")
    if template.drops_old_reasoning():
        report.notice(
            "In Ollama the model will see its reasoning in earlier answers, which its own chat "
            "template leaves out. llama.cpp is not affected."
        )
    return template.source(without_start=vocabulary.start_text)


def save_beside(file: Path, text: str) -> Path:
    """Writes `Modelfile`, or `NAME.Modelfile` if that is another model's. Nothing is replaced."""
    data = text.encode()
    for number in count():
        own = f"{file.stem}{f'-{number}' * (number > 1)}.Modelfile"
        path = file.with_name(own if number else "Modelfile")
        if not os.path.lexists(path):
            with path.open("xb") as opened:
                opened.write(data)
            return path
        if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
            break
    return path


def create_command(file: Path, modelfile: Path) -> str:
    """Returns the command that adds the model to Ollama, which takes only plain names."""
    spelled = file.stem.lower().translate(_IN_LATIN)
    name = "-".join(re.findall("[a-z0-9]+", spelled))[:60].strip("-")
    if not (name and spelled.isascii() and len(spelled) <= 60):  # another name may give the same
        name = f"{name or 'model'}-{zlib.crc32(os.fsencode(file.stem)):08x}"
    path = f'"{modelfile}"' if os.name == "nt" else shlex.quote(str(modelfile))
    return f"ollama create {name} -f {path}"
