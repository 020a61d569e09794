"""What a fine-tune learns and forgets, for a few learning rates and weights of replay.

    python -m benchmarks.forgetting --model MODEL... --data TEXT... --general news.txt

Each line is one run: its held-out loss, and the rise of its loss on `--general`, a text that has
nothing to do with the data.
"""

import argparse
import tempfile
import time
from functools import cache
from pathlib import Path

import model
from model import report

RECIPES = ("1e-3,0", "3e-4,0", "1e-3,0.1", "3e-4,0.1")


@cache
def general_loss(name: str | Path, text: str) -> float:
    loaded = model.load(name)
    return loaded.score(text, stride=loaded.context).loss


def measure(name: str, data: Path, recipe: str, general: str, args: argparse.Namespace) -> str:
    rate, replay = map(float, recipe.split(","))
    options = {
        "learning_rate": rate,
        "replay": replay,
        "sample_every": 0,
        "save_every": 0,
        "report": False,
    }
    sizes = {"block_size": args.block_size, "epochs": args.epochs, "held_out": args.held_out}
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        outcome = model.finetune(
            name, data, Path(folder, "run"), method="lora", eval_every="1epochs", **options, **sizes
        )
        seconds = time.monotonic() - began
        rise = general_loss(outcome.output, general) - general_loss(name, general)
    return (
        f"{rate:g} | {replay:g} | {outcome.best_step} of {outcome.steps} | {seconds:.0f} | "
        f"{outcome.first_eval_loss:.3f} | {outcome.eval_loss:.3f} | {rise:+.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", required=True)
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    parser.add_argument("--general", type=Path, required=True, help="a UTF-8 text")
    parser.add_argument("--recipes", nargs="+", default=RECIPES, metavar="RATE,REPLAY")
    parser.add_argument("--block-size", type=int, default=256)
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--held-out", type=float, default=0.15)
    args = parser.parse_args()
    general = args.general.read_text(encoding="utf-8")
    print("Model | Text | Rate | Replay | Step | Seconds | Before | After | Forgot")
    for name in args.model:
        for data in args.data:
            for recipe in args.recipes:
                with report.held_back():
                    line = measure(name, data, recipe, general, args)
                print(f"{name} | {data.name} | {line}", flush=True)


if __name__ == "__main__":
    main()
