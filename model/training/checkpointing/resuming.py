"""Decides whether a run starts afresh or resumes, and with which options."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpu_compat.files.containers import open_container
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ... import report
from ...checkpoints import causal, identity, state
from ...checkpoints.locate import Source
from ...checkpoints.record import some
from ...errors import ModelError, SettingError
from ...files.paths import lasting_name
from ...networks.config import GPTConfig
from ..learners.origin import Origin, open_copy, open_origin
from ..options import Options, flag, parse_options
from ..storage.journal import read_events
from ..storage.records import Record
from ..storage.run_folder import STATE, RunFolder, held_path

# These options determine the samples or the trained weights, so a resumed run cannot change them.
_FIXED = """
    held_out line_by_line text_column encoding speaker as_is special_tokens method lora_rank
    lora_alpha batch_size block_size seed from_scratch layers width inner_width kernel_sizes
    vocab_size train_on replay adapter_strength
""".split()  # noqa: SIM905
_NAMES = ("model", "base", "tokenizer")
ANOTHER_MODEL = Message("This is not the model that the run began from. Give that as --model.")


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
                    "{} holds an earlier run. Add --resume to go on with it, or --overwrite "
                    "to replace it, or give another --output.",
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
                "{} lacks its checkpoints or its hidden folder .solotron, so the run cannot "
                "go on. Copy them too, or begin a new run with this one as --model.",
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


def reopen_origin(folder: RunFolder, record: Record, named_anew: bool) -> tuple[Origin, bool]:
    """Returns the model that the run began from, and whether it is the run's own copy of it.

    That copy serves if the source is gone or has changed, unless the user has named a new source.
    """

    tokenizer = folder.data / "tokenizer"

    def as_it_began(origin: Origin) -> Origin:
        if _began_in_transformers(folder, record, origin):
            origin = _in_transformers(origin)
        return origin if record.full_lora else replace(origin, reserved_ids=(), full_lora=False)

    def has_its_weights(origin: Origin) -> bool:
        return not record.weights_digest or (
            identity.digest_of_weights(origin.checkpoint) == record.weights_digest
        )

    try:
        with report.held_back() as notices:
            origin = as_it_began(open_origin(record.options, tokenizer, lambda: iter(())))
        if origin.fingerprint() != record.model_fingerprint or not has_its_weights(origin):
            raise ModelError(ANOTHER_MODEL)
    except ModelError:
        # A checkpoint holds every weight that a full fine-tune trains.
        full, latest = record.options.method == "full", list(folder.checkpoints().values())[-1:]
        copy = next(iter(latest), None) if full else folder.base()
        if named_anew or not copy or record.options.from_scratch:
            raise
        origin = as_it_began(open_copy(copy, record.options, tokenizer))
        if not (full or has_its_weights(origin)):
            raise
        report.notice(
            Message(
                "The model that the run began from has changed or is gone. Going on with its "
                "copy in {}.",
                copy,
            )
        )
        return origin, True
    for notice in notices:
        report.notice(notice)
    return origin, False


def _began_in_transformers(folder: RunFolder, record: Record, origin: Origin) -> bool:
    """Commit 1f76f71 trained most families in transformers, and such a run goes on there.

    Its saved state has transformers' names, and peft's LoRA has other factors than ours.
    """
    if not (isinstance(origin.checkpoint.config, GPTConfig) and origin.checkpoint.text.model_type):
        return False
    for checkpoint in list(folder.checkpoints().values())[-1:]:
        saved = state.tensors_in(open_container(Region.whole(checkpoint / STATE)).value)
        return not any(name.startswith("transformer.layers.") for name in saved)
    return origin.fingerprint() != record.model_fingerprint


def _in_transformers(origin: Origin) -> Origin:
    ours = origin.checkpoint
    theirs = causal.read(*ours.standard_form(ours))
    checkpoint = replace(
        ours, config=theirs.config, weights=theirs.weights, standard_form=theirs.standard_form
    )
    return replace(origin, checkpoint=checkpoint)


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
        if changes[name] != getattr(stored, name):
            raise SettingError(
                Message(
                    "This run began with {} {}, which cannot change. Leave it out, or give "
                    "another --output.",
                    flag(name),
                    repr(getattr(stored, name)),
                ),
                name,
            )
    lengths = (
        {"epochs": None, "max_steps": None} if changes.keys() & {"epochs", "max_steps"} else {}
    )
    return parse_options(stored.model_dump() | lengths | changes)
