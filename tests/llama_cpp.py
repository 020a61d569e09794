"""Runs the real llama.cpp and Ollama on local ports. `.ci/gguf-programs` installs them."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import torch

from tests.support import unavailable

_DIRECT = build_opener(ProxyHandler({}))


def program(name):
    return shutil.which(name) or unavailable(name)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self):
        self.port = _free_port()

    def ask(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=120) as answer:
            return json.loads(answer.read().decode(errors="replace"))

    @contextmanager
    def running(self, command, ready, log, env=None):
        with log.open("wb") as output:
            process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
        try:
            while process.poll() is None:
                with suppress(OSError):
                    self.ask(ready)
                    break
                time.sleep(0.02)
            assert process.poll() is None, log.read_text(encoding="utf-8", errors="replace")[-1500:]
            yield self
        finally:
            with suppress(psutil.Error):
                for one in [*process.children(recursive=True), process]:
                    one.kill()
            process.wait()


class LlamaServer(Server):
    def ids(self, text, add_special=True):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def complete(self, prompt, tokens, **settings):
        greedy = {"temperature": 0, "cache_prompt": False, "return_tokens": True}
        return self.ask("/completion", prompt=prompt, n_predict=tokens, **greedy | settings)

    def log_probabilities(self, ids, vocab):
        """Those of the token after `ids`. The server fails if its answer is half a letter."""
        answer = self.complete(ids, 1, n_probs=vocab, logit_bias=[["a", 1000]], cache_prompt=True)
        result = torch.full((vocab,), -torch.inf)
        for one in answer["completion_probabilities"][0]["top_logprobs"]:
            result[one["id"]] = one["logprob"]
        return result


def llama_server(file, *flags):
    server = LlamaServer()
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off", "--no-warmup")
    place = ("--host", "127.0.0.1", "--port", server.port, "--offline")
    command = [program("llama-server"), "-m", file, "-t", 1, "-np", 1, *place, *exact, *flags]
    return server.running(command, "/health", file.with_suffix(".log"))


class Ollama(Server):
    def run(self, command):
        """Runs a command as `convert` prints it."""
        done = subprocess.run(shlex.split(command), env=self.env, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr[-1000:]

    def reply(self, name, messages, tokens):
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 1}
        return self.ask("/api/chat", model=name, messages=messages, stream=False, options=options)

    def prompt(self, name, messages):
        answer = self.ask(
            "/api/chat", model=name, messages=messages, stream=False, _debug_render_only=True
        )
        return answer["_debug_info"]["rendered_template"]


def ollama(folder):
    """An Ollama whose home and store are in `folder`."""
    server = Ollama()
    server.store = folder / "models"
    server.env = os.environ | {
        "HOME": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{server.port}",
        "OLLAMA_MODELS": str(server.store),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "NO_PROXY": "127.0.0.1",
    }
    return server.running([program("ollama"), "serve"], "/api/version", folder / "log", server.env)
