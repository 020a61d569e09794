"""Whether a run begins or goes on, and with which options."""

from pathlib import Path
from typing import Any

from .. import report
from ..checkpoints.locate import Source
from ..errors import ModelError, SettingError
from ..paths import lasting_name
from .journal import read_events
from .options import Options, flag, parse_options
from .run_folder import Record, RunFolder

# They decide what the samples or the trained weights are.
_FIXED = """
    held_out line_by_line text_column encoding special_tokens method lora_rank lora_alpha
    batch_size block_size seed from_scratch layers width inner_width kernel_sizes vocab_size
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
    """The run to go on with, if any, under its own options with the given ones over them."""
    record = folder.record()
    has_saves = record is not None and bool(record.result or folder.checkpoints())
    if not resume:
        if has_saves and not overwrite:
            raise ModelError(
                f"{folder.path} holds an earlier run. Add --resume to go on with it, or "
                "--overwrite to replace it, or give another --output."
            )
        return None
    if record is None or not (has_saves or folder.data.is_dir()):
        if not given.data:
            raise ModelError(
                f"There is no run to resume in {folder.path}. Give --data to begin one."
            )
        report.notice(f"There is no run to resume in {folder.path}, so one begins.")
        return None
    was_saved = any(event.get("event") == "save" for event in read_events(folder.path))
    if not folder.data.is_dir() or (was_saved and not folder.checkpoints()):
        raise ModelError(
            f"{folder.path} lacks its checkpoints or its hidden folder .solotron, so the run "
            "cannot go on. Copy them too, or begin a new run with this one as --model."
        )
    # The run's own result, given as --model, stands for the run.
    inside = [n for n in _NAMES if (v := getattr(given, n)) and Path(v).is_relative_to(folder.path)]
    changes = given.model_dump(include=given.model_fields_set - {*inside})
    record.options = _merged(record.options, changes)
    return record


def check_source_is_outside(folder: RunFolder, source: Source) -> None:
    """A new run replaces what its folder holds."""
    for part in filter(None, (source, source.adapter)):
        if part.folder.resolve().is_relative_to(folder.path.resolve()):
            raise ModelError(
                f"The model needs {part.folder}, which lies in {folder.path}. "
                "Give another --output."
            )


def _merged(stored: Options, changes: dict[str, Any]) -> Options:
    if changes.get("method") == "auto":
        del changes["method"]
    for name in changes.keys() & _FIXED:
        if changes[name] != getattr(stored, name):
            raise SettingError(
                f"This run began with {flag(name)} {getattr(stored, name)!r}, which cannot change. "
                "Leave it out, or give another --output.",
                name,
            )
    lengths = (
        {"epochs": None, "max_steps": None} if changes.keys() & {"epochs", "max_steps"} else {}
    )
    return parse_options(stored.model_dump() | lengths | changes)
