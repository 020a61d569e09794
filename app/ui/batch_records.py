"""A batch on disk: its record, its prompts, and a line for each whole sample."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from filelock import FileLock, Timeout
from pydantic import (
    BaseModel,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    WrapValidator,
    model_serializer,
    model_validator,
)

from app.batches.forms import SEPARATOR, Columns, Record
from app.batches.prompts import Prompts
from app.batches.results import form_for
from app.model_choice import ModelChoice
from app.ui.controls import steering_of
from app.ui.storage import damaged, home, read_stored
from model import ModelError
from model.files.faults import file_faults
from model.files.whole_files import save_json
from model.readers.tables.columns import unused_name
from mpu_compat.messages import Message, with_template

FORMAT = 1
State = Literal["running", "finished", "stopped", "interrupted", "failed", "unknown"]


# Pydantic would turn a Message into a plain string.
Text = Annotated[str, WrapValidator(lambda t, check: t if isinstance(t, Message) else check(t))]


class About(BaseModel):
    """A batch's record. The defaults describe old results, saved before batches had records."""

    file: str = ""
    model: ModelChoice | None = None
    model_digest: str = ""  # a digest of the model's files; commit 1f76f71 recorded none
    settings: dict[str, Any] = {}  # includes the seed, so that resuming gives the same samples
    total: int | None = None
    state: State = "unknown"
    error: Text = ""
    blames_setting: bool = False  # the error is in a setting, so going on would fail again
    notices: list[Text] = []

    @model_serializer(mode="wrap")
    def _store_templates(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Stores the messages' templates, so that the page can show them in another language."""
        messages = (text for text in (self.error, *self.notices) if isinstance(text, Message))
        return {**dump(self), "templates": {text: text.to_json() for text in messages}}

    @model_validator(mode="wrap")
    @classmethod
    def _restore_templates(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        about = validate(given)
        if isinstance(given, dict) and isinstance(stored := given.get("templates"), dict):
            about.error = with_template(about.error, stored.get(about.error))
            about.notices = [with_template(text, stored.get(text)) for text in about.notices]
        return about


def _folder() -> Path:
    return home() / "batches"


def _lines(path: Path) -> Iterator[Record]:
    """Yields the records of a results file, skipping any line that a crash cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                record = json.loads(line)
                if line.endswith(b"\n") and isinstance(record, dict) and "text" in record:
                    yield record


@lru_cache(maxsize=1024)
def _count(path: Path, size: int) -> int:
    return sum(record.get("finish_reason") != "cancelled" for record in _lines(path))


class Batch:
    def __init__(self, name: str) -> None:
        self.id = name
        self.results = _folder() / f"{name}.jsonl"
        self._record, self._prompts = _folder() / f"{name}.json", _folder() / f"{name}.prompts"

    @classmethod
    def create(cls, prompts: Prompts, about: About) -> "Batch":
        batch = cls(f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}")
        with file_faults():
            save_json(batch._prompts, {"format": FORMAT, **vars(prompts)}, indent=None)
            batch.save(about)
        return batch

    @classmethod
    def all(cls) -> list["Batch"]:
        """Returns every stored batch, newest first."""
        paths = [*_folder().glob("*.json"), *_folder().glob("*.jsonl")]
        return [cls(name) for name in sorted({path.stem for path in paths}, reverse=True)]

    @classmethod
    def named(cls, name: str) -> "Batch":
        if name not in (batch.id for batch in cls.all()):
            raise ModelError("That batch is no longer there.")
        return cls(name)

    def lock(self) -> FileLock:
        """Returns the lock that a running batch holds. It is released if the server is killed."""
        return FileLock(self._record.with_suffix(".lock"), timeout=1, thread_local=False)

    def save(self, about: About) -> None:
        save_json(self._record, {"format": FORMAT, **about.model_dump(mode="json")})

    def about(self) -> About:
        if not self._record.exists():
            return About()
        try:
            about = About(**_read(self._record))
        except ModelError as error:
            return About(error=str(error))
        except ValueError:
            return About(error=str(damaged(self._record)))
        if about.state == "running":
            with suppress(Timeout), self.lock().acquire(timeout=0):
                about = About(**_read(self._record))  # it may have ended just now
                about.state = "interrupted" if about.state == "running" else about.state
        return about

    def prompts(self) -> Prompts:
        stored = _read(self._prompts)
        return Prompts(stored["texts"], stored["rows"])

    def finished(self) -> int:
        return _count(self.results, self.results.stat().st_size) if self.results.exists() else 0

    def numbers(self) -> set[int]:
        """Returns the 0-based numbers of the samples that are already stored."""
        return {record["number"] for record in _lines(self.results)}

    def longest(self) -> Record | None:
        return max(_lines(self.results), key=lambda record: len(record["text"]), default=None)

    def export(self, kind: str) -> bytes:
        """Returns the results so far in order, with the texts that steered them."""
        records = sorted(_lines(self.results), key=lambda record: record.get("number", 0))
        numbers, settings = [record.pop("number", 0) for record in records], self.about().settings
        if steering := steering_of(settings):
            rows = (1 + number // settings["num_samples"] for number in numbers)
            records = [_with_columns(record, row, steering) for record, row in zip(records, rows)]
        prompts = Prompts([], [record for record in records if "columns" in record])
        if kind == "xlsx":
            return Columns(prompts).workbook(records)
        form = form_for(f".{kind}", prompts, 1)
        lines = (form.line(record, first=not place) for place, record in enumerate(records))
        head = form.head
        if kind == "txt" and steering:
            head = "".join(f"{name}: {value}\n" for name, value in steering.items()) + SEPARATOR
        return (head + "".join(lines)).encode()

    def delete(self) -> None:
        """Removes the batch's own files, unless a server is running it."""
        lock = self.lock()
        with file_faults():
            try:
                with lock.acquire(timeout=0):
                    for path in (self.results, self._prompts, self._record):
                        path.unlink(missing_ok=True)
            except Timeout:
                raise ModelError("That batch is running. Stop it first.") from None
        with suppress(OSError):
            Path(lock.lock_file).unlink()


def _with_columns(record: Record, row: int, columns: dict[str, str]) -> Record:
    """`row` is the number of its prompt, for a record that did not come from a table."""
    own = record.get("columns", {})
    added = {unused_name(name, list(own)): value for name, value in columns.items()}
    return {"row": row} | record | {"columns": own | added}


def _read(path: Path) -> dict[str, Any]:
    with file_faults():
        return read_stored(path, FORMAT)
