"""python -m benchmarks.gpu: 24 layers by 1024 against transformers in fp16, with no download."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import model
from benchmarks import peers, synthetic
from benchmarks.timing import heading, interleaved, row
from model.loading import export

NEW = 128


def main(device: str = "cuda", layers: int = 24, width: int = 1024, new: int = NEW) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source, converted = Path(scratch, "source"), Path(scratch, "converted")
        synthetic.write_rugpt2(source, layers, width)
        export.convert(source, converted, num_attention_heads=width // 64)
        theirs = peers.with_transformers(str(converted), torch.float16, device)
        ours = {p: model.load(converted, device=device, precision=p) for p in ("auto", "int8")}
        prompt = synthetic.prompt(5)
        settings = {"max_new_tokens": new, "min_new_tokens": new, "top_k": peers.TOP_K, "top_p": 0}
        for rows in (1, 8):
            runs = {"transformers fp16": partial(theirs, ours["auto"].encode(prompt), new, rows)}
            for precision, loaded in ours.items():
                runs[precision] = partial(loaded.generate, prompt, num_samples=rows, **settings)
            seconds = interleaved(runs, 3)
            heading(f"Batch {rows}", "Engine", "Tokens/s", "Times transformers")
            for label, taken in seconds.items():
                if loaded := ours.get(label):
                    precision = loaded.facts["running"]["precision"]
                    label = f"Solotron {precision}, {loaded.scheduler.backend.name}"
                row(
                    label,
                    f"{rows * new / taken:.0f}",
                    f"{seconds['transformers fp16'] / taken:.2f}",
                )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA card. `solotron doctor` says why torch sees none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    main()
