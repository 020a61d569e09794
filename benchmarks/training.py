"""python -m benchmarks.training [cpu|cuda]: fine-tuning beside transformers' Trainer with peft.

Each contestant runs in a process of its own, on distilgpt2, with 512 tokens in a step. With
--offline, only the memory estimate is measured, on the models that need no download.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

from benchmarks import synthetic
from benchmarks.common import PROSE, peak_resident_bytes
from benchmarks.timing import heading, interleaved, row

MODEL, TOKENS, STEPS, RANK, ROUNDS = "distilbert/distilgpt2", 512, 7, 16, 3
TEXT = PROSE * 40
LEAN = {"precision": "fp16", "checkpointing": "on"}
MIB = 2**20


def peak_memory(device: str) -> int:
    return torch.cuda.max_memory_reserved() if device == "cuda" else peak_resident_bytes()


def ours(folder: Path, device: str, **options: object) -> dict[str, object]:
    import model.training.run
    from model.training.storage.journal import read_events

    at_start, times, output = peak_memory(device), [], folder / "output"
    (folder / "text.txt").write_text(options.pop("text", TEXT), encoding="utf-8")
    usual = {"model": MODEL, "block_size": TOKENS, "batch_size": 1, "max_steps": STEPS}
    quiet = {
        "held_out": 0,
        "sample_every": 0,
        "save_every": 0,
        "log_every": 1,
        "report": False,
        "replay": 0,
    }
    model.finetune(
        data=folder / "text.txt",
        output=output,
        device=device,
        lora_rank=RANK,
        on_log=lambda event: times.append(time.perf_counter()),
        **usual | quiet | options,
    )
    return {"at_start": at_start, "times": times, "start": read_events(output)[0]}


def theirs(folder: Path, device: str, method: str, dropout: float) -> dict[str, object]:
    import peft
    import transformers as hf
    from transformers import GPT2LMHeadModel, Trainer

    at_start, times = peak_memory(device), []

    class Clock(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            times.extend([time.perf_counter()] * ("loss" in logs))

    rates = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), float(dropout))
    network = GPT2LMHeadModel.from_pretrained(MODEL, use_cache=False, **rates)
    if method == "lora":
        config = peft.LoraConfig(r=RANK, target_modules="all-linear", fan_in_fan_out=True)
        network = peft.get_peft_model(network, config)
    ids = hf.AutoTokenizer.from_pretrained(MODEL).encode(TEXT)[: STEPS * TOKENS]
    samples = [{"input_ids": s, "labels": s} for s in torch.tensor(ids).view(STEPS, TOKENS)]
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        use_cpu=device == "cpu",
        fp16=device == "cuda" and torch.cuda.get_device_capability() >= (7, 0),
    )
    Trainer(network, arguments, train_dataset=samples, callbacks=[Clock]).train()
    return {"at_start": at_start, "times": times}


def measured(contestant: str, device: str, **options: object) -> dict:
    request = json.dumps([contestant, device, options])
    command = [sys.executable, "-m", "benchmarks.training", "child"]
    done = subprocess.run(command, input=request, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def child() -> None:
    contestant, device, options = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as folder:
        result = {"ours": ours, "theirs": theirs}[contestant](Path(folder), device, **options)
    seconds = statistics.median(b - a for a, b in pairwise(result.pop("times")))
    print(json.dumps(result | {"seconds": seconds, "peak": peak_memory(device)}))


def beside_the_trainer(device: str) -> None:
    columns = "Dropout", "Run", "Seconds a step", "Peak, MiB", "Past imports, MiB", "Estimate, MiB"
    heading(f"distilgpt2, 1 x {TOKENS} tokens, on {device}", *columns)
    for dropout in (0, 0.1):
        entries = {
            "Trainer, LoRA": ("theirs", {"method": "lora"}),
            "Solotron, LoRA": ("ours", {"method": "lora"}),
            "Solotron, lean LoRA": ("ours", {"method": "lora"} | LEAN),
            "Trainer, full": ("theirs", {"method": "full"}),
            "Solotron, full": ("ours", {"method": "full"}),
        }
        rounds = [
            [measured(who, device, dropout=dropout, **options) for who, options in entries.values()]
            for _ in range(ROUNDS)
        ]
        for name, runs in zip(entries, zip(*rounds)):
            seconds, peak, at_start = (
                statistics.median(run[key] for run in runs)
                for key in ("seconds", "peak", "at_start")
            )
            estimate = runs[0]["start"]["memory"] // MIB if "start" in runs[0] else ""
            row(dropout, name, f"{seconds:.3g}", peak // MIB, (peak - at_start) // MIB, estimate)


def random_model(kind: str, folder: str) -> dict[str, str]:
    """Of a kind that only transformers runs, with GPT-2's sizes."""
    import transformers as hf

    sizes = {"hidden_size": 768, "num_attention_heads": 12, "vocab_size": 50257}
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=12, **sizes)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/{kind}")
    return {"model": f"{folder}/{kind}", "tokenizer": MODEL}


