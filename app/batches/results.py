"""The output file of a batch, which is written as the samples finish."""

import codecs
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from app.batches.forms import Columns, Delimited, Foreign, Form, JsonLines, Text
from app.batches.prompts import Prompts
from model import ModelError
from model.files.whole_files import json_line, save_bytes

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_AS_FOUND = "surrogateescape"


def form_for(kind: str, prompts: Prompts, samples_each: int) -> Form:
    """Returns the format for a file suffix.

    A workbook cannot be appended to, so its rows are kept as JSON lines until the end.
    """
    if kind in _SEPARATORS:
        return Delimited(prompts, _SEPARATORS[kind])
    return JsonLines() if kind in (".jsonl", ".ndjson", ".xlsx") else Text(prompts, samples_each)


class ResultFile:
    def __init__(self, path: Path, prompts: Prompts, samples_each: int, kind: str = "") -> None:
        """`kind` is a file suffix that overrides the one of `path`."""
        self.path, kind = path, kind or path.suffix.lower()
        self.form = form_for(kind, prompts, samples_each)
        self._workbook = Columns(prompts) if kind == ".xlsx" else None
        self._growing = path.with_name(f"{path.name}.jsonl") if self._workbook else path
        self._file: IO[bytes] | None = None
        if self._workbook:
            from app.batches.excel import MAX_ROWS

            if len(prompts.texts) * samples_each >= MAX_ROWS:
                raise ModelError(f"A sheet holds {MAX_ROWS - 1:,} results. Write a .csv file.")

    def check_free(self, may_replace: bool, prompt_files: list[Path]) -> None:
        if self.path.is_dir():
            raise ModelError(f"{self.path} is a folder. Give the name of a file.")
        for path in (self.path, self._growing):
            if path.exists() and any(map(path.samefile, prompt_files)):
                raise ModelError(f"{path} holds the prompts. Give another --output-file.")
            if not may_replace and path.is_file() and path.stat().st_size:
                raise ModelError(
                    f"{path} already exists. Give another --output-file, or add --overwrite, or "
                    "--resume to finish it."
                )
        if self._workbook and self._growing.is_file():
            try:
                list(self.form.stored(self.content()))
            except Foreign:
                raise ModelError(
                    f"The rows of {self.path.name} would be kept in {self._growing}, which holds "
                    "something else. Move that file, or give another --output-file."
                ) from None

    def cuts(self, text: str) -> bool:
        """Whether the file has room for only a part of `text`."""
        return self._in_a_cell(text) != text

    def stores(self, text: str, stored: object) -> bool:
        """Whether `stored` is what this file would give back for `text`."""
        whole = self.form.as_stored(text)
        forms = (whole, self._in_a_cell(whole))
        return any(form.replace("\r", "") == str(stored).replace("\r", "") for form in forms)

    def _in_a_cell(self, text: str) -> str:
        if not self._workbook:
            return text
        from app.batches.excel import as_in_a_cell

        return as_in_a_cell(text)

    def content(self) -> str:
        """Returns the text that an earlier run left, in this file's format."""
        with self._faults():
            if self._growing.is_file():
                raw = self._growing.read_bytes().rstrip(b"\0")  # a power cut leaves zeros
                return codecs.utf_8_decode(raw, _AS_FOUND)[0]  # drops a truncated last character
            return self._from_workbook(self._workbook) if self._workbook else ""

    def _from_workbook(self, columns: Columns) -> str:
        from model.readers.tables.workbook import sheets

        raw = self.path.read_bytes() if self.path.is_file() else b""
        if b"PK".startswith(raw[:2]) and not zipfile.is_zipfile(self.path):
            return ""  # a truncated workbook cannot be recovered
        try:
            [[names, *rows]] = sheets(raw, self.path.name).values()
            if names == columns.names:
                return "".join(json_line(columns.record(cells)) for cells in rows if any(cells))
        except ValueError:
            pass
        raise Foreign

    @contextmanager
    def opened(self, kept: str = "") -> Iterator[None]:
        """Opens the file for writing. `kept` is the text of the earlier samples to keep."""
        start = (self.form.head + kept).encode("utf-8", _AS_FOUND)
        with self._faults():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if kept and not (self._growing.is_file() and self._begins_with(start)):
                save_bytes(self._growing, start)
            self._file = file = self._growing.open("r+b" if kept else "wb", buffering=0)
        with file:
            if kept:
                file.truncate(file.seek(len(start)))
            else:
                self.write(self.form.head)
            try:
                yield
            finally:
                file.close()
                if self._workbook:
                    self._finish_workbook(self._workbook)

    def _begins_with(self, start: bytes) -> bool:
        with self._growing.open("rb") as file:
            return file.read(len(start)) == start

    def write(self, text: str) -> None:
        """Appends `text`. If that fails, the part that was written is removed again."""
        assert self._file
        raw, written = text.encode("utf-8"), 0
        with self._faults():
            try:
                while written < len(raw):
                    written += self._file.write(raw[written:])
            except OSError:
                with suppress(OSError):  # a pipe cannot be truncated
                    self._file.truncate(self._file.seek(-written, os.SEEK_CUR))
                raise

    def _finish_workbook(self, columns: Columns) -> None:
        with self._faults():
            with self._growing.open("rb") as lines:
                whole = (json.loads(line) for line in lines if line.endswith((b"}\n", b"}\r\n")))
                save_bytes(self.path, columns.workbook(whole))
            self._growing.unlink()

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            step = (
                "Make room, or close the program that has it open, and add --resume."
                if self._file or self.path.is_file()
                else "Give another path."
            )
            raise ModelError(f"Cannot write {self.path}: {error.strerror}. {step}") from None
