"""Saves and restores a run's checkpoints and its result."""

import errno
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
from ...checkpoints import identity, state
from ...checkpoints.record import Weight
from ...checkpoints.writing import write_safetensors
from ...errors import ModelError
from ...files import whole_files
from ...files.whole_files import save_json
from ...loading.export import write_config
from ..learners import results
from ..learners.learner import Base, Learner
from ..learners.origin import Origin, save_tokenizer
from ..steps.optimiser import Optimiser
from ..storage.progress import Progress
from ..storage.records import Record, read_versioned
from ..storage.run_folder import PROGRESS, STATE, RunFolder, held_path
from ..storage.staging import Result
from ..storage.written import files_below
from . import lora_base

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
        self._copies_base = lora_base.needs_a_copy(origin, learner, record.options)
        if learner.writes_adapter and (opened := origin.opened):
            name = None if folder.base() else lora_base.name_of(opened, record.options)
            weights = opened.checkpoint.standard_form(opened.checkpoint)[1]
            own_base = str(folder.path / self._base_folder)
            self._base = Base(name or own_base, identity.base_fingerprint(weights))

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
                    "Another program, such as OneDrive or a virus scanner, has locked {}. "
                    "Training continues, and tries again at the next save.",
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
                    "Another program still has a lock on {}, so the latest save waits in {}. "
                    "Close that program, and run again with --resume to put the save in place.",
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
