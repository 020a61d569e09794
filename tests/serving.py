"""Servers for the tests: in this process, or in one that can be killed."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import uvicorn

from app import server
from app.model_choice import ModelChoice
from app.worker import Worker
from tests.support import DATA, environment

TINY = ModelChoice(str(DATA / "rugpt2-fp16"), None, 4, "cpu")


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return result


def client(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=180)


@contextmanager
def in_thread(choice=TINY, key=None, on_loaded=lambda choice: None, origins=(), port=0):
    worker, listener = Worker(on_loaded), server.listen("127.0.0.1", port)
    port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    config = uvicorn.Config(
        server.build(worker, key, origins), log_level="error", timeout_graceful_shutdown=1
    )
    running = uvicorn.Server(config)
    thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
    thread.start()
    worker.load(choice).done.wait()
    until(lambda: running.started)

    def settle():
        """Waits until every request that has been sent is handled."""
        http.get("/health")
        until(lambda: not running.server_state.tasks)

    try:
        with client(url) as http:
            yield SimpleNamespace(url=url, port=port, http=http, worker=worker, settle=settle)
    finally:
        running.should_exit = True
        thread.join(10)
        worker.close()


@contextmanager
def in_process(*flags, **variables):
    command = [sys.executable, "-m", "app", "--no-browser", *map(str, flags)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, env=environment(**variables), encoding="utf-8", **pipes
    ) as process:
        try:
            said = ""
            while not (found := re.search(r"Solotron is at (http://[\d.]+:(\d+))", said)):
                line = process.stdout.readline()
                assert line, said
                said += line
            with client(found[1]) as http:
                until(lambda: http.get("/health").json()["model"] != "loading")
                yield SimpleNamespace(
                    url=found[1], port=found[2], http=http, process=process, said=said
                )
        finally:
            process.kill()


@contextmanager
def held(worker):
    """Keeps the model's thread busy, so that jobs wait."""
    began, release = threading.Event(), threading.Event()
    worker.submit(lambda model, job: [began.set(), release.wait()])
    began.wait()
    try:
        yield
    finally:
        release.set()
