"""The program that renders one chat template, with what transformers gives to templates.

It reads {"source", "values"} and writes {"text"} or {"error"}.
"""

import json
import re
import sys
import time
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CHARACTERS = 1_000_000
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    layout = {
        name: options[name] for name in options.keys() & {"indent", "separators", "sort_keys"}
    }
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def render(source: str, values: dict[str, Any]) -> str:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda f: time.strftime(f)}
    template = sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
    text = template.render(values, add_generation_prompt=True, tools=None, documents=None)
    if not 0 < len(text) <= MAX_CHARACTERS:
        _refuse(f"it gave {len(text):,} characters.")
    return text


if __name__ == "__main__":
    try:
        result = {"text": render(**json.loads(sys.stdin.buffer.read()))}
    except Exception as error:
        result = {"error": str(error)[:500] or type(error).__name__}
    print(json.dumps(result))
