"""python -m benchmarks.cpu [--rounds N] [PART...]: Solotron and its peers on the CPU."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import model
from benchmarks import peers, synthetic
from benchmarks.common import PROSE, THREADS, TOP_K, write
from benchmarks.quantised import SMOLLM2, against_llama_cpp, divergence
from benchmarks.timing import heading, interleaved, row
from model.backends import sampling
from model.generation.penalties import Penalties
from model.generation.request import Request, Vocabulary
from model.generation.sentences import Sentences
from model.loading import export

GPT2 = "openai-community/gpt2"
PROMPT, NEW = "The old lighthouse keeper had", 128
BELOW_FP32 = ("fp16", "int8", "int4")


@cache
def ours(precision: str, name: str = GPT2):
    return model.load(name, device="cpu", precision=precision)


def memory_speed() -> float:
    """Bytes a second, at best, when each thread reads eight places of a large array in step."""
    from numba import njit

    @njit(nogil=True)
    def read(a):
        total = 0
        for i in range(a.shape[1]):
            total += a[0, i] + a[1, i] + a[2, i] + a[3, i] + a[4, i] + a[5, i] + a[6, i] + a[7, i]
        return total

    parts = np.ones((THREADS, 8, 4_000_037), np.int64)
    with ThreadPoolExecutor(THREADS) as pool:
        runs = {str(i): lambda: list(pool.map(read, parts)) for i in range(5)}
        return parts.nbytes / min(interleaved(runs, 1).values())


def one_stream(
    name: str, prompt: str, new: int, precisions: tuple, rounds: int, scratch: Path
) -> None:
    ids = ours(precisions[0], name).encode(prompt)
    engines = {"transformers fp32": peers.with_transformers(name)}
    if peers.installed("ctranslate2"):
        for kind in ("float32", "int8"):
            engines[f"CTranslate2 {kind}"] = peers.with_ctranslate2(name, kind, scratch, THREADS)
    if peers.installed("llama_cpp", "gguf"):
        engines["llama.cpp Q8_0"] = peers.with_llama_cpp(name, scratch, THREADS)
    runs = {label: partial(engine, ids, new, 1) for label, engine in engines.items()}
    runs |= {f"Solotron {p}": partial(write, ours(p, name), prompt, new) for p in precisions}
    seconds, speed = interleaved(runs, rounds), memory_speed()
    facts = ours(precisions[0], name).facts
    title = (
        f"One stream, {facts['layers']} by {facts['width']}; memory reads at {speed / 1e9:.1f} GB/s"
    )
    heading(title, "Engine", "Tokens/s", "Times transformers", "Memory limit")
    for label, taken in seconds.items():
        each = {"fp32": 4, "float32": 4, "fp16": 2, "int4": 5 / 8}.get(label.split()[1], 1)
        size = each * facts["parameters"]
        row(
            label,
            f"{new / taken:.1f}",
            f"{seconds['transformers fp32'] / taken:.2f}",
            f"{speed / size:.0f}",
        )


def stream(rounds: int, scratch: Path) -> None:
    one_stream(GPT2, PROMPT, NEW, ("fp32", *BELOW_FP32), rounds, scratch)
    for precision in BELOW_FP32:
        print(f"KL of {precision} from fp32: {divergence(ours('fp32'), ours(precision)):.5f}")


def large(rounds: int, scratch: Path) -> None:
    synthetic.write_rugpt2(scratch / "large")
    export.convert(scratch / "large", scratch / "converted")
    one_stream(str(scratch / "converted"), synthetic.prompt(5), 48, BELOW_FP32, rounds, scratch)


def batch(rounds: int, scratch: Path) -> None:
    ids, lines = ours("fp32").encode(PROMPT), [f"Chapter {i}. The old" for i in range(8)]
    runs = {"transformers fp32": partial(peers.with_transformers(GPT2), ids, NEW, 8)}
    for precision in ("fp32", "int8"):
        runs[f"Solotron {precision}, 8 samples"] = partial(write, ours(precision), PROMPT, NEW, 8)
        runs[f"Solotron {precision}, 8 prompts"] = partial(write, ours(precision), lines, NEW)
    seconds = interleaved(runs, rounds)
    heading("Eight rows at once", "Engine", "Tokens/s in all", "Times transformers")
    for label, taken in seconds.items():
        row(label, f"{8 * NEW / taken:.0f}", f"{seconds['transformers fp32'] / taken:.2f}")


def long_prompt(rounds: int, scratch: Path) -> None:
    ids, numbers = ours("fp32").encode(PROSE * 5), itertools.count()
    text = ours("fp32").decode(ids[:511])
    runs = {"transformers fp32": partial(peers.with_transformers(GPT2), ids[:512], 1, 1)}
    for p in ("fp32", "fp16", "int8"):  # a new first token each time, so that no cache helps
        runs[f"Solotron {p}"] = lambda p=p: write(ours(p), f"{next(numbers) % 500}{text}", 1)
    heading("A 512-token prompt", "Engine", "Milliseconds to the first token")
    for label, taken in interleaved(runs, 2 * rounds).items():
        row(label, f"{taken * 1e3:.0f}")

    heading(
        "A 900-token text: the first token, in token times",
        "Precision",
        "Continue",
        "Retry",
        "Edit",
    )
    text = ours("fp32").decode(ids[:900])
    for p in ("fp32", "int8"):
        times: dict[str, list[float]] = {"token": [], "continue": [], "retry": [], "edit": []}

        def timed(kind: str, prompt: str, new: int = 1, p: str = p, times: dict = times) -> str:
            began = time.perf_counter()
            sample = write(ours(p), prompt, new)[0]
            times[kind].append((time.perf_counter() - began) / new)
            return prompt + sample.text

        write(ours(p), text, 1)
        for _ in range(3 * rounds):
            timed("continue", timed("token", text, 16))
            timed("retry", text)
            timed("edit", text[:-20] + " and then, at last, she")
        token, *others = map(np.median, times.values())
        row(p, *(f"{taken / token:.1f}" for taken in others))


def start_up(rounds: int, scratch: Path) -> None:
    pipeline = (
        f"import transformers; write = transformers.pipeline('text-generation', '{GPT2}'); "
        "write('Hi', max_new_tokens=1); print('.', flush=True)"
    )
    commands = {
        "transformers pipeline": ["-c", pipeline],
        "Solotron": ["-m", "app", "generate", "--prompt", "Hi", "--max-new-tokens", "1", "--json"],
    }

    def first_output(arguments: list[str]) -> None:
        quiet = os.environ | {"HF_HUB_OFFLINE": "1"}  # spares the peer its calls to the hub
        child = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=quiet,
        )
        assert child.stdout.read(1)
        child.kill()

    heading("Process start to the first token", "Engine", "Seconds")
    for label, taken in interleaved(
        {k: partial(first_output, v) for k, v in commands.items()}, rounds
    ).items():
        row(label, f"{taken:.2f}")


def busy(rounds: int, scratch: Path) -> None:
    heading("Beside a process that keeps one core busy", "Precision", "Share of the quiet speed")
    for precision in ("fp32", "int8"):
        quiet = partial(write, ours(precision), PROMPT, NEW)

        def disturbed(quiet=quiet) -> None:
            with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as hog:
                try:
                    quiet()
                finally:
                    hog.kill()

        seconds = interleaved({"quiet": quiet, "busy": disturbed}, rounds)
        row(precision, f"{seconds['quiet'] / seconds['busy']:.2f}")


def filters(rounds: int, scratch: Path) -> None:
    loaded = ours("int8")
    ids = loaded.encode(PROSE)
    logits = loaded.logits(ids)[-NEW:]
    on = {
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
        "no_repeat_ngram_size": 3,
        "typical_p": 0.9,
        "dry_multiplier": 2,
        "spare_words": True,
        "ban": ["suddenly", "shiver*", "once upon a time", "very", "of course"],
        "logit_bias": {11: -1, 13: 0.5},
    }
    vocabulary = Vocabulary.of(loaded.tokenizer, loaded.vocab)

    def sample(settings) -> None:
        history = Penalties(Request("", ids[:-NEW], 0, settings), vocabulary)
        sentences = Sentences("")
        for token, step in zip(ids[-NEW:], logits):
            history.append(token)
            sentences.push(loaded.tokenizer.piece(token).decode(errors="replace"))
            sampling.choose(step[None], [sampling.Draw(settings, history.edits(0), 0.5)])

    runs = {f"top-k {k}": partial(sample, model.Settings(top_k=k, **on)) for k in (TOP_K, 0)}
    seconds = interleaved(runs | {"token": partial(write, loaded, PROMPT, NEW)}, rounds)
    heading("Sampling with every filter, penalty and ban", "With", "Share of an int8 token's time")
    for label in runs:
        row(label, f"{seconds[label] / seconds['token']:.1%}")


def other(rounds: int, scratch: Path) -> None:
    ids = ours("auto", SMOLLM2).encode(PROMPT)
    kinds = {"transformers fp32": torch.float32, "transformers bf16": torch.bfloat16}
    runs = {
        k: partial(peers.with_transformers(SMOLLM2, dtype), ids, 48, 1)
        for k, dtype in kinds.items()
    }
    runs["Solotron"] = partial(write, ours("auto", SMOLLM2), PROMPT, 48)
    heading(f"One stream of {SMOLLM2}", "Engine", "Tokens/s")
    for label, taken in interleaved(runs, rounds).items():
        row(label, f"{48 / taken:.1f}")


def recurrent(rounds: int, scratch: Path) -> None:
    synthetic.write_rwkv(scratch / "rwkv")
    loaded, numbers = model.load(scratch / "rwkv", device="cpu"), itertools.count(1)
    runs = {
        "one": partial(write, loaded, synthetic.prompt(5), 48),
        "eight": partial(write, loaded, synthetic.prompt(5), 48, 8),
        "prompt": lambda: write(loaded, synthetic.prompt(512 + next(numbers))[-511:], 1),
    }
    one, eight, prompt = interleaved(runs, rounds).values()
    heading(
        "RWKV-4, 12 by 768, fp16", "One stream, tokens/s", "Eight, in all", "A 512-token prompt, ms"
    )
    row(f"{48 / one:.1f}", f"{8 * 48 / eight:.0f}", f"{prompt * 1e3:.0f}")


def families(rounds: int, scratch: Path) -> None:
    runs = {}
    for name, config in synthetic.AT_125M.items():
        synthetic.write_random(scratch / name, config)
        for samples in (1, 8):
            loaded = ours("fp16", str(scratch / name))
            runs[f"{name} {samples}"] = partial(write, loaded, synthetic.prompt(5), NEW, samples)
    seconds = interleaved(runs, rounds)
    heading("Families at 125M in fp16, tokens/s", "Family", "One stream", "Eight samples, in all")
    for name in synthetic.AT_125M:
        row(name, *(f"{samples * NEW / seconds[f'{name} {samples}']:.0f}" for samples in (1, 8)))


def main() -> None:
    on_gpt2 = (stream, batch, long_prompt, start_up, busy, filters)
    parts = {f.__name__: f for f in (*on_gpt2, other, families, recurrent, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join([*parts, "quantised"]))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="FOLDER",
        help="holds llama-bench and llama-quantize, built for this machine; also needs gguf",
    )
    args = parser.parse_args()
    parts["quantised"] = partial(against_llama_cpp, programs=args.llama_cpp)
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name in args.parts or parts:
            parts[name](args.rounds, Path(scratch))


if __name__ == "__main__":
    main()
