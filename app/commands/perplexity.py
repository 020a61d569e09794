"""The `perplexity` command."""

import argparse
import gc
from collections.abc import Callable
from typing import TYPE_CHECKING

from app import console, facts, files
from model import ModelError
from model.files.whole_files import json_line

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.scoring import Score


def run(args: argparse.Namespace, load: Callable[[str], "Model"]) -> int:
    texts = [files.read_documents(path, args.encoding, args.text_column) for path in args.files]
    scores = {}
    for name in args.models:
        scores[name] = _score_files(load(name), texts, args)
        if name != args.models[-1]:  # gc.freeze() holds this model; the next needs its memory
            gc.unfreeze()
            gc.collect()
    if not args.json and len(args.models) * len(args.files) > 1:
        console.show(_table(scores, [*map(str, args.files), "All files"]))
    return 0


def _table(scores: dict[str, list["Score"]], columns: list[str]) -> str:
    rows = [
        [name, *(f"{score.perplexity:.2f} ({score.bits_per_byte:.3f})" for score in of_a_model)]
        for name, of_a_model in scores.items()
    ]
    rows.insert(0, ["Perplexity (bits per byte)", *columns][: len(rows[0])])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
    return "\n" + "\n".join(lines) + "\n"


def _score_files(
    loaded: "Model", texts: list[list[str]], args: argparse.Namespace
) -> list["Score"]:
    from model.generation.scoring import Score

    console.tell(facts.headline(loaded.facts))

    def is_long_enough(text: str) -> bool:
        return len(loaded.encode(text[:1000])) > 1 or len(loaded.encode(text)) > 1

    def together(scores: list[Score]) -> Score:
        total, tokens = sum(s.loss * s.tokens for s in scores), sum(s.tokens for s in scores)
        return Score.of(total, tokens, scores[0].stride, sum(s.bytes for s in scores))

    texts = [list(filter(is_long_enough, of_a_file)) for of_a_file in texts]
    for path, of_a_file in zip(args.files, texts):
        if not of_a_file:
            raise ModelError(f"{path} is too short to score. Give two tokens or more.")

    def show(name: str | None, score: Score) -> None:
        which = loaded.facts["model"]
        if args.json:
            about = {"context": loaded.context, "model": which, "version": 1}
            console.show(json_line({"file": name, **vars(score), **about}))
        else:
            console.show(f"{which}, " if len(args.models) > 1 else "")
            console.show(
                f"{name or 'All files'}: loss {score.loss:.5f}, perplexity {score.perplexity:.3f} "
                f"({score.tokens} tokens; window {loaded.context}, stride {score.stride}), "
                f"{score.bits_per_byte:.4f} bits per byte\n"
            )

    scores = []
    for path, of_a_file in zip(args.files, texts):
        each = [loaded.score(text, args.stride) for text in of_a_file]
        scores.append(together(each) if each[1:] else each[0])
        show(str(path), scores[-1])
    if len(scores) > 1:
        scores.append(together(scores))
        show(None, scores[-1])
    return scores
