"""A run's output folder. Saves are atomic, so a crash leaves the last good one.

finetune.json      the options, and which step the result is from
log.jsonl
report.json        and README.md, the model card
the result         the best model so far, with its tokenizer
checkpoint-STEP/   the same files, and what it takes to go on from that step
base/              a LoRA's base, if peft could not load the source or it may not last
.solotron/         the tokenised texts, the list of the run's files, and saves that wait

The user's own files may lie anywhere among these.
"""

import filecmp
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mpu_compat.messages import Message

from ... import report
from ...checkpoints.bases import OWN_BASE, OWN_BASE_NAME
from ...checkpoints.options import read_json
from ...errors import ModelError
from ...files import run_names, whole_files
from ...files.paths import free_name
from ...files.whole_files import put_in_place, retry_while_held, save_json, temporary_path
from . import journal
from .records import Record, read_versioned
from .staging import Save, Staging, Waiting
from .written import Listed, Written, files_below

STATE, PROGRESS = "optimizer.safetensors", "progress.json"  # only a checkpoint has these
WEIGHTS = (".safetensors", ".pth", ".pt")
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._hidden = path, path / run_names.HIDDEN
        self.data = self._hidden / "data"
        self.new_data = self._hidden / "new data"  # holds a new run's data until the run has begun
        self.staging = Staging(self._hidden)
        self._record = path / run_names.RECORD
        self._new_record = self.new_data / self._record.name  # commits a new run's start

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder for one run. If no run starts, it removes whatever it created."""
        existed = self.path.exists()
        if existed and not self._record.is_file() and not self._is_empty():
            raise ModelError(
                Message(
                    "{} already exists and is not a Solotron training folder, so it will not be "
                    "overwritten. Give a new folder as --output.",
                    self.path,
                )
            )
        self._hidden.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / run_names.LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ModelError(
                Message("Another run is using {}. Wait for it, or stop it.", self.path)
            ) from None
        try:
            self._find_waiting_saves()
            if self._new_record.is_file():
                self._replace_earlier_run()
            self._tidy()
            try:
                yield
            finally:
                self._tidy()
        finally:
            lock.release()
            if not self._record.is_file():
                shutil.rmtree(self._hidden, ignore_errors=True)
                if not existed:
                    with suppress(OSError):
                        self.path.rmdir()

    def _is_empty(self) -> bool:
        leftovers = {self._hidden.name, temporary_path(self._record).name, "finetune.new"}
        return self.path.is_dir() and {entry.name for entry in self.path.iterdir()} <= leftovers

    def _find_waiting_saves(self) -> None:
        if self.staging.list_file.is_file():
            listed = read_versioned(self.staging.list_file, Waiting).saves
            self.staging.saves = [save for save in listed if self.staging.path_of(save).is_dir()]

    def _tidy(self) -> None:
        self.staging.tidy()
        if not self._new_record.is_file():
            shutil.rmtree(self.new_data, ignore_errors=True)

    def record(self) -> Record | None:
        if not self._record.is_file():
            return None
        return read_versioned(self._record, Record)

    def save_record(self, record: Record) -> None:
        save_json(self._record, record.model_dump(mode="json"))

    @cached_property
    def written(self) -> Written:
        file = self._hidden / "written.json"
        names = read_versioned(file, Listed).files if file.is_file() else self._unlisted_files()
        return Written(self.path, file, names)

    def _unlisted_files(self) -> list[str]:
        """Infers a run's files from its records, if it has no `written.json` (commit 1f76f71)."""
        if not (record := self.record()):
            return []
        in_results = {entry.name for entry in self.path.iterdir()} & set(record.result_files)
        names = [journal.FILE, *in_results]
        for folder in self.path.glob("checkpoint-*"):
            with suppress(ModelError, OSError):
                if folder.name == f"checkpoint-{read_json(folder / PROGRESS).get('step')}":
                    names += (f"{folder.name}/{n}" for n in (*record.result_files, STATE, PROGRESS))
        with suppress(ModelError, OSError):
            base = read_json(self.path / "adapter_config.json").get("base_model_name_or_path")
            converted = "solotron_format" in read_json(self.path / OWN_BASE / "config.json")
            if converted and re.split(r"[/\\]", str(base))[-1] == OWN_BASE:
                in_base = (*record.result_files, "config.json", "model.safetensors")
                names += (f"{OWN_BASE}/{name}" for name in in_base)
        return [name for name in names if ".." not in name and (self.path / name).is_file()]

    def begin(self, record: Record) -> None:
        """Starts a run, replacing any earlier one.

        If interrupted, the next start completes this.
        """
        self.written.add([])  # lists an older run's files now, while its records are intact
        save_json(self._new_record, record.model_dump(mode="json"))
        self._replace_earlier_run()

    def _replace_earlier_run(self) -> None:
        self.staging.saves.clear()
        self.staging.tidy()
        for top in self.written.tops():
            self._remove(top)
        if self.data.is_dir():
            self.staging.discard(self.data)
        self.claim([self.path / journal.FILE])
        self.save_record(read_versioned(self._new_record, Record))
        retry_while_held(
            lambda: put_in_place(self.new_data, self.data), whole_files.LAST_WAIT_SECONDS
        )

    def erase(self) -> None:
        """Removes all that the run has written, and the folder too if nothing else is in it."""
        with self.claimed():
            for top in self.written.tops():
                self._remove(top)
            self._record.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def _checkpoint_folders(self) -> dict[int, Path]:
        found = (_CHECKPOINT.fullmatch(top.name) for top in self.written.tops())
        return dict(sorted((int(name[1]), self.path / name[0]) for name in found if name))

    def checkpoints(self) -> dict[int, Path]:
        """Returns the complete checkpoints by step, in ascending order."""
        folders = self._checkpoint_folders().items()
        return {step: folder for step, folder in folders if (folder / PROGRESS).is_file()}

    def base(self) -> Path | None:
        """Returns the folder of the run's copy of its base model, if the copy is complete."""
        folders = (top for top in self.written.tops() if OWN_BASE_NAME.fullmatch(top.name))
        return next((f for f in folders if all(map(Path.is_file, self.written.files_in(f)))), None)

    def name_for_base(self) -> str:
        """Returns the base copy's folder name: the staged or existing one, or else a free one."""
        waiting = (save.name for save in self.staging.saves if OWN_BASE_NAME.fullmatch(save.name))
        if name := next(waiting, None) or ((base := self.base()) and base.name):
            return name
        return free_name(OWN_BASE, lambda name: (self.path / name).exists(), "{}-{}")

    def deliver(self, record: Record) -> list[PermissionError]:
        """Moves staged saves into place. Returns the errors of those that a locked file blocks."""
        held = []
        try:
            for save in list(self.staging.saves):
                try:
                    self._deliver(save, record)
                except PermissionError as error:
                    held.append(error)
                else:
                    self.staging.saves.remove(save)
        finally:
            self.staging.tidy()
        return held

    def _deliver(self, save: Save, record: Record) -> None:
        """Moves one staged save into place, with the weights after the other model files.

        Only the weights differ between two results, so a crash cannot leave a mix of the two.
        """
        folder = self.staging.path_of(save)
        target = self.path if save.result else self.path / save.name
        files = sorted(files_below(folder), key=lambda f: (f.name == PROGRESS, f.suffix in WEIGHTS))
        places = {file: target / file.relative_to(folder) for file in files}
        self.claim(list(places.values()))
        if not target.exists():
            put_in_place(folder, target)
            return
        if save.result and not record.result_files:
            names = [file.relative_to(folder).as_posix() for file in files]
            self.save_record(record.model_copy(update={"result_files": names}))
            record.result_files = names
        for file, place in places.items():
            if file.suffix in WEIGHTS or not _same_bytes(file, place):
                place.parent.mkdir(exist_ok=True)
                put_in_place(file, place)
        if save.result:
            record.result = save.result
            self.save_record(record)

    def claim(self, places: list[Path]) -> None:
        """Lists files that are about to be written, and moves aside whatever is in their way."""
        for place in places:
            if place.parent.is_file():
                _move_aside(place.parent)
            elif place.exists() and place not in self.written:
                _move_aside(place)
        self.written.add(places)

    def prune(self, latest: int, best: int | None) -> list[OSError]:
        """Deletes old checkpoints except `best`, and returns the errors of any that remain."""
        held, first_kept = [], min(list(self.checkpoints())[-latest:], default=0)
        for step, folder in self._checkpoint_folders().items():
            if step < first_kept and step != best:
                try:
                    self._remove(folder)
                except OSError as error:
                    held.append(error)
        return held

    def _remove(self, top: Path) -> None:
        """Removes the run's own files under `top`, and `top` itself if it holds no others."""
        ours = self.written.files_in(top)
        if top.is_dir() and not top.is_symlink() and ours.issuperset(files_below(top)):
            self.staging.discard(top)
        else:
            for file in sorted(ours, key=lambda file: file.name != PROGRESS):
                if file.is_file():
                    file.unlink()
        self.written.forget(ours)


def _move_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
    path.rename(kept := next(name for name in names if not name.exists()))
    report.notice(
        Message("The run needs the name {}, so the file that had it is now {}.", path, kept.name)
    )


def held_path(errors: Sequence[OSError]) -> str:
    """Returns the path to show for a failed move, preferring the one outside `.solotron`."""
    paths = [str(path) for path in (errors[0].filename2, errors[0].filename) if path]
    return min(paths, key=lambda path: run_names.HIDDEN in Path(path).parts, default="a file")


def _same_bytes(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)
