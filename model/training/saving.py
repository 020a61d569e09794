"""A run's checkpoints and its result, written and read back."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from mpu_compat.files.containers import open_container
from mpu_compat.files.stored import Region

from .. import report
from ..backends import is_out_of_memory
from ..checkpoints import hub
from ..checkpoints.bases import OWN_BASE
from ..checkpoints.choosing import WEIGHT_FILES
from ..checkpoints.options import count
from ..checkpoints.record import Weight
from ..errors import ModelError
from ..loading.assemble import Opened
from ..loading.export import write_config
from ..whole_files import save_json
from .learner import Learner
from .optimiser import Optimiser
from .origin import Origin, save_tokenizer
from .progress import Progress
from .results import write_safetensors
from .run_folder import Record, Result, RunFolder, read_versioned

_STATE, _PROGRESS = "optimizer.safetensors", "progress.json"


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
        self._base: str | None = None
        if learner.writes_adapter and origin.opened and not (folder.path / OWN_BASE).is_dir():
            self._base = _name_for_peft(origin.opened, record.options.model or "")

    @property
    def latest(self) -> int | None:
        return max(self.folder.checkpoints(), default=None)

    def restore(self) -> Progress:
        if self.latest is None:
            return Progress()
        saved = self.folder.checkpoints()[self.latest]
        progress = read_versioned(saved / _PROGRESS, Progress)
        tensors = open_container(Region.whole(saved / _STATE)).value
        self._optimiser.restore({name: Weight.of(tensor) for name, tensor in tensors.items()})
        return progress

    def save_checkpoint(self, progress: Progress) -> Path:
        def write(folder: Path) -> None:
            self._write_model(folder)
            write_safetensors(folder / _STATE, self._optimiser.state())
            save_json(folder / _PROGRESS, progress.model_dump())

        with self._writing():
            saved = self.folder.add_folder(f"checkpoint-{progress.step}", write)
        steps = self.folder.checkpoints()
        measured = [(e.eval_loss, e.step) for e in progress.evaluations if e.step in steps]
        self.folder.prune(self.record.options.keep_checkpoints, min(measured, default=(0, None))[1])
        return saved

    def save_result(self, result: Result) -> None:
        with self._writing():
            self.folder.replace_result(self.record, result, self._write_model)

    def _write_model(self, folder: Path) -> None:
        self._learner.write(folder, self._base or str(self.folder.path / OWN_BASE))
        for file in (self.folder.data / "tokenizer").iterdir():
            shutil.copyfile(file, folder / file.name)

    def _write_base(self, folder: Path) -> None:
        opened = self._origin.opened
        assert opened
        settings, weights = opened.checkpoint.standard_form(opened.checkpoint)
        save_tokenizer(opened.vocabulary, opened.checkpoint.config.vocab, folder)
        write_config(settings, opened.vocabulary.tokenizer, None, folder)
        write_safetensors(folder / "model.safetensors", weights)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Writers report a full disk in several ways."""
        needs_base = self._learner.writes_adapter and not self._base
        try:
            with report.held_back():
                if needs_base and not (self.folder.path / OWN_BASE).is_dir():
                    self.folder.add_folder(OWN_BASE, self._write_base)
                yield
        except (SafetensorError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(errno.EIO, getattr(cause, "strerror", str(cause))) from None


def _name_for_peft(opened: Opened, given: str) -> str | None:
    """The source's name, if transformers loads just these weights from it, and they will last."""
    source, checkpoint = opened.source, opened.checkpoint
    files = [name for name in WEIGHT_FILES if (source.folder / name).is_file()]
    if (
        not checkpoint.layout.startswith("Hugging Face")
        or "model_type" not in source.settings
        or not (files and source.stages[0][0].path.name.startswith(files[0].partition(".")[0]))
        or source.adapter
        or source.archive
        or count(source.settings, "n_head") not in (0, checkpoint.config.heads)
        or any((folder / "finetune.json").is_file() for folder in source.nearby()[:2])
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
            f"The run's saves need about {need / 2**30:.1f} GiB, and the disk of {folder} has "
            f"{free / 2**30:.1f} GiB free. Make room, or give another --output, fewer "
            "--keep-checkpoints or --method lora."
        )
