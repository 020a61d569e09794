"""Turns chat messages into a prompt with the model's chat template.

A template is untrusted code from the checkpoint, so it runs in Jinja's sandbox, in a subprocess
that can be killed.
"""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from app.api.tokens import ids_of
from model import ModelError
from model.errors import SettingError

if TYPE_CHECKING:
    from model.engine import Model

MAX_SECONDS, MAX_BYTES = 20, 512 << 20
_RENDERER = Path(__file__).with_name("chat_renderer.py")
_AT_ONCE = threading.Semaphore(4)


def prompt_ids(loaded: "Model", messages: list[dict[str, str]]) -> list[int]:
    if (template := loaded.chat_template) is None:
        raise SettingError(
            "This is a base model: it continues text, and has no chat template. Use "
            "/v1/completions, or load a model that was tuned to chat.",
            "model",
        )
    task = {"source": template.source, "values": template.special_tokens | {"messages": messages}}
    with _AT_ONCE:
        done = _render(json.dumps(task).encode())
    if "error" in done:
        raise SettingError(f"The model's chat template failed: {done['error']}", "messages")
    return ids_of(loaded, done["text"])


def _render(task: bytes) -> dict[str, str]:
    deadline, pipe = time.monotonic() + MAX_SECONDS, subprocess.PIPE
    command = [sys.executable, "-P", str(_RENDERER)]
    with psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        family: list[psutil.Process] = [process]
        with suppress(OSError):  # the renderer reads all of its input before the template runs
            process.stdin.write(task)
            process.stdin.flush()
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return dict(
                    json.loads(process.communicate(timeout=0.02)[0] or '{"error": "it crashed."}')
                )
            with suppress(psutil.Error):  # on Windows, a venv's python.exe starts another
                family = [process, *process.children()]
                if sum(one.memory_info().rss for one in family) > MAX_BYTES:
                    break
        for one in family:
            with suppress(psutil.Error):
                one.kill()
    raise ModelError(
        f"The model's chat template took over {MAX_SECONDS} s or {MAX_BYTES >> 20} MiB, and was "
        "stopped. Use /v1/completions with this model."
    )