def estimates(device: str, offline: bool = False) -> None:
    heading("The estimate, on other work", "Run", "Peak, MiB", "Estimate, MiB", "Error")
    new = {"model": None, "batch_size": 4}
    with tempfile.TemporaryDirectory() as scratch:
        synthetic.write_rugpt2(Path(scratch, "rugpt2"))
        synthetic.write_rwkv(Path(scratch, "rwkv"))
        text = {"text": synthetic.prompt(20_000), "block_size": 1024}
        rugpt2, rwkv = ({"model": f"{scratch}/{name}"} | text for name in ("rugpt2", "rwkv"))
        runs = {
            "24 x 1024, full, 7 GiB at most": rugpt2
            | {"method": "full", "batch_size": 2, "max_memory": 7},
            "24 x 1024, LoRA": rugpt2 | {"method": "lora"},
            "24 x 1024, LoRA over int8, checkpointing": rugpt2 | LEAN | {"precision": "int8"},
            "RWKV 12 x 768, full": rwkv | {"method": "full"},
            "RWKV 12 x 768, lean LoRA": rwkv | LEAN | {"method": "lora"},
            "New GPT": new | {"from_scratch": "gpt"},
            "New lightconv_lm": new | {"from_scratch": "dynamicconv", "dropout": 0.1},
        }
        if not offline:
            runs |= {
                "SmolLM2-135M, LoRA": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
                "OPT 12 x 768, full": random_model("opt", scratch) | {"method": "full"},
                "GPT-J 12 x 768, LoRA": random_model("gptj", scratch),
            }
        for name, options in runs.items():
            run = measured("ours", device, max_steps=3, **options)
            peak, estimate = run["peak"], run["start"]["memory"]
            row(name, peak // MIB, estimate // MIB, f"{estimate / peak - 1:+.0%}")


def wkv(device: str) -> None:
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu as loop

    from model.networks.wkv import NO_WEIGHT, wkv

    heading("WKV, forward and backward", "Rows x tokens x channels", "Loop, ms", "Solotron, ms")
    for shape in ((1, 512, 256), (1, 1024, 768), (4, 512, 768)):
        with torch.device(device):
            decay, bonus = torch.linspace(-5, 3, shape[2]), torch.randn(shape[2])
            inputs = [x.requires_grad_() for x in (decay, bonus, *torch.randn(2, *shape))]
            zeros = torch.zeros(shape[0], 1, shape[2])

        def scan(decay, *rest, past=(zeros, zeros, zeros + NO_WEIGHT)):
            return wkv(decay.exp(), *rest, past)

        def both_ways(function, inputs=inputs):
            return lambda: torch.autograd.grad(function(*inputs)[0].sum(), inputs)[0].cpu()

        seconds = interleaved({"loop": both_ways(loop), "scan": both_ways(scan)}, rounds=5)
        row(" x ".join(map(str, shape)), *(f"{1000 * s:.0f}" for s in seconds.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--offline", action="store_true")
    args = parser.parse_args()
    if args.offline:
        estimates(args.device, offline=True)
    else:
        for part in (beside_the_trainer, estimates, wkv):
            part(args.device)


if __name__ == "__main__":
    if sys.argv[1:] == ["child"]:
        child()
    else:
        main()
