"""python -m benchmarks.serving: API clients together and one at a time, and the host's own work."""

import itertools
import re
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

import model
from benchmarks.common import PROSE, served
from benchmarks.timing import heading, interleaved, row
from model.backends import Backend, Limits
from model.backends.draws import Choice
from model.engine import Model

MODEL, NEW, ROUNDS = "distilbert/distilgpt2", 128, 5
CLIENTS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 40, "repetition_penalty": 1.1},
    {"min_p": 0.05, "presence_penalty": 0.5},
    {"temperature": 1.2, "no_repeat_ngram_size": 3},
    {"top_p": 0.95, "frequency_penalty": 0.3},
    {"temperature": 0.8, "top_k": 50, "logprobs": 3},
]


@contextmanager
def server() -> Iterator[httpx.Client]:
    with (
        served("--model", MODEL, "--device", "cpu", "--precision", "int8") as url,
        httpx.Client(base_url=url, trust_env=False, timeout=600) as http,
    ):
        while "loading" in http.get("health").text:
            time.sleep(0.2)
        yield http


def clients() -> None:
    heading(
        f"Eight API clients on {MODEL}, int8",
        "Replies",
        "One at a time, tokens/s",
        "Together",
        "Times",
        "Same texts",
    )
    with server() as http, ThreadPoolExecutor(len(CLIENTS)) as pool:
        for stream in (False, True):
            texts: set[tuple[str, ...]] = set()

            def ask(number: int, stream: bool = stream) -> str:
                asked = {"prompt": f"Chapter {number}. The old", "seed": number, "stream": stream}
                lengths = {"max_tokens": NEW, "min_tokens": NEW}
                reply = http.post("v1/completions", json=asked | lengths | CLIENTS[number])
                return "".join(
                    re.findall(r'"text": ?"((?:[^"\\]|\\.)*)"', reply.raise_for_status().text)
                )

            runs = {
                name: lambda each=each, texts=texts, ask=ask: texts.add(tuple(each(ask, range(8))))
                for name, each in (("alone", map), ("together", pool.map))
            }
            alone, together = (8 * NEW / taken for taken in interleaved(runs, ROUNDS).values())
            cells = f"{alone:.0f}", f"{together:.0f}", f"{together / alone:.2f}"
            row("Streamed" if stream else "Whole", *cells, "yes" if len(texts) == 1 else "NO")


class NoNetwork(Backend):
    """Stands in for the network and the sampler: every row goes on with tokens of prose."""

    name, chunk, shared_chunk = "none", 10**6, 10**6

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(10**6, Limits(16, 20), 0)
        self._choices = itertools.cycle([Choice(token) for token in tokens])
        self.times: list[float] = []

    def step(self, feeds, draws):
        self.times.append(time.perf_counter())
        return list(itertools.islice(self._choices, len(draws)))

    def forward(self, *_):
        pass

    keep = drop = reset = forward


def host() -> None:
    """From one step to the next: scheduling, the penalties' edits, the text, and reading it."""
    tokenizer, lengths = model.load(MODEL, device="cpu").tokenizer, (10, 1000, 10_000)
    prose = tokenizer.encode(PROSE)
    heading(
        "Microseconds of host work for a step of 16 rows",
        "Settings",
        *(f"{n} tokens" for n in lengths),
    )
    for label, settings in {"No penalty": {"no_repeat_ngram_size": 0}, "Default": {}}.items():
        gaps = {length: [] for length in lengths}
        for _, length in itertools.product(range(ROUNDS), lengths):
            backend = NoNetwork(prose)
            prompts = [[i, *(prose * 40)[: length - 1]] for i in range(16)]
            Model(backend, tokenizer, tokenizer.size, {}).generate(
                prompts, max_new_tokens=100, **settings
            )
            gaps[length] += [b - a for a, b in itertools.pairwise(backend.times)]
        row(label, *(f"{1e6 * statistics.median(times):.0f}" for times in gaps.values()))


if __name__ == "__main__":
    host()
    clients()
