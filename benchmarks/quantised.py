"""Quantised Llama-style models on the CPU, taking turns with llama.cpp, and their error."""

import itertools
import statistics
import time
from collections import defaultdict
from pathlib import Path

import model
from benchmarks import synthetic
from benchmarks.common import PROSE, THREADS, write
from benchmarks.llama_bench import LlamaBench
from benchmarks.timing import heading, row

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW = 512, 64
RIVALS = {"int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}
_FIRST_IDS = itertools.count(1000)


def divergence(exact, rounded) -> float:
    """Returns the mean KL divergence of one model's predictions from another's, over prose."""
    ids = exact.encode(PROSE)
    wanted, found = (loaded.logits(ids).log_softmax(-1) for loaded in (exact, rounded))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def _speeds(loaded, text: str) -> tuple[float, float]:
    """Returns the tokens per second of prefill and of decoding, through the public API."""
    fresh = loaded.decode([next(_FIRST_IDS)])  # so that no KV cache is reused
    prompt = loaded.decode(loaded.encode(fresh + text)[:PROMPT])
    began = time.perf_counter()
    count = len(write(loaded, prompt, 1)[0].prompt_ids)
    prefilled = time.perf_counter()
    write(loaded, fresh, NEW)
    return count / (prefilled - began), NEW / (time.perf_counter() - prefilled)


def _compare(
    title: str, name: str, text: str, programs: Path | None, rounds: int, scratch: Path
) -> None:
    scratch.mkdir()
    peer = programs and LlamaBench(programs, name, scratch, THREADS)
    for precision, rivals in RIVALS.items():
        loaded, taken = model.load(name, device="cpu", precision=precision), defaultdict(list)
        _speeds(loaded, text)  # llama-bench warms up too
        for _ in range(rounds):
            for kind in rivals if peer else ():
                time.sleep(0.1)  # lets our threads stop spinning
                taken[kind].append(peer.speeds(kind, PROMPT, NEW))
            taken["ours"].append(_speeds(loaded, text))
        medians = {who: [*map(statistics.median, zip(*speeds))] for who, speeds in taken.items()}
        ours, cells = medians.pop("ours"), []
        for work in range(2):
            theirs = [speeds[work] for speeds in medians.values()]
            ratio = f"{ours[work] / max(theirs):.2f}" if theirs else ""
            cells += [", ".join(f"{speed:.1f}" for speed in (ours[work], *theirs)), ratio]
        row(title, ", ".join([precision, *medians]), *cells)


def against_llama_cpp(rounds: int, scratch: Path, programs: Path | None) -> None:
    heading(
        f"Tokens/s for a {PROMPT}-token prefill and {NEW} new tokens, and times llama.cpp's best",
        *("Model", "Ours, theirs", "Prefill", "Times", "Decoding", "Times"),
    )
    _compare("SmolLM2-135M", SMOLLM2, PROSE * 3, programs, rounds, scratch / "small")
    synthetic.write_random(scratch / "llama", synthetic.LLAMA_1B)
    text = synthetic.prompt(2 * PROMPT)
    _compare("Llama 1B", str(scratch / "llama"), text, programs, rounds, scratch / "1b")
    exact = model.load(SMOLLM2, device="cpu", precision="fp32")
    for precision in RIVALS:
        kl = divergence(exact, model.load(SMOLLM2, device="cpu", precision=precision))
        print(f"KL of SmolLM2 in {precision} from fp32: {kl:.5f}")
