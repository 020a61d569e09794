"""The `generate` command."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import IO, TYPE_CHECKING

from app import console, files
from app.facts import headline
from app.options import settings_of
from model import ModelError, report
from model.interrupts import gentle_interrupt
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Sample

_REASONS = {
    "eos": "the model ended the text",
    "stop": "a stop string",
    "length": "the length limit",
    "cancelled": "interrupted",
}


def read_prompts(args: argparse.Namespace) -> list[str] | None:
    """None means that they will be typed one by one."""
    if sum(source is not None for source in (args.prompt, args.prompt_file, args.input_file)) > 1:
        raise ModelError("Give only one of --prompt, --prompt-file and --input-file.")
    if args.prompt is not None:
        return [args.prompt]
    if args.prompt_file:
        return [files.read_file(args.prompt_file, args.encoding).rstrip("\n")]
    if args.input_file:
        text = files.read_file(args.input_file, args.encoding)
        return files.prompt_lines(text, str(args.input_file))
    if sys.stdin.isatty():
        return None
    if text := files.read_stream(sys.stdin.buffer, "the piped text", args.encoding).rstrip("\n"):
        return [text]
    raise ModelError(
        'There is no prompt. Give --prompt "some text", or --prompt "" to begin from nothing.'
    )


def run(args: argparse.Namespace, load: Callable[[], "Model"]) -> int:
    settings, prompts, path = settings_of(args), read_prompts(args), args.output_file
    if path:
        sources = (source for source in (args.prompt_file, args.input_file) if source)
        if path.exists() and any(path.samefile(source) for source in sources):
            raise ModelError(f"{path} holds the prompts. Give another --output-file.")
        files.check_output(path, args.overwrite)
        args.json = args.json or path.suffix == ".jsonl"
    loaded = load()
    console.tell(headline(loaded.facts))
    loaded.requests(prompts or [], settings)  # refuses bad prompts before a file is replaced

    with files.open_output(path, args.overwrite) if path else nullcontext() as output:
        if prompts is not None:
            return 0 if _write(loaded, prompts, settings, args, output) else 130
        console.tell("Type a text to continue. Ctrl-C stops a sample, or quits from here.")
        while True:
            print("\n> ", end="", file=sys.stderr, flush=True)
            try:
                _write(loaded, [input()], settings, args, output)
            except EOFError:
                return 0
            except ModelError as error:
                console.tell(f"Error: {error}")


def _summary(sample: "Sample") -> str:
    return (
        f"[seed {sample.seed}; {len(sample.ids)} tokens at {sample.tokens_per_second:.0f}/s; "
        f"stopped: {_REASONS[sample.finish_reason]} ({sample.finish_reason})]"
    )


def _write(
    loaded: "Model",
    prompts: list[str],
    settings: Settings,
    args: argparse.Namespace,
    output: IO[str] | None,
) -> bool:
    """False if it was interrupted. A failed sample is raised once the others have finished."""
    failures: dict[int, Exception] = {}
    total, finished, begun = len(prompts) * settings.num_samples, 0, -1
    shown = output is None or args.echo
    # On one terminal, a bar and streamed text would write over each other.
    bar = total > 1 and not (shown and sys.stdout.isatty())

    def count() -> None:
        nonlocal finished
        finished += 1
        if bar:
            report.progress("Samples", finished, total)

    def emit(text: str) -> None:
        if shown:
            console.show(text)
        if output:
            output.write(text)
            output.flush()

    if bar:
        report.progress("Samples", 0, total)
    with gentle_interrupt() as interrupted:
        updates = loaded.run(loaded.requests(prompts, settings), interrupted.is_set)
        for update in files.in_order(updates, count):
            sample = update.sample
            if update.error:
                failures[update.index + 1] = update.error
                if update.index != begun:
                    continue
            if not args.json:
                if update.index != begun:
                    emit(
                        files.SEPARATOR * (begun >= 0)
                        + prompts[update.index // settings.num_samples]
                    )
                    begun = update.index
                emit(update.text + ("\n" if update.ends else ""))
            if sample and args.json:
                old = {"length": len(sample.ids), "finished": sample.finish_reason == "eos"}
                emit(files.as_json(sample, **(old if args.genfile else {})))
            elif sample:
                console.tell(_summary(sample))
    if output:
        console.tell(f"Wrote {finished} of {total} samples to {args.output_file}.")
    if failures:
        if total > 1:
            numbers = ", ".join(map(str, list(failures)[:20])) + (
                ", ..." if len(failures) > 20 else ""
            )
            console.tell(f"{len(failures)} of {total} samples failed: number {numbers}.")
        raise next(iter(failures.values()))
    return not interrupted.is_set()
