"""The `generate` command."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import TYPE_CHECKING

from app import console, files
from app.batches import forms, resume
from app.batches.ordering import in_order
from app.batches.prompts import Prompts, read_prompt_file
from app.batches.results import ResultFile, form_for
from app.commands import program
from app.commands.options import settings_of
from app.facts import headline
from model import ModelError, report
from model.machine import windows
from model.machine.interrupts import gentle_interrupt
from model.settings import Settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Sample, Update

_REASONS = {
    "eos": "the model ended the text",
    "stop": "a stop string",
    "length": "the length limit",
    "cancelled": "interrupted",
}


def read_prompts(args: argparse.Namespace) -> Prompts | None:
    """Returns the prompts, or None if they will be typed interactively."""
    if sum(source is not None for source in (args.prompt, args.prompt_file, args.input_file)) > 1:
        raise ModelError("Give only one of --prompt, --prompt-file and --input-file.")
    if args.input_file:
        return read_prompt_file(args.input_file, args.prompt_column, args.encoding)
    if args.prompt_column:
        raise ModelError("--prompt-column names a column of a table. Give that as --input-file.")
    if args.prompt is not None:
        return Prompts([args.prompt])
    if args.prompt_file:
        return Prompts([files.read_file(args.prompt_file, args.encoding).rstrip("\n")])
    if sys.stdin.isatty():
        return None
    if text := files.read_stream(sys.stdin.buffer, "the piped text", args.encoding).rstrip("\n"):
        return Prompts([text])
    raise ModelError(
        'There is no prompt. Give --prompt "some text", or --prompt "" to begin from nothing.'
    )


def _result_file(
    args: argparse.Namespace, prompts: Prompts | None, settings: Settings
) -> ResultFile | None:
    path = args.output_file
    if args.resume and (args.overwrite or not path or not prompts):
        raise ModelError(
            "--resume needs the first run's prompts and --output-file, and no --overwrite."
        )
    if not path:
        return None
    sources = [source for source in (args.prompt_file, args.input_file) if source]
    if path.suffix.lower() in (".xls", ".ods"):
        raise ModelError(f"{path.suffix} files are not written. Give an .xlsx as --output-file.")
    kind = ".jsonl" if args.json and path.suffix.lower() != ".xlsx" else ""
    results = ResultFile(path, prompts or Prompts([]), settings.num_samples, kind)
    results.check_free(args.overwrite or args.resume, sources)
    return results


def run(args: argparse.Namespace, load: Callable[[], "Model"]) -> int:
    settings, prompts = settings_of(args), read_prompts(args)
    results, texts = _result_file(args, prompts, settings), prompts.texts if prompts else []
    loaded = load()
    console.tell(headline(loaded.facts))
    loaded.requests(texts, settings)  # refuses bad prompts before a file is replaced
    start = resume.Resumed(settings)
    if results and prompts and args.resume:
        start = resume.find(results, loaded, prompts, settings)
        console.tell(f"Keeping {sum(map(bool, start.parts))} samples of {results.path}.")

    if prompts:
        batch = _Run(prompts, start, args, results)
        with results.opened(batch.fill_gaps(loaded)) if results else nullcontext():
            return 0 if batch.write(loaded) else 130
    with results.opened() if results else nullcontext():
        console.tell("Type a text to continue. Ctrl-C stops a sample, or quits from here.")
        while True:
            console.tell("")
            try:
                _Run(Prompts([console.typed()]), start, args, results).write(loaded)
            except EOFError:
                return 0
            except ModelError as error:
                console.tell(f"Error: {error}")


def _summary(sample: "Sample", row: int | None) -> str:
    return (
        f"[{f'row {row}; ' if row else ''}seed {sample.seed}; {len(sample.ids)} tokens at "
        f"{sample.tokens_per_second:.0f}/s; "
        f"stopped: {_REASONS[sample.finish_reason]} ({sample.finish_reason})]"
    )


class _Run:
    """Writes the samples of some prompts to the screen or a file, in order."""

    def __init__(
        self,
        prompts: Prompts,
        start: resume.Resumed,
        args: argparse.Namespace,
        results: ResultFile | None,
    ) -> None:
        self._prompts, self._start, self._args, self._results = prompts, start, args, results
        self._each = start.settings.num_samples
        self._total, self._ended = len(prompts.texts) * self._each, len(start.parts)
        self._whole, self._begun = len(start.parts), len(start.parts) - 1
        self._failures: dict[int, Exception] = {}  # by the sample's number, from 1
        on_screen = form_for(".jsonl" if args.json else ".txt", prompts, self._each)
        self._form = results.form if results else on_screen
        self._shown = results is None or args.echo
        # On one terminal, a bar and streamed text would write over each other.
        self._has_bar = self._total > 1 and not (self._shown and sys.stdout.isatty())

    def fill_gaps(self, loaded: "Model") -> str:
        """Generates the samples that the earlier run lacks between others, and returns its text."""
        settings, parts = self._start.settings, list(self._start.parts)
        if gaps := [place for place, part in enumerate(parts) if not part]:
            console.tell(f"Writing the {len(gaps)} that are missing between them.")
            with windows.staying_awake():
                ends = resume.write_again(loaded, self._prompts.texts, settings, gaps)
            for place, update in sorted(ends.items()):
                if update.sample:
                    parts[place] = self._line(place, update.sample)
                elif update.error:
                    self._failures[place + 1] = update.error
                    self._whole -= 1
        return "".join(parts)

    def write(self, loaded: "Model") -> bool:
        """Generates the remaining samples, and returns False if it was interrupted.

        A failed sample's error is raised once the others have finished.
        """
        settings, first, failures = self._start.settings, len(self._start.parts), self._failures
        self._count(0)
        ended_at_once = False
        with gentle_interrupt() as interrupted, windows.staying_awake():
            requests = islice(loaded.requests(self._prompts.texts, settings), first, None)
            for update in in_order(loaded.run(requests, interrupted.is_set), self._count):
                index = first + update.index
                if update.error:
                    failures[index + 1] = update.error
                if not update.error or index == self._begun:
                    self._take(index, update)
                if update.sample and not settings.constraint:
                    ended_at_once |= loaded.should_chat_instead(update.sample)
        if ended_at_once:
            report.notice(
                "This is a chat model, and it ended at once. To ask it something, use "
                f"`{program()} chat`, with --prompt for one question."
            )
        if self._results:
            more = " Add --resume to continue." * (
                interrupted.is_set() and self._whole < self._total
            )
            console.tell(
                f"Wrote {self._whole} of {self._total} samples to {self._results.path}.{more}"
            )
        if failures and self._total > 1:
            numbers = ", ".join(map(str, list(failures)[:20])) + ", ..." * (len(failures) > 20)
            console.tell(f"{len(failures)} of {self._total} samples failed: number {numbers}.")
        if failures:
            raise next(iter(failures.values()))
        return not interrupted.is_set()

    def _count(self, ended: int = 1) -> None:
        self._ended += ended
        if self._has_bar:
            report.progress("Samples", self._ended, self._total)

    def _take(self, index: int, update: "Update") -> None:
        form, sample, number = self._form, update.sample, index // self._each
        carried = self._prompts.carried(number)
        interrupted = not sample or sample.finish_reason == "cancelled"
        self._whole += not interrupted
        if isinstance(form, forms.Text):  # plain text is streamed token by token
            if index != self._begun:
                self._emit(form.opening(self._prompts.texts[number], first=self._begun < 0))
                self._begun = index
            marks = (
                (interrupted, bool(sample and sample.cut_off)) if self._results else (False, False)
            )
            self._emit(update.text + (form.closing(*marks) if update.ends else ""))
            if sample:
                console.tell(_summary(sample, carried.get("row")))
        elif sample:
            self._emit(self._line(index, sample))

    def _line(self, index: int, sample: "Sample") -> str:
        carried = self._prompts.carried(index // self._each)
        old = {"length": len(sample.ids), "finished": sample.finish_reason == "eos"}
        record = forms.record_of(sample, carried | (old if self._args.genfile else {}))
        return self._form.line(record, first=not index)

    def _emit(self, text: str) -> None:
        if self._shown:
            console.show(text)
        if self._results:
            self._results.write(text)
