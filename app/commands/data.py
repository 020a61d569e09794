"""The `data` command, which shows what training would read. It needs no model and no torch."""

import argparse
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from app import console
from app.commands.flags import READING
from model import ModelError
from model.files.faults import file_faults
from model.files.whole_files import json_line, put_in_place, temporary_path
from model.readers.content import Account, Conversation, Document
from model.readers.formats import Format
from model.training.data import summary
from model.training.data.excerpts import Excerpts, with_ellipsis
from model.training.data.selection import Selection
from model.training.options import parse_options

_FILES_WITH_SAMPLES = 10


@contextmanager
def _writing(path: Path | None, overwrite: bool) -> Iterator[TextIO | None]:
    """The file appears whole or not at all."""
    if path is None:
        yield None
        return
    if path.suffix.lower() != ".jsonl":
        raise ModelError(f"--output is written as JSON lines. Name it {path.stem}.jsonl.")
    if path.exists() and not overwrite:
        raise ModelError(f"{path} already exists. Give another --output, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = temporary_path(path)
    try:
        with fresh.open("w", encoding="utf-8", newline="\n") as file:
            yield file
        put_in_place(fresh, path)
    finally:
        fresh.unlink(missing_ok=True)


def _take(document: Document, samples: Excerpts, file: TextIO | None) -> None:
    is_first = True
    for part in samples.watching(document):  # a text may be larger than memory
        if file:
            file.write('{"text": "' * is_first + json_line(part)[1:-2])
        is_first = False
    if file and isinstance(document, Conversation):
        file.write(json_line({"messages": document.as_messages()}))
    elif file and not is_first:
        file.write('"}\n')


def _describe(account: Account, samples: list[str], is_held_out: bool) -> str:
    kind = ", ".join(filter(None, (account.format, account.encoding, "held out" * is_held_out)))
    lines = [f"{account.name} ({kind}): {summary.amount([account])}"]
    if account.left_out:
        lines.append(f"  Left out: {summary.counts(account.left_out)}")
    lines += [f"  Note: {note}" for note in account.notes]
    for sample in samples:
        lines += ["", textwrap.indent(with_ellipsis(sample), "  | ", lambda line: True)]
    return "\n".join(lines) + "\n\n"


def _in_all(selection: Selection) -> str:
    finder, speakers = selection.finder, selection.reader.speakers
    lines = [
        f"Left out, as {reason}: {', '.join(names[:20])}{', …' * (len(names) > 20)}"
        for reason, names in finder.left_out.items()
    ]
    lines += [f"Left out: {refusal}" for refusal in finder.refusals]
    if speakers.totals:
        lines.append(f"Speakers, with their numbers of messages: {speakers.listed(50)}")
        if speaker := selection.reader.speaker:
            lines.append(f"The model will learn to write like {speaker}.")
        else:
            lines.append("To train, say with --speaker whom the model should learn to write like.")
    lines.append(f"In all: {summary.amount(selection.accounts)}")
    return "\n".join(lines) + "\n"


def _as_json(selection: Selection, files: list[dict[str, Any]]) -> dict[str, Any]:
    finder, reader = selection.finder, selection.reader
    return {
        "files": files,
        "left_out": finder.left_out,
        "refused": finder.refusals,
        "speakers": dict(reader.speakers.totals),
        "speaker": reader.speaker,
        "version": 1,
    }


def run(args: argparse.Namespace) -> int:
    options = parse_options({name: getattr(args, name) for name in ("data", *READING)})
    output = args.output and Path(os.path.abspath(args.output))
    files: list[dict[str, Any]] = []
    with file_faults(), Selection(options, output) as selection:
        if any(output == one.source.path for one in selection.files):
            raise ModelError(f"{args.output} is one of the files to read. Give another --output.")
        with _writing(output, args.overwrite) as file:
            selection.find_speaker(is_needed=file is not None)
            selection.start_again()
            for item in (*selection.training, *selection.held_out):
                samples, known = Excerpts(), len(selection.accounts)
                if item[0].format == Format.TOKEN_IDS:
                    selection.finder.leave_out(item[0].source.name, "token ids, not text")
                    continue
                for document in selection.documents(item):
                    _take(document, samples, file)
                for account in selection.accounts[known:]:
                    shown = samples.kept if known < _FILES_WITH_SAMPLES else []
                    files.append(
                        vars(account) | {"held_out": item[0].is_validation, "samples": shown}
                    )
    if args.json:
        console.show(json_line(_as_json(selection, files)))
    else:
        for account, about in zip(selection.accounts, files):
            console.show(_describe(account, about["samples"], about["held_out"]))
        console.show(_in_all(selection))
    if not any(account.characters for account in selection.accounts):
        raise ModelError("These files contain no text to train on. Give others.")
    if output:
        console.tell(f"Wrote {args.output}.")
        if rows := sum(one["texts"] + one["conversations"] for one in files if one["held_out"]):
            console.tell(
                f"The validation split is at its end (rows: {rows}). To hold it out again, move it "
                "into a file of its own, and give that as --eval-data."
            )
    return 0
