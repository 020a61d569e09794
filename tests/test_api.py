import asyncio
import gc
import socket
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from app import worker
from app.api import completions, transport
from app.job import Job
from app.model_choice import ModelChoice
from tests.serving import TINY, held, in_thread, until
from tests.support import CONTINUATION, DATA, PROMPT, assert_close, expected

PLAIN = {"top_k": 0, "top_p": 1, "no_repeat_ngram_size": 0}


@pytest.fixture(scope="module")
def served():
    with in_thread() as running:
        yield running


@pytest.fixture
def client(served):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{served.url}/v1", api_key="-", max_retries=0, http_client=http
    ) as made:
        yield made


@pytest.fixture
def complete(client):
    return lambda prompt=PROMPT, **more: client.completions.create(
        model="any", prompt=prompt, **more
    )


def connected(served, asked):
    body = httpx.Request("POST", "/", json=asked).content
    connection = socket.create_connection(("127.0.0.1", served.http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + body)
    return connection


def test_health_and_the_list_of_models(served, client):
    assert served.http.get("/health").json() == {"status": "ok", "model": "ready"}
    assert [entry.id for entry in client.models.list()] == [TINY.model]
    assert client.models.retrieve(TINY.model).id == TINY.model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another/model")


@pytest.mark.windows
def test_temperature_0_is_upstreams_greedy_text(complete):
    case = expected("rugpt2-fp16")["prompts"][0]
    reply = complete(temperature=0, max_tokens=40)
    assert PROMPT + reply.choices[0].text == case["full_text"]
    assert reply.choices[0].finish_reason == "length" and reply.choices[0].logprobs is None
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 40, 43)


def test_a_prompt_is_text_or_ids_or_a_list_of_either(complete, rugpt2):
    ids = rugpt2.encode(PROMPT)
    for prompt, count in ((ids, 1), ([ids, ids], 2), ([PROMPT] * 3, 3)):
        reply = complete(prompt, temperature=0, max_tokens=5, n=2)
        assert [(c.index, c.text) for c in reply.choices] == list(
            enumerate([CONTINUATION] * 2 * count)
        )
        assert reply.usage.prompt_tokens == 3 * count


def test_no_filter_or_penalty_applies_unless_asked_for(complete, rugpt2):
    for asked in ({}, {"frequency_penalty": 2, "presence_penalty": 1}):
        reply = complete(seed=3, n=8, temperature=2, max_tokens=30, **asked)
        wanted = rugpt2.generate(
            PROMPT, seed=3, num_samples=8, temperature=2, max_new_tokens=30, **PLAIN, **asked
        )
        assert [choice.text for choice in reply.choices] == [sample.text for sample in wanted]


def test_a_stream_joins_up_to_the_whole_reply(complete):
    asked = {
        "n": 3,
        "seed": 1,
        "temperature": 1.5,
        "stop": ["лодки"],
        "echo": True,
        "max_tokens": 20,
    }
    whole = complete(**asked)
    *chunks, last = complete(**asked, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage and not last.choices
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text and "лодки" not in choice.text
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
    assert "stop" in [choice.finish_reason for choice in whole.choices]


@pytest.mark.parametrize("new", [0, 5])
def test_logprobs_with_echo_are_the_networks_own(complete, rugpt2, new):
    [choice] = complete(temperature=0, max_tokens=new, echo=True, logprobs=2).choices
    ids, found = rugpt2.encode(choice.text), choice.logprobs
    wanted = rugpt2.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert found.token_logprobs[0] is None and len(ids) == 3 + new
    assert_close(torch.tensor(found.token_logprobs[1:]), wanted)
    assert "".join(found.tokens) == choice.text
    assert all(choice.text.startswith(t, at) for t, at in zip(found.tokens, found.text_offset))
    assert all(len(top) == 2 for top in found.top_logprobs[1:])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"max_tokens": 4097}, "limit of 4096"),
        ({"max_tokens": -2}, "max_tokens cannot be"),
        ({"n": 129}, "limit of 128"),
        ({"prompt": "a" * 200_001}, "limit of 200,000"),
        ({"prompt": [999]}, "between 0 and 383"),
        ({"prompt": []}, "prompt must be"),
        ({"logprobs": 21}, "0 to 20"),
        ({"suffix": "end"}, "not supported"),
        ({"logit_bias": {"999": 1}}, "below 384"),
        ({"logprobs": 20, "n": 64, "echo": True, "prompt": "кот " * 1250}, "1,000,000 log-prob"),
    ],
)
def test_refusals_have_openais_shape(complete, asked, message, stream):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        complete(**asked, stream=stream)
    error = caught.value
    assert (error.type, error.code) == ("invalid_request_error", "invalid_value")
    assert error.param == next(iter(asked))


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b'{"prompt": "\\ud800"}', b"[" * 100_000], ids=range(4)
)
def test_a_malformed_body_is_a_400(served, body):
    reply = served.http.post("/v1/completions", content=body)
    assert reply.status_code == 400 and reply.json()["error"]["message"]


