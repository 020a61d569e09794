"""python -m benchmarks.gpu: GPT-2's block at real sizes, with random weights and no download."""

import argparse
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import torch
import transformers

from benchmarks import peers, synthetic
from benchmarks.timing import heading, interleaved, row
from model import ModelError, report
from model.engine import Model
from model.loading import placement
from model.networks.config import GPTConfig, RWKVConfig

SIZES = {"345M": (24, 1024, 16), "1.3B": (24, 2048, 16), "13B": (40, 5120, 40)}
LLAMA_FORMATS = ("F16", "Q8_0", "Q4_0")
VOCAB, CONTEXT, NEW, PROMPT, LATE, STREAMS = 50257, 1024, 128, 512, 890, 8
COLUMNS = ("One stream", "Of bandwidth", f"After {LATE} tokens", "8 streams", "Prompt, ms")
_unseen = count(step=7)  # no prompt begins as an earlier one did, or it would be cached


def bandwidth() -> float:
    """Bytes that the GPU reads in a second."""
    numbers = torch.randn(1 << 27, device="cuda")
    runs = {"read": lambda: [numbers.sum() for _ in range(100)][-1].item()}
    return 100 * numbers.nbytes / interleaved(runs, 3)["read"]


def bytes_for_a_token(network: torch.nn.Module) -> int:
    """Of the embedding tables, only a row is read."""
    layers = (layer for layer in network.modules() if hasattr(layer, "format"))
    return sum(layer.weight.nbytes for layer in layers)


def ours(label: str, loaded: Model, rounds: int, read_speed: float) -> None:
    def write(tokens: int, new: int, samples: int = 1, cached: bool = False) -> None:
        prompt = synthetic.prompt(tokens, 40000 if cached else next(_unseen))
        loaded.generate(prompt, min_new_tokens=new, max_new_tokens=new, num_samples=samples)

    backend = loaded.scheduler.backend
    lengths = count(PROMPT, -1)  # each length is new, as it is with real prompts
    runs = {"one": partial(write, 5, NEW), "prompt": lambda: write(next(lengths), 1)}
    if backend.limits.rows >= STREAMS:
        runs["many"] = partial(write, 5, NEW, STREAMS)
    seconds = interleaved(runs, rounds)
    seconds |= interleaved({"late": partial(write, LATE, NEW, cached=True)}, rounds)
    speed, many = NEW / seconds["one"], seconds.get("many")
    row(
        f"{label}, {backend.name}",
        f"{speed:.0f}",
        f"{speed * bytes_for_a_token(backend.network) / read_speed:.0%}",
        f"{NEW / seconds['late']:.0f}",
        f"{STREAMS * NEW / many:.0f}" if many else f"room for {backend.limits.rows}",
        f"{1000 * seconds['prompt']:.1f}",
    )


def peer(label: str, engine: peers.Engine, rounds: int, batches: bool) -> None:
    runs = {
        "one": partial(engine, list(range(5)), NEW, 1),
        "prompt": partial(engine, list(range(PROMPT)), 1, 1),
    }
    if batches:
        runs["many"] = partial(engine, list(range(5)), NEW, STREAMS)
    seconds = interleaved(runs, rounds)
    many = f"{STREAMS * NEW / seconds['many']:.0f}" if batches else ""
    row(label, f"{NEW / seconds['one']:.0f}", "", "", many, f"{1000 * seconds['prompt']:.1f}")


def all_peers(config: GPTConfig, rounds: int, device: str = "cuda") -> None:
    sizes = {"n_layer": config.layers, "n_embd": config.width, "n_head": config.heads}
    with torch.device(device):
        theirs = transformers.GPT2Config(**sizes)
        network = transformers.AutoModelForCausalLM.from_config(theirs, dtype=torch.float16).eval()
    peer("transformers fp16", peers.of_network(network), rounds, batches=True)
    for kind in LLAMA_FORMATS if peers.installed("llama_cpp", "gguf") else ():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            engine = peers.as_llama_cpp(network, kind, Path(scratch), n_gpu_layers=-1)
            peer(f"llama.cpp {kind}", engine, rounds, batches=False)


def fits(config: GPTConfig, precision: str) -> bool:
    """Whether `load` would put the model on the GPU, with its whole context."""
    checkpoint, gpu = synthetic.checkpoint_of(config, "cuda"), placement.find_gpu("cuda")
    try:
        with report.held_back():
            plan = placement.plan(checkpoint, gpu, precision)
    except ModelError:
        return False
    return plan.device.type == "cuda" and plan.limits.tokens >= config.context


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=[*SIZES, "RWKV"], default=[*SIZES, "RWKV"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU. `solotron doctor` says why torch sees none.")
    read_speed = bandwidth()
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, reading {read_speed / 1e9:.0f} GB/s; torch {torch.__version__}")
    for size in args.sizes:
        if size == "RWKV":
            heading("RWKV-4, 12 layers by 768: tokens per second", "Engine", *COLUMNS)
            loaded = synthetic.on_device(RWKVConfig(12, 768, 768, 3072, VOCAB), "cuda", "fp16")
            ours("Solotron fp16", loaded, args.rounds, read_speed)
            del loaded
            continue
        layers, width, heads = SIZES[size]
        config = GPTConfig(layers, width, 4 * width, heads, CONTEXT, VOCAB)
        heading(f"{size}, {layers} layers by {width}: tokens per second", "Engine", *COLUMNS)
        for precision in ("fp16", "int8", "int4"):
            if not fits(config, precision):
                row(f"Solotron {precision}", "does not fit", *[""] * 4)
                continue
            loaded = synthetic.on_device(config, "cuda", precision)
            ours(f"Solotron {precision}", loaded, args.rounds, read_speed)
            del loaded
        if size != "13B" and not args.no_peers:
            all_peers(config, args.rounds)


if __name__ == "__main__":
    main()
