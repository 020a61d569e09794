"""The program that renders a chat template, with what transformers gives to templates.

Its first line of input is {"source", "seconds"}, which it answers with {}. Each further line is
{"messages", "values", "cuts"}, where a cut is a number of leading messages and whether to add the
generation prompt. It answers each with a line of {"texts"} or {"error"}.
"""

import faulthandler
import json
import re
import signal
import sys
import time
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CHARACTERS = 4_000_000
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    layout = {
        name: options[name] for name in options.keys() & {"indent", "separators", "sort_keys"}
    }
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@cache
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda f: time.strftime(f)}
    template = sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
    template.globals = dict(template.globals)  # each rendering copies them, and a ChainMap is slow
    return template


def _render(source: str, messages: list[Any], values: dict[str, Any], cuts: list[Any]) -> list[str]:
    texts = []
    for count, asks in cuts:
        text = _compiled(source).render(
            values, messages=messages[:count], add_generation_prompt=asks
        )
        if not 0 < len(text) <= MAX_CHARACTERS:
            _refuse(f"it gave {len(text):,} characters")
        texts.append(text)
    return texts


def _answer(result: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(result) + "\n")
    sys.stdout.flush()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C stops a reply, and the chat goes on
    setup = json.loads(sys.stdin.buffer.readline())
    _answer({})
    for line in sys.stdin.buffer:
        # An endless template must end even if the process that waits for it has been killed.
        faulthandler.dump_traceback_later(2 * setup["seconds"], exit=True)
        result: dict[str, Any]
        try:
            result = {"texts": _render(setup["source"], **json.loads(line))}
        except Exception as error:
            result = {"error": str(error)[:500] or type(error).__name__}
        faulthandler.cancel_dump_traceback_later()
        _answer(result)


if __name__ == "__main__":
    main()
