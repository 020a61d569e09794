"""A run's report on disk: `report.json`, and a model card that quotes none of the user's text."""

import json
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...files.whole_files import save_bytes, save_json
from ..storage.run_folder import RunFolder
from . import words
from .findings import FILE, Report

_CARDS = ("README.md", "model-card.md")  # the second, if the user has a README of their own
_SEAL = b"\n<!-- solotron-card-1 "
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)


def as_json(report: Report) -> dict[str, Any]:
    """Returns the figures, with the verdict and the advice in words."""
    said = {"summary": str(words.headline(report)), "advice": list(words.advice(report))}
    return report.model_dump() | said


def _as_code(name: str) -> str:
    """Returns the last part of a path as Markdown, so that the card names no private folder."""
    shown = name if _HUB_ID.fullmatch(name) else re.split(r"[/\\]", name)[-1]
    return f"`{re.sub(r'[`<>]', '', ' '.join(shown.split()))}`"


def card(report: Report) -> str:
    run, base = report.training, report.base
    front = ["pipeline_tag: text-generation"]
    if run and run.adapter:
        front.append("library_name: peft")
    if base and _HUB_ID.fullmatch(base):
        front.append(f"base_model: {json.dumps(base)}")
    what = "A model trained from scratch"
    if base:
        what = (
            f"A {'LoRA' if run and run.method == 'lora' else 'full'} fine-tune of {_as_code(base)}"
        )
    if run and run.base_strength != 1:
        what += f" at an adapter strength of {run.base_strength:g}"
    if run:
        what += (
            f", made with Solotron on {run.tokens:,} tokens. These are the weights of step "
            f"{run.best_step:,} of {run.steps:,}, at a peak learning rate of {run.learning_rate:g}"
        )
    lines = ["---", *front, "---", "", f"# {_as_code(report.model)}", "", f"{what}.", ""]
    lines += [f"**{words.headline(report)}**", ""]
    lines += [f"- **{label}:** {text}" for label, text in words.findings(report)]
    if report.complete:
        lines += ["", f"More, with samples that quote the training text: `{FILE}`"]
    return "\n".join(lines) + "\n"


def _sealed(contents: bytes) -> bytes:
    """Appends a checksum, by which a card that nobody has edited is known later."""
    return b"%s%s%08x -->\n" % (contents, _SEAL, zlib.crc32(contents))


def _is_unedited(file: Path) -> bool:
    contents = file.read_bytes() if file.is_file() else b""
    return contents == _sealed(contents.rpartition(_SEAL)[0])


def withdraw(folder: RunFolder) -> None:
    """Removes a report that is about to be outdated. A card that was edited becomes the user's."""
    for name in (*_CARDS, FILE):
        if (file := folder.path / name) not in folder.written:
            continue
        with suppress(PermissionError):  # it stays listed, and the next report replaces it
            if name == FILE or _is_unedited(file):
                file.unlink(missing_ok=True)
            folder.written.forget([file])


def save(folder: RunFolder, report: Report) -> None:
    withdraw(folder)
    places = [folder.path / name for name in _CARDS]
    place = next((one for one in places if one in folder.written or not one.exists()), places[-1])
    folder.claim([folder.path / FILE, place])
    save_json(folder.path / FILE, as_json(report))
    save_bytes(place, _sealed(card(report).encode()))
