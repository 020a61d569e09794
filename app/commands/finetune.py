"""The `finetune` command."""

import argparse
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from app import console
from app.commands import compare, program
from model import ModelError
from model.files.whole_files import json_line
from model.perplexity import perplexity_of
from model.training.judging.findings import Report
from model.training.options import Options, parse_options


def run(args: argparse.Namespace, import_torch: Callable[[], None]) -> int:
    options = parse_options({name: getattr(args, name) for name in Options.model_fields})
    if args.output is None:
        raise ModelError("Give --output, a new folder for the result.")
    import_torch()
    from model.training.run import finetune

    start: dict[str, Any] = {}

    def listen(event: dict[str, Any]) -> None:
        start.update(event if event["event"] == "start" else {})
        if args.json:
            console.show(json_line(event))
        elif line := _describe(event, args.output, start.get("chats", False)):
            console.tell(line)

    outcome = finetune(options, args.output, args.resume, args.overwrite, listen)
    if outcome.verdict in ("same", "worse") and (args.json or not outcome.report):
        rate = "lower" if outcome.verdict == "worse" else "higher"
        console.tell(
            "Note: On the held-out text the result is no better than the model was at the start. "
            f"Try a {rate} --learning-rate, or more text."
        )
    return 0


def _perplexity(loss: float) -> str:
    return f"perplexity {perplexity_of(loss):.5g}"


def _describe(event: dict[str, Any], output: Path, chats: bool) -> str | None:
    step = f"Step {event['step']}:"
    match event["event"]:
        case "train":
            return f"{step} loss {event['loss']:.4f}, learning rate {event['learning_rate']:.2e}"
        case "eval":
            perplexity = _perplexity(event["eval_loss"])
            return f"{step} held-out loss {event['eval_loss']:.4f}, {perplexity}"
        case "sample" if event.get("reply"):
            question = textwrap.indent(event["prompt"][-300:], "  > ", bool)
            return f"{step} reply\n{question}\n" + textwrap.indent(event["text"], "  | ", bool)
        case "sample":
            return f"{step} sample\n" + textwrap.indent(
                event["prompt"] + event["text"], "  | ", bool
            )
        case "save":
            return f"{step} saved {Path(event['path']).name}"
        case "end" if event["ending"] != "failed":
            return _report(event, output) + _ending(event, output, chats)
    return None


def _as_typed(output: Path) -> str:
    return f'"{output}"' if " " in str(output) else str(output)


def _report(event: dict[str, Any], output: Path) -> str:
    if not event.get("report"):
        return ""
    report = Report.model_validate(event["report"])
    rest = f"For a fuller report, run: {program()} compare --model {_as_typed(output)}\n"
    return f"\n{compare.as_text(report)}{rest if report.could_say_more else ''}\n"


def _ending(event: dict[str, Any], output: Path, chats: bool) -> str:
    name = _as_typed(output)
    if event["ending"] == "stopped":
        saved = ", and saved" if event["step"] else ""
        again = f"{program()} finetune --output {name} --resume"
        return f"Stopped at step {event['step']}{saved}. To continue, run: {again}"
    why = "Finished" if event["ending"] == "finished" else "The held-out loss has stopped falling"
    if event["best_step"] is None:  # a notice has already said where the result is staged
        return f"{why}, but the result is not in place yet."
    loss = event["best_eval_loss"]
    measured = "" if loss is None else f", with held-out {_perplexity(loss)}"
    use = (
        f"To talk to it, run: {program()} chat" if chats else f"To write with it, run: {program()}"
    )
    return (
        f"{why}. The result is the model of step {event['best_step']}{measured}.\n"
        f"{use} --model {name}"
    )
