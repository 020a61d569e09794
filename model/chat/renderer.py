"""Renders conversations with a chat template.

A template is untrusted code from the checkpoint, so it runs in Jinja's sandbox, in a subprocess
that can be killed. One subprocess serves all of a model's conversations.
"""

import json
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from mpu_compat.messages import Message

from ..errors import ModelError, SettingError
from ..tokenization.chat_template import ChatTemplate

MAX_SECONDS, MAX_BYTES = 20, 512 << 20
_PROGRAM = Path(__file__).with_name("render_program.py")
_POLL_SECONDS = 0.02
Cut = tuple[int, bool]  # a number of leading messages, and whether to add the generation prompt


class TemplateFailed(SettingError):
    """The template raised an error for these messages. It may still render others."""

    def __init__(self, cause: str) -> None:
        super().__init__(Message("The model's chat template failed: {}", cause), "messages")
        self.cause = cause


def _pass_lines(output: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    with output:
        for line in output:
            lines.put(line)
    lines.put(b"")


def _family(process: psutil.Popen) -> list[psutil.Process]:
    """On Windows, a venv's python.exe starts another."""
    with suppress(psutil.Error):
        return [process, *process.children()]
    return []


def _kill(process: psutil.Popen) -> None:
    for one in _family(process):
        with suppress(psutil.Error):
            one.kill()
    with suppress(OSError):
        process.stdin.close()
    process.wait()


class _Program:
    def __init__(self, source: str) -> None:
        pipe, command = subprocess.PIPE, [sys.executable, "-P", str(_PROGRAM)]
        self._process = psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self.close = weakref.finalize(self, _kill, self._process)
        self._lines = SimpleQueue[bytes]()
        reading = self._process.stdout, self._lines
        threading.Thread(target=_pass_lines, args=reading, daemon=True).start()
        self._send({"source": source, "seconds": MAX_SECONDS})
        # A process that is still starting can show a false size, and runs no template yet.
        self._receive(limits_memory=False)

    def _send(self, value: dict[str, Any]) -> None:
        with suppress(OSError):  # `_receive` finds that it has crashed
            self._process.stdin.write(json.dumps(value).encode() + b"\n")
            self._process.stdin.flush()

    def _is_too_large(self) -> bool:
        with suppress(psutil.Error):
            return bool(sum(one.memory_info().rss for one in _family(self._process)) > MAX_BYTES)
        return False

    def ask(self, task: dict[str, Any]) -> dict[str, Any]:
        self._send(task)
        return self._receive(limits_memory=True)

    def _receive(self, limits_memory: bool) -> dict[str, Any]:
        deadline = time.monotonic() + MAX_SECONDS
        while time.monotonic() < deadline:
            with suppress(Empty):
                if not (line := self._lines.get(timeout=_POLL_SECONDS)).endswith(b"\n"):
                    raise ModelError("The model's chat template crashed. Try again.")
                return dict(json.loads(line))
            if limits_memory and self._is_too_large():
                break
        raise ModelError(
            Message(
                "The model's chat template took over {} s or {} MiB, and was stopped. This "
                "model can only continue text.",
                MAX_SECONDS,
                MAX_BYTES >> 20,
            )
        )


class Renderer:
    """It is safe to share between threads. Its subprocess ends when it is garbage."""

    def __init__(self, template: ChatTemplate) -> None:
        self._source, self._lock = template.source, threading.Lock()
        self._values = {**template.special_tokens, "tools": None, "documents": None}
        self._program: _Program | None = None

    def render(
        self, messages: list[Any], cuts: list[Cut], values: dict[str, Any] | None = None
    ) -> list[str]:
        """Returns a text for each cut. `values` are further variables for the template."""
        task = {"messages": messages, "values": self._values | (values or {}), "cuts": cuts}
        with self._lock:
            self._program = program = self._program or _Program(self._source)
            try:
                answer = program.ask(task)
            except BaseException:  # its late answer would be taken for the next one's
                self._program = None
                program.close()
                raise
        if "error" in answer:
            raise TemplateFailed(answer["error"])
        return list(answer["texts"])