def test_chat_is_pointed_to_completions(client):
    with pytest.raises(openai.BadRequestError, match=r"base model.*/v1/completions"):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "кот"}])


@pytest.mark.parametrize("prompt", [PROMPT, "1 + 1 = ", " На  старом\nМАЯКЕ 😀  ", ""])
@pytest.mark.parametrize(
    "asked", [{}, {"stop": ["т с", "ж"]}, {"whole_sentences": True}, {"num_beams": 4}], ids=str
)
def test_tokens_join_up_to_the_text_and_each_is_among_its_alternatives(complete, prompt, asked):
    options = {"seed": 2, "n": 4, "temperature": 2, "max_tokens": 24, "extra_body": asked}
    plain = complete(prompt, **options).choices
    for choice, wanted in zip(complete(prompt, echo=True, logprobs=0, **options).choices, plain):
        found = choice.logprobs
        assert "".join(found.tokens) == choice.text == prompt + wanted.text
        assert found.text_offset == [
            len("".join(found.tokens[:n])) for n in range(len(found.tokens))
        ]
        for token, own, top in zip(found.tokens, found.token_logprobs, found.top_logprobs):
            assert top == (None if own is None else {token: own})


def test_spaces_at_a_prompts_end_are_scored_and_not_lost():
    with in_thread(ModelChoice(str(DATA / "rugpt3"), None, 4, "cpu")) as running:
        loaded, post = running.worker.model, running.http.post
        ids = loaded.encode("1 + 1 = ")
        asked = {"prompt": "1 + 1 = ", "echo": True, "logprobs": 1, "max_tokens": 0}
        [choice] = post("/v1/completions", json=asked).json()["choices"]
        assert len(choice["logprobs"]["tokens"]) == len(ids)
        asked = {"prompt": ids, "max_tokens": 3, "logit_bias": {ids[-1]: 100}, "temperature": 0}
        assert post("/v1/completions", json=asked).json()["choices"][0]["text"] == "   "


def test_other_servers_ways_to_say_off(served, rugpt2):
    asked = {"prompt": None, "stop": "", "top_k": -1, "max_tokens": -1, "seed": 4, "colour": 1}
    reply = served.http.post("/v1/completions", json=asked).json()
    [sample] = rugpt2.generate("", seed=4, temperature=1, max_new_tokens=4096, **PLAIN)
    assert (reply["choices"][0]["text"], reply["ignored"]) == (sample.text, ["colour"])
    assert reply["usage"]["completion_tokens"] > 16


def test_a_prompt_that_is_cut_is_told(complete):
    reply = complete("кот " * 70, max_tokens=1)
    assert reply.choices[0].prompt_tokens_left_out == 16 and "context of 64" in reply.notices[0]


def test_a_client_that_never_reads_is_dropped(served, complete, monkeypatch):
    monkeypatch.setattr(transport, "UNREAD_SECONDS", 0.5)
    asked = {"max_tokens": 4096, "ignore_eos": True, "n": 128, "logprobs": 20, "stream": True}
    with connected(served, asked):
        until(lambda: served.worker._open)
        assert complete(temperature=0, max_tokens=5).choices[0].text == CONTINUATION
        until(lambda: not served.worker._open, 120)


@pytest.mark.parametrize("more", [{}, {"echo": True, "logprobs": 0}])
def test_a_disconnect_ends_the_reading_of_long_prompts(served, monkeypatch, more):
    backend, steps = served.worker.model.scheduler.backend, []

    def forward(feeds, original=backend.forward):
        steps.append(next(iter(served.worker._active)).cancelled.wait(60))
        return original(feeds)

    monkeypatch.setattr(backend, "forward", forward)
    with connected(served, {"prompt": [f"кот {n} " * 500 for n in range(100)], **more}):
        until(lambda: served.worker._active)
    until(lambda: not served.worker._open)
    assert len(steps) <= 1 and all(steps)


