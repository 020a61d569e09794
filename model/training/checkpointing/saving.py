"""Saves and restores a run's checkpoints and its result."""

import errno
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from mpu_compat.files.containers import open_container
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ... import report
from ...backends import is_out_of_memory
from ...checkpoints import hub, identity, ollama_store, state
from ...checkpoints.choosing import WEIGHT_FILES
from ...checkpoints.locate import Source
from ...checkpoints.options import count
from ...checkpoints.record import Weight
from ...errors import ModelError
from ...files import whole_files
from ...files.whole_files import save_json
from ...loading.assemble import Opened
from ...loading.export import write_config
from ..learners import results
from ..learners.learner import Base, Learner
from ..learners.origin import Origin, save_tokenizer
from ..learners.results import write_safetensors
from ..steps.optimiser import Optimiser
from ..storage.progress import Progress
from ..storage.records import Record, read_versioned
from ..storage.run_folder import PROGRESS, STATE, RunFolder, held_path
from ..storage.staging import Result
from ..storage.written import files_below

_MODEL_FILES = ("adapter_model.safetensors", "model.safetensors", "rwkv.pth", "model.pt")


class Saver:
    def __init__(
        self,
        folder: RunFolder,
        record: Record,
        origin: Origin,
        learner: Learner,
        optimiser: Optimiser,
    ) -> None:
        self.folder, self.record = folder, record
        self._origin, self._learner, self._optimiser = origin, learner, optimiser
        self._told_of_held_file = False
        self._base, self._base_folder = Base("", {}), folder.name_for_base()
        opened, is_lora = origin.opened, record.options.method == "lora"
        self._copies_base = bool(is_lora and opened and _is_a_run(opened.source))
        if learner.writes_adapter and opened:
            # At a strength of 0, the model that was named is an adapter, and not these weights.
            given = record.options.model if record.options.adapter_strength else None
            naming = _name_of_gguf if opened.source.is_gguf else _name_for_peft
            name = None if folder.base() else naming(opened, given or "")
            weights = opened.checkpoint.standard_form(opened.checkpoint)[1]
            own_base = str(folder.path / self._base_folder)
            self._base = Base(name or own_base, identity.base_fingerprint(weights))
            self._copies_base = not name

    @property
    def latest(self) -> int | None:
        return max(self.folder.checkpoints(), default=None)

    @property
    def best(self) -> Result | None:
        """The best result so far, including one that is staged but not yet in place."""
        waiting = (save.result for save in self.folder.staging.saves if save.result)
        return next(waiting, self.record.result)

    def restore(self) -> Progress:
        if self.latest is None:
            return Progress()
        saved = self.folder.checkpoints()[self.latest]
        progress = read_versioned(saved / PROGRESS, Progress)
        tensors = open_container(Region.whole(saved / STATE)).value
        self._optimiser.restore({name: Weight.of(tensor) for name, tensor in tensors.items()})
        return progress

    def save_checkpoint(self, progress: Progress) -> None:
        def write(folder: Path) -> None:
            self._write_model(folder)
            write_safetensors(folder / STATE, self._optimiser.state())
            save_json(folder / PROGRESS, progress.model_dump())

        with writing():
            self.folder.staging.write(f"checkpoint-{progress.step}", write)
        held = self.folder.deliver(self.record)
        steps = self.folder.checkpoints()
        measured = [(e.eval_loss, e.step) for e in progress.evaluations if e.step in steps]
        best = min(measured, default=(0, None))[1]
        self._tell_of([*held, *self.folder.prune(self.record.options.keep_checkpoints, best)])

    def save_result(self, result: Result) -> None:
        with writing():
            self.folder.staging.write("result", self._write_model, result)
        self._tell_of(self.folder.deliver(self.record))

    def _tell_of(self, held: Sequence[OSError]) -> None:
        if held and not self._told_of_held_file:
            self._told_of_held_file = True
            report.notice(
                Message(
                    "Another program, such as OneDrive or a virus scanner, holds {}. Training "
                    "goes on, and tries again at the next save.",
                    held_path(held),
                )
            )

    def finish(self) -> None:
        """Retries the staged saves for a while, and reports any that a locked file still blocks."""
        deadline = time.monotonic() + whole_files.LAST_WAIT_SECONDS
        while (held := self.folder.deliver(self.record)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if held:
            kept = self.folder.staging.path_of(self.folder.staging.saves[0])
            report.notice(
                Message(
                    "Another program still holds {}, so the latest save waits in {}. Close "
                    "that program, and go on with --resume to put the save in place.",
                    held_path(held),
                    kept,
                )
            )

    def keep_base(self) -> None:
        """Copies a LoRA's base into the run's folder, unless it is there or is not needed."""
        waiting = (save.name for save in self.folder.staging.saves)
        if self._copies_base and not self.folder.base() and self._base_folder not in waiting:
            with writing():
                self.folder.staging.write(self._base_folder, self._write_base)
            self._tell_of(self.folder.deliver(self.record))

    def reproduces_latest(self) -> bool:
        """Restores the latest checkpoint, and returns whether that reproduces its saved model."""
        if self.latest is None:
            return True
        try:
            self.restore()
        except ModelError:
            return False
        (folder := self.folder.new_data / "trial").mkdir(parents=True)
        try:
            with writing():
                self._write_model(folder)
            return _weights_in(folder) == _weights_in(self.folder.checkpoints()[self.latest])
        finally:
            shutil.rmtree(self.folder.new_data, ignore_errors=True)

    def _write_model(self, folder: Path) -> None:
        write_model(folder, self._learner, self._base, self.folder.data / "tokenizer")

    def _write_base(self, folder: Path) -> None:
        opened = self._origin.opened
        assert opened
        checkpoint, tokenizer = opened.checkpoint, opened.vocabulary.tokenizer
        save_tokenizer(opened.vocabulary, checkpoint.config.vocab, folder, opened)
        if self._learner.writes_adapter:
            settings, weights = checkpoint.standard_form(checkpoint)
            write_config(settings, tokenizer, None, folder)
            write_safetensors(folder / "model.safetensors", weights)
        else:
            results.write_model(folder, replace(self._origin, tokenizer=tokenizer), checkpoint)


def write_model(folder: Path, learner: Learner, base: Base, tokenizer: Path) -> None:
    learner.write(folder, base)
    for file in files_below(tokenizer):
        (place := folder / file.relative_to(tokenizer)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, place)


@contextmanager
def writing() -> Iterator[None]:
    """Suppresses notices, and turns the errors that writers raise for a full disk into OSError."""
    try:
        with report.held_back():
            yield
    except (SafetensorError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(errno.EIO, getattr(cause, "strerror", str(cause))) from None


def _weights_in(folder: Path) -> dict[str, str]:
    """Returns a checksum for each weight of the model that a run saved in `folder`."""
    files = (file for name in _MODEL_FILES if (file := folder / name).is_file())
    found = (state.tensors_in(open_container(Region.whole(file)).value) for file in files)
    return {name: identity.checksum(w.read()) for part in found for name, w in part.items()}


def _is_a_run(source: Source) -> bool:
    """Returns whether `source` is the output of a training run, and so may change on resuming."""
    parts = filter(None, (source, source.adapter))
    return any((f / "finetune.json").is_file() for part in parts for f in part.nearby()[:2])


def _name_of_gguf(opened: Opened, given: str) -> str | None:
    """Returns a name by which we can load a GGUF base. A copy for peft would be far larger."""
    source = opened.source
    file = source.stages[0][0].path
    if source.adapter or source.archive or _is_a_run(source):
        return None
    if given.startswith(ollama_store.PREFIX):
        return given
    snapshot = next((folder for folder in file.parents if folder.parent.name == "snapshots"), None)
    reference = None if os.path.exists(given) else hub.parse_id(given)
    if snapshot and reference and not reference.revision:
        return f"{reference.repository}/{file.relative_to(snapshot).as_posix()}"
    return str(file)


def _name_for_peft(opened: Opened, given: str) -> str | None:
    """Returns a name by which peft can load the base model, or None if there is none.

    transformers must load exactly these weights from it, and they must not be liable to change.
    """
    source, checkpoint = opened.source, opened.checkpoint
    files = [name for name in WEIGHT_FILES if (source.folder / name).is_file()]
    if (
        not checkpoint.layout.startswith("Hugging Face")
        or "model_type" not in source.settings
        or not (files and source.stages[0][0].path.name.startswith(files[0].partition(".")[0]))
        or source.adapter
        or source.archive
        or count(source.settings, "n_head") not in (0, checkpoint.config.heads)
        or _is_a_run(source)
    ):
        return None
    stored = {name for file in opened.files[0] for name in file.value}
    wanted = checkpoint.standard_form(checkpoint)[1]
    if not all(name in stored or name.partition(".")[2] in stored for name in wanted):
        return None
    on_hub = not os.path.exists(given) and hub.parse_id(given) and given.count("/") < 2
    at_its_top = source.folder.parent.name == "snapshots"
    return given if on_hub and at_its_top and "@" not in given else str(source.folder)


def check_disk(folder: Path, need: int) -> None:
    if (free := shutil.disk_usage(folder).free) < need:
        raise ModelError(
            Message(
                "The run's saves need about {:.1f} GiB, and the disk of {} has {:.1f} GiB "
                "free. Make room, or give another --output, fewer --keep-checkpoints or "
                "--method lora.",
                need / 2**30,
                folder,
                free / 2**30,
            )
        )
