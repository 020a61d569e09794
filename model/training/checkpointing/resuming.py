"""Decides whether a run starts afresh or resumes, and with which options."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpu_compat.messages import Message

from ... import report
from ...checkpoints.locate import Source
from ...errors import ModelError, SettingError, some
from ...files.paths import lasting_name
from ..options import Options, flag, parse_options
from ..storage.journal import read_events
from ..storage.records import Record
from ..storage.run_folder import RunFolder, held_path

# These options determine the samples or the trained weights, so a resumed run cannot change them.
_FIXED = """
    held_out line_by_line text_column encoding speaker as_is special_tokens method lora_rank
    lora_alpha batch_size block_size seed from_scratch layers width inner_width kernel_sizes
    vocab_size train_on replay adapter_strength
""".split()  # noqa: SIM905
_NAMES = ("model", "base", "tokenizer")


def with_whole_paths(options: Options) -> Options:
    changed: dict[str, Any] = {}
    for name in _NAMES:
        if (value := getattr(options, name)) is not None:
            changed[name] = lasting_name(value)
    for name in ("data", "eval_data"):
        if values := getattr(options, name):
            changed[name] = tuple(map(lasting_name, values))
    return options.model_copy(update=changed)


def earlier_run(folder: RunFolder, given: Options, resume: bool, overwrite: bool) -> Record | None:
    """Returns the record of the run to resume, or None if a new run should start.

    The options in `given` override the record's stored ones.
    """
    record = folder.record()
    if record and (resume or not overwrite) and (held := folder.deliver(record)):
        raise ModelError(
            Message(
                "A save of this run still waits for {}. Close any program that has it open, "
                "or check its permissions.",
                held_path(held),
            )
        )
    has_saves = record is not None and bool(record.result or folder.checkpoints())
    if not resume:
        if has_saves and not overwrite:
            raise ModelError(
                Message(
                    "{} contains an earlier run. Add --resume to continue it, or --overwrite to "
                    "replace it, or give another --output.",
                    folder.path,
                )
            )
        return None
    if record is None or not (has_saves or folder.data.is_dir()):
        if not given.data:
            raise ModelError(
                Message("There is no run to resume in {}. Give --data to begin one.", folder.path)
            )
        report.notice(Message("There is no run to resume in {}, so one begins.", folder.path))
        return None
    was_saved = any(event.get("event") == "save" for event in read_events(folder.path))
    if not folder.data.is_dir() or (was_saved and not folder.checkpoints()):
        raise ModelError(
            Message(
                "{} lacks its checkpoints or its hidden folder .solotron, so the run cannot be "
                "resumed. Copy them too, or begin a new run with this one as --model.",
                folder.path,
            )
        )
    _mend_result(folder, record)
    # Paths inside the run's folder, such as its result given as --model, do not count as changes.
    inside = [n for n in _NAMES if (v := getattr(given, n)) and Path(v).is_relative_to(folder.path)]
    changes = given.model_dump(include=given.model_fields_set - {*inside})
    if "special_tokens" in changes:
        changes["special_tokens"] = (*changes["special_tokens"], *record.chat_tokens)
    record.options = _merged(record.options, changes)
    return record


def _mend_result(folder: RunFolder, record: Record) -> None:
    """Restores missing result files from the checkpoint of the same step.

    If that is not possible, the result is forgotten, so that a later save writes a new one.
    """
    missing = [name for name in record.result_files if not (folder.path / name).is_file()]
    if not (record.result and missing):
        return
    report.notice(
        Message("The result in {} lacks {}, so it is written again.", folder.path, some(missing))
    )
    result, record.result = record.result, None
    if checkpoint := folder.checkpoints().get(result.step):

        def copy(target: Path) -> None:
            for file in folder.written.files_in(checkpoint):
                if (name := file.relative_to(checkpoint).as_posix()) in missing:
                    (target / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, target / name)

        with suppress(FileNotFoundError):
            folder.staging.write("result", copy, result)
            folder.deliver(record)


def names_another_source(folder: RunFolder, given: Options) -> bool:
    record = folder.record()
    if record is None or given.model in (None, record.options.model):
        return False
    return not Path(given.model or "").is_relative_to(folder.path)


def check_source_is_outside(folder: RunFolder, source: Source) -> None:
    """Refuses a source model inside the output folder, whose contents a new run replaces."""
    for part in filter(None, (source, source.adapter)):
        if part.folder.resolve().is_relative_to(folder.path.resolve()):
            raise ModelError(
                Message(
                    "The model needs {}, which lies in {}. Give another --output.",
                    part.folder,
                    folder.path,
                )
            )


def _merged(stored: Options, changes: dict[str, Any]) -> Options:
    if changes.get("method") == "auto":
        del changes["method"]
    for name in changes.keys() & _FIXED:
        if changes[name] != (before := getattr(stored, name)):
            raise SettingError(
                Message(
                    "{} cannot be changed when a run is resumed, and this run began with {}. "
                    "Leave it out, or give another --output.",
                    flag(name),
                    Message("the default") if before in (None, ()) else repr(before),
                ),
                name,
            )
    lengths = (
        {"epochs": None, "max_steps": None} if changes.keys() & {"epochs", "max_steps"} else {}
    )
    return parse_options(stored.model_dump() | lengths | changes)
