"""The API, the page and a batch on the model's one thread."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from app import job as jobs
from app import worker as workers
from app.batches.prompts import Prompts
from app.ui.batches import Batches
from model import Settings
from tests.serving import TINY, held, in_thread, until
from tests.support import CONTINUATION, POISONED, PROMPT, poisoned_checkpoint

ENDLESS = Settings(min_new_tokens=1_000_000, max_new_tokens=1_000_000)
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def served():
    with in_thread() as running:
        yield running


def started(worker, prompts, settings=ENDLESS):
    batches = Batches(worker)
    batches.start("a.txt", Prompts(prompts), settings, [])
    return batches


def complete(served, **asked):
    return served.http.post("/v1/completions", json=asked)


def endless_job(worker):
    return worker.submit(
        lambda loaded, job: loaded.follow(loaded.requests([PROMPT], ENDLESS), job.cancelled.is_set)
    )


def test_clients_with_different_settings_share_steps_and_get_their_own_texts(served, monkeypatch):
    backend, rows = served.worker.model.scheduler.backend, []
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda feeds: rows.append(len(feeds)) or forward(feeds))

    def ask(number):
        lengths = {"max_tokens": 100, "min_tokens": 100}
        own = {"temperature": 1 + number, "top_k": 10 * number, "presence_penalty": number / 8}
        return complete(
            served, prompt="кот " * (1 + 9 * number), seed=number, **lengths, **own
        ).json()["choices"]

    with ThreadPoolExecutor(8) as pool:
        with held(served.worker):
            together = pool.map(ask, range(8))
            until(lambda: len(served.worker._open) == 9)
        together = list(together)
    assert max(rows) == 8 and together == list(map(ask, range(8)))


def test_an_unread_stream_pauses_while_others_go_on_and_resumes_when_read(served):
    job = endless_job(served.worker)
    until(lambda: job.paused_seconds)
    assert complete(served, **GREEDY).json()["choices"][0]["text"] == CONTINUATION
    assert len(job.results) == jobs.MAX_UNREAD
    job.results.clear()
    until(lambda: len(job.results) == jobs.MAX_UNREAD)
    job.cancelled.set()
    assert job.done.wait(60) and job.results[-1].sample.finish_reason == "cancelled"


def test_the_page_and_the_api_are_served_in_the_middle_of_a_batch(served):
    batch = started(served.worker, [PROMPT] * 20)
    until(lambda: served.worker._active)
    asked = {"text": PROMPT, "settings": {"greedy": True, "max_new_tokens": 5}}
    events = [
        e
        for line in served.http.post("/ui/write", json=asked).iter_lines()
        for e in json.loads(line)
    ]
    assert "".join(event.get("text", "") for event in events) == CONTINUATION
    assert complete(served, **GREEDY).json()["choices"][0]["text"] == CONTINUATION
    assert batch.running and not next(batch.listed())["finished"]
    batch.stop()
    until(lambda: not batch.running)


def test_a_load_waits_for_requests_but_not_for_a_batch_or_a_dead_stream(served, monkeypatch):
    monkeypatch.setattr(workers, "_GIVEN_UP_SECONDS", 0.1)
    worker, go_on = served.worker, threading.Event()

    def patient(loaded, job):
        while not go_on.is_set():
            yield None
        yield worker.model is loaded

    batch, dead, live = (
        started(worker, [PROMPT]),
        endless_job(worker),
        worker.submit(patient),
    )
    until(lambda: len(worker._active) == 3 and dead.paused_seconds > 0.2)
    loading = worker.load(TINY)
    until(lambda: loading in worker._waiting)
    go_on.set()
    assert loading.done.wait(120) and list(live.results) == [True]
    until(lambda: not batch.running)
    assert "model was changed" in next(batch.listed())["error"] and "model was changed" in str(
        dead.error
    )


def test_a_text_with_nan_fails_alone(served, tmp_path):
    served.worker.load(replace(TINY, model=str(poisoned_checkpoint(tmp_path)))).done.wait()
    try:
        assert complete(served, prompt=POISONED).status_code == 400
        stream = complete(served, **GREEDY | {"prompt": [POISONED, PROMPT], "stream": True}).text
        *chunks, last = (json.loads(line[6:]) for line in stream.split("\n\n")[:-2])
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == CONTINUATION
        assert "NaN" in last["error"]["message"]
        batch = started(
            served.worker, [PROMPT, POISONED, PROMPT], Settings(greedy=True, max_new_tokens=5)
        )
        until(lambda: not batch.running)
        [listed] = batch.listed()
        assert (listed["finished"], listed["state"]) == (2, "failed")
        assert listed["error"].startswith("Sample 2 failed")
    finally:
        served.worker.load(TINY).done.wait()
