"""python -m benchmarks.gguf_files TEXT: what GGUF files lose here and in llama.cpp, and load time.

llama.cpp's programs must be on the PATH. TEXT is a UTF-8 file of about 30,000 characters or more.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import model
from benchmarks.common import APP
from benchmarks.quantised import SMOLLM2
from benchmarks.timing import heading, row
from model.loading.gguf_export import convert

GPT2 = "openai-community/gpt2"
CONTEXT, CHUNKS, MIB = 512, 8, 2**20
CHILD = """
import json, sys, benchmarks.common, model
loaded = model.load(sys.argv[1], device="cpu")
print(json.dumps([loaded.facts["running"]["precision"], benchmarks.common.peak_resident_bytes()]))
"""


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def _perplexity(file: Path, logits: Path, *flags: object) -> str:
    sizes = ("-c", CONTEXT, "--chunks", CHUNKS)
    return _run("llama-perplexity", "-m", file, *sizes, "--kl-divergence-base", logits, *flags)


def _their_divergence(file: Path, logits: Path) -> float:
    output = _perplexity(file, logits, "--kl-divergence")
    return float(re.findall(r"Mean\s+KLD:\s+(\S+)", output)[0])


def _our_divergence(exact, file: Path, text: str, precision: str = "auto") -> float:
    """Measures the same positions as llama-perplexity: the second half of each chunk."""
    rounded, ids, means = (
        model.load(file, device="cpu", precision=precision),
        exact.encode(text),
        [],
    )
    for start in range(0, CONTEXT * CHUNKS, CONTEXT):
        logits = (one.logits(ids[start : start + CONTEXT]) for one in (exact, rounded))
        wanted, found = (rows[CONTEXT // 2 : -1].log_softmax(-1) for rows in logits)
        means.append(float((wanted.exp() * (wanted - found)).sum(-1).mean()))
    return statistics.mean(means)


def _seconds_to_first_token(file: Path) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        _run(
            *APP,
            "generate",
            "--model",
            file,
            "--prompt",
            "The",
            "--max-new-tokens",
            1,
            "--device",
            "cpu",
        )
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _measure(name: str, kinds: tuple[str, ...], text: Path, folder: Path) -> None:
    convert(name, original := folder / "fp32.gguf", precision="fp32")
    _perplexity(original, logits := folder / "logits", "-f", text)
    exact, words = model.load(name, device="cpu", precision="fp32"), text.read_text("utf-8")
    for kind in kinds:
        file = folder / f"{kind}.gguf"
        if kind.startswith("Q"):
            _run("llama-quantize", original, file, kind)
        else:
            convert(name, file, precision=kind)
        precision, peak = json.loads(subprocess.check_output([sys.executable, "-c", CHILD, file]))
        row(
            name.partition("/")[2],
            kind,
            file.stat().st_size // MIB,
            f"{_their_divergence(file, logits):.4f}",
            f"{_our_divergence(exact, file, words):.4f}",
            precision,
            f"{_seconds_to_first_token(file):.1f}",
            peak // MIB,
        )


def main() -> None:
    heading(
        "KL from the original in float32. int8 and int4 are our files, and the others llama.cpp's.",
        *(
            "Model",
            "File",
            "MiB",
            "KL in llama.cpp",
            "KL here",
            "Loaded as",
            "Seconds",
            "Peak, MiB",
        ),
    )
    for name, kinds in {
        GPT2: ("int8", "int4", "Q8_0"),
        SMOLLM2: ("int8", "int4", "Q4_K_M", "Q4_0"),
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            _measure(name, kinds, Path(sys.argv[1]), Path(folder))


if __name__ == "__main__":
    main()
