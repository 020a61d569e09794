"""The `compare` command, and a report as the terminal shows it."""

import argparse
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from app import console
from app.commands.flags import READING
from model import ModelError
from model.files.paths import as_path
from model.files.whole_files import json_line
from model.training.judging import words
from model.training.judging.findings import Report
from model.training.options import parse_options

if TYPE_CHECKING:
    from model.engine import Model

_WIDTH = 100


def _row(label: str, text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=f"{label:9}", subsequent_indent=" " * 9)


def _quoted(label: str, text: str) -> str:
    lines = text.strip("\n").split("\n")
    return "\n".join(f"{'' if n else label:9}| {line}" for n, line in enumerate(lines))


def as_text(report: Report) -> str:
    lines = [words.headline(report)]
    lines += [_row(f"{label}:", text) for label, text in words.findings(report)]
    if longest := report.copied and report.copied.longest:
        lines.append(_row("", f"The longest copy has {longest.words} words, and is in brackets:"))
        lines.append(_quoted("", f"{longest.prompt}[{longest.text}]"))
    lines += [_row("Next:", text) for text in words.advice(report)]
    for pair in report.side_by_side:
        lines += ["", _quoted("Prompt:", pair.prompt[-300:])]
        lines += [] if pair.before is None else [_quoted("Before:", pair.before)]
        lines.append(_quoted("After:", pair.after))
    return "\n".join(lines) + "\n"


def run(args: argparse.Namespace, import_torch: Callable[[], None]) -> int:
    options = parse_options({name: getattr(args, name) for name in ("data", "eval_data", *READING)})
    if not 1 <= len(args.models) <= 2:
        raise ModelError("Give a fine-tune as --model, or give --model twice: first the base.")
    import_torch()
    from model.training.judging import comparing, stored

    if options.data or options.eval_data:
        names, base, tuned = _models(args)
        report = comparing.compare(comparing.exam_of(options), names, base, tuned)
    elif len(args.models) == 1 and args.adapter_strength == 1:
        folder = Path(os.path.abspath(as_path(args.model)))
        report = comparing.of_a_saved_run(
            folder, args.device, args.precision, args.base, backend=args.backend
        )
    else:
        raise ModelError("Give --data, the texts to compare on.")
    if args.json:
        console.show(json_line(stored.as_json(report)))
    else:
        console.show(
            f"Base:    {report.base or 'none'}\nResult:  {report.model}\n\n{as_text(report)}"
        )
    return 0


def _models(
    args: argparse.Namespace,
) -> tuple[tuple[str, str], Callable[[], "Model"], Callable[[], "Model"]]:
    """Opens both models, so that a wrong path fails before anything is measured."""
    from model.loading.assemble import Opened, load_opened, open_model
    from model.loading.placement import check_choices
    from model.training.judging.comparing import open_base_of

    check_choices(args.device, args.precision, args.backend)

    def open_it(name: str, base: str | None, strength: float) -> Opened:
        return open_model(name, args.tokenizer, args.num_attention_heads, base, strength)

    if not (args.models[1:] or args.adapter_strength):
        raise ModelError(
            "At a strength of 0 the model is its base. Give another --adapter-strength."
        )
    tuned = open_it(args.model, args.base, args.adapter_strength)
    if args.models[1:]:
        name, base = args.models[0], open_it(args.models[0], None, 1)
    else:
        name, base = open_base_of(args.model, tuned, args.base, open_it)
    strength = "" if args.adapter_strength == 1 else f" at a strength of {args.adapter_strength:g}"
    running = args.device, args.precision, args.backend
    return (
        (name, args.model + strength),
        lambda: load_opened(base, name, *running),
        lambda: load_opened(tuned, args.model, *running),
    )
