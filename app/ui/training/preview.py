"""What training would read from the sources, as far as a few seconds allow."""

import math
import time
from typing import Any

from app.ui.training.sources import Files
from model import ModelError, report
from model.files.faults import file_faults
from model.readers.content import parts_of
from model.readers.formats import Format
from model.readers.tables.columns import UnclearColumn
from model.training.data import summary
from model.training.data.excerpts import Excerpts
from model.training.data.selection import Selection
from model.training.options import Options
from model.training.stopping import Stopped, stop_check
from mpu_compat.messages import Message

_SECONDS, _FILES_SHOWN, _SPEAKERS_SHOWN = 5, 10, 200
_FEWEST_CHARACTERS = 200


def _too_little(characters: int) -> Message:
    return Message(
        "There is too little to train on: {:character|characters}. Give at least {}. To change "
        "how a model writes, and to measure that, it takes 2,000 words or more.",
        characters,
        _FEWEST_CHARACTERS,
    )


def check_is_enough(options: Options) -> None:
    """Reads only as far as it must. Any other fault of the data is the run's to report."""
    characters = 0
    with report.held_back(), file_faults(), Selection(options) as selection:
        selection.find_speaker()
        selection.start_again()
        for item in selection.training:
            if item[0].format == Format.TOKEN_IDS:
                return
            for part in (part for one in selection.documents(item) for part in parts_of(one)):
                if (characters := characters + len(part.strip())) >= _FEWEST_CHARACTERS:
                    return
    raise ModelError(_too_little(characters))


def preview(options: Options, files: Files) -> dict[str, Any]:
    """A fault is returned with what is needed to mend it, such as a table's columns."""
    found: dict[str, Any] = {"files": [], "speakers": [], "columns": [], "notices": [], "error": ""}
    deadline = math.inf
    check_time = stop_check(lambda: time.monotonic() > deadline)
    try:
        with (
            report.held_back() as notices,
            file_faults(),
            Selection(options, None, check_time) as selection,
        ):
            try:
                selection.find_speaker(is_needed=False)
            finally:
                found["speakers"] = selection.reader.speakers.totals.most_common(_SPEAKERS_SHOWN)
            found["speaker"], deadline = selection.reader.speaker, time.monotonic() + _SECONDS
            selection.start_again()
            try:
                _read(selection, found["files"])
            except Stopped:
                notices.append(
                    Message("There is more. This shows only what was read in a few seconds.")
                )
            else:
                characters = sum(account.characters for account in selection.accounts)
                if selection.accounts and characters < _FEWEST_CHARACTERS:
                    found["error"] = _too_little(characters)
            found["notices"] = [
                *map(files.as_the_user_knows, [*summary.short_form(selection), *notices])
            ]
    except ModelError as error:
        found["error"] = files.as_the_user_knows(str(error))
        found["columns"] = error.names if isinstance(error, UnclearColumn) else []
    for file in found["files"]:
        file["name"] = files.as_the_user_knows(file["name"])
    return found


def _read(selection: Selection, shown: list[dict[str, Any]]) -> None:
    for item in (*selection.training, *selection.held_out):
        if item[0].format == Format.TOKEN_IDS:
            continue
        excerpts = Excerpts()
        try:
            for document in selection.documents(item):
                for _ in excerpts.watching(document):
                    pass
        finally:
            if excerpts.kept and len(shown) < _FILES_SHOWN:
                shown.append({"name": item[0].source.name, "excerpts": excerpts.shown()})
