"""A run's folder. Whatever appears in it appears whole, so a crash leaves the last good save.

finetune.json      the options, and which step the result is from
log.jsonl
the result         the best model so far, with its tokenizer
checkpoint-STEP/   the same files, and what it takes to go on from that step
base/              an adapter's base, if peft could not load the source
.solotron/         the tokenised texts, and unfinished saves
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from ..checkpoints.options import read_json
from ..errors import ModelError
from ..whole_files import put_in_place, save_json
from .options import Options

FORMAT = 1
Stored = TypeVar("Stored", bound=BaseModel)
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")
_WEIGHTS = (".safetensors", ".pth", ".pt")
_OWN_NAMES = ("log.jsonl", "base", "tensorboard")


class Result(BaseModel):
    step: int
    eval_loss: float | None  # None if it is only the latest


class Record(BaseModel):
    """`finetune.json`."""

    format: int = FORMAT
    options: Options  # with the choices that a resumed run must repeat
    layout: dict[str, Any]  # what memory allowed
    model_fingerprint: str
    data_digest: str
    result: Result | None = None
    result_files: list[str] = []


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._hidden = path, path / ".solotron"
        self.data = self._hidden / "data"
        self.new_data = self._hidden / "new data"  # until the run that it is for has begun
        self._partial = self._hidden / "partial"
        self._record = path / "finetune.json"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """If no run comes of it, nothing is left behind."""
        existed = self.path.exists()
        if existed and not self._record.is_file() and not self._is_empty():
            raise ModelError(
                f"{self.path} exists already, and is no run of Solotron's, so it is never "
                "overwritten. Give a new folder as --output."
            )
        self._hidden.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._hidden / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ModelError(
                f"Another run is using {self.path}. Wait for it, or stop it."
            ) from None
        try:
            self._tidy()
            yield
        finally:
            self._tidy()
            lock.release()
            if not self._record.is_file():
                shutil.rmtree(self._hidden, ignore_errors=True)
                if not existed:
                    with suppress(OSError):
                        self.path.rmdir()

    def _is_empty(self) -> bool:
        leftovers = {self._hidden.name, "finetune.new"}
        return self.path.is_dir() and {entry.name for entry in self.path.iterdir()} <= leftovers

    def _tidy(self) -> None:
        for folder in (self._partial, self.new_data):
            shutil.rmtree(folder, ignore_errors=True)

    def record(self) -> Record | None:
        if not self._record.is_file():
            return None
        return read_versioned(self._record, Record)

    def save_record(self, record: Record) -> None:
        save_json(self._record, record.model_dump(mode="json"))

    def begin(self, record: Record) -> None:
        """In place of any earlier run. Files that no run wrote stay."""
        if old := self.record():
            names = [*(folder.name for folder in self.checkpoints().values()), *_OWN_NAMES]
            for entry in list(self.path.iterdir()):
                if entry.name in (*names, *old.result_files):
                    self._remove(entry)
        self._remove(self.data)
        self.save_record(record)
        put_in_place(self.new_data, self.data)

    def checkpoints(self) -> dict[int, Path]:
        """By step, in order."""
        found = (_CHECKPOINT.fullmatch(entry.name) for entry in self.path.iterdir())
        return dict(sorted((int(name[1]), self.path / name[0]) for name in found if name))

    @contextmanager
    def _unfinished(self) -> Iterator[Path]:
        try:
            self._partial.mkdir()
            yield self._partial
        finally:
            shutil.rmtree(self._partial, ignore_errors=True)

    def add_folder(self, name: str, write: Callable[[Path], None]) -> Path:
        with self._unfinished() as folder:
            write(folder)
            put_in_place(folder, self.path / name)
        return self.path / name

    def replace_result(self, record: Record, result: Result, write: Callable[[Path], None]) -> None:
        """Only the file of weights differs from one step to another, and it comes last."""
        with self._unfinished() as folder:
            write(folder)
            files = sorted(folder.iterdir(), key=lambda file: file.suffix in _WEIGHTS)
            if not record.result_files:
                record.result_files = [file.name for file in files]
                self.save_record(record)
            for file in files:
                put_in_place(file, self.path / file.name)
        record.result = result
        self.save_record(record)

    def prune(self, latest: int, best: int | None) -> None:
        for step, folder in list(self.checkpoints().items())[:-latest]:
            if step != best:
                with suppress(OSError):  # on Windows, someone may be reading it
                    self._remove(folder)

    def _remove(self, entry: Path) -> None:
        if entry.is_dir():  # so that half of it is never taken for a checkpoint
            entry.replace(self._partial)
            shutil.rmtree(self._partial)
        else:
            entry.unlink(missing_ok=True)


def read_versioned(path: Path, form: type[Stored]) -> Stored:
    try:
        stored = read_json(path)
        if stored["format"] > FORMAT:
            raise ModelError(f"{path} was saved by a newer Solotron. Update to go on with it.")
        return form.model_validate(stored)
    except (ValidationError, KeyError, TypeError):
        raise ModelError(f"{path} is damaged. Copy it again, or begin a new run.") from None