@pytest.mark.parametrize(
    "method, path, body",
    [
        ("POST", "/v1/completions", {"prompt": PROMPT}),
        ("POST", "/v1/completions", {"prompt": PROMPT, "stream": True}),
        ("PUT", "/api", {"prompts": [PROMPT]}),
    ],
)
def test_a_fault_of_ours_is_a_500_that_names_it(served, monkeypatch, method, path, body):
    monkeypatch.setattr(served.worker.model, "requests", lambda *_: 1 / 0)
    reply = served.http.request(method, path, json=body)
    assert reply.status_code == 500
    assert "ZeroDivisionError" in reply.json()["error"]["message"]


def test_a_full_queue_is_refused_at_once(served, complete, monkeypatch):
    monkeypatch.setattr(worker, "MAX_QUEUE", 1)
    with held(served.worker), pytest.raises(openai.RateLimitError, match="waiting"):
        complete()
    until(lambda: not served.worker._open)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_cancels_its_work(served, monkeypatch, stream):
    seen, chunks = [], completions.chunks

    def slowly(loaded, asked, cancelled):
        for chunk in chunks(loaded, asked, cancelled):
            yield chunk
            if chunk:
                seen.append(chunk)
                until(cancelled, 30)

    monkeypatch.setattr(completions, "chunks", slowly)
    asked = {"prompt": PROMPT, "max_tokens": 4096, "min_tokens": 4096, "stream": stream}
    with connected(served, asked):
        until(lambda: seen)
    until(lambda: not served.worker._open)
    assert len(seen) == 2 and seen[1].completion_tokens == 1


def test_twenty_clients_at_once_each_get_their_seeds_text(complete, rugpt2):
    def ask(seed):
        leaves = seed % 4 == 0
        with complete(
            seed=seed, temperature=3, max_tokens=4000 if leaves else 40, stream=True,
            extra_body={"min_tokens": 4000 if leaves else 0},
        ) as stream:  # fmt: skip
            return next(stream) and None if leaves else "".join(c.choices[0].text for c in stream)

    with ThreadPoolExecutor(20) as pool:
        texts = {
            seed: text for seed, text in enumerate(pool.map(ask, range(20))) if text is not None
        }
    assert len(texts) == 15 and len(set(texts.values())) > 10
    for seed, text in texts.items():
        assert (
            text
            == rugpt2.generate(PROMPT, seed=seed, temperature=3, max_new_tokens=40, **PLAIN)[0].text
        )


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_requests(served):
    def memory_after(count):
        for number in range(count):
            asked = {
                "prompt": f"кот {number}",
                "max_tokens": 2,
                "stream": number % 10 == 0,
                "logprobs": 1,
            }
            served.http.post("/v1/completions", json=asked).raise_for_status()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(100)
        assert memory_after(1000) - before < 200_000  # one request kept for each would be megabytes
    finally:
        tracemalloc.stop()


def test_swapping_frees_the_old_model_and_a_failed_load_keeps_it(served, complete):
    try:
        for name in ("rwkv4", "dynamicconv", "megatron-v3"):
            old = weakref.ref(served.worker.model.scheduler.backend)
            served.worker.load(ModelChoice(str(DATA / name), device="cpu"))
            failed = served.worker.load(ModelChoice(str(DATA / "yttm")))
            case = expected(name)["prompts"][0]
            reply = complete(
                case["text"], temperature=0, max_tokens=len(case["greedy_ids"]), logprobs=1
            )
            assert reply.choices[0].text.strip() == case["greedy_text"].strip()
            assert failed.error and old() is None
    finally:
        served.worker.load(TINY).done.wait()


def test_a_jobs_end_is_not_kept_waiting_by_the_pause_between_updates():
    job = Job(None)
    job.results.append("first")

    def finish():
        job.results.append("last")
        job.done.set()
        job.signal()

    async def read():
        asyncio.get_running_loop().call_later(0.01, finish)
        return [result async for batch in job.follow(pause=3600) for result in batch]

    assert asyncio.run(asyncio.wait_for(read(), 60)) == ["first", "last"]
