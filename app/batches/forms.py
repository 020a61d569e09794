"""How results are written as text, JSON lines or a table, and read back to resume a run."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from app.batches.prompts import Prompts
from model.files.whole_files import json_line
from model.readers.tables.columns import MAX_ROW_CHARACTERS, unused_name

if TYPE_CHECKING:
    from model.generation.request import Sample

RESULT_FORMAT = 1
SEPARATOR = "\n-----\n\n"
INTERRUPTED = " [interrupted]"  # marks an interrupted sample in a text file
CUT_OFF = " [cut off]"  # and one that ended before it fitted its schema, regex or grammar
Record = dict[str, Any]
_OWN_COLUMNS = ("prompt", "text", "finish_reason", "seed")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"-\d+([.,]\d+)?")


class Foreign(Exception):
    """The file does not hold results of these prompts in this form."""


class Stored(NamedTuple):
    """A sample in a file."""

    record: Record  # with as many of `_OWN_COLUMNS` as the form keeps
    end: int  # the character offset at which the sample ends


def record_of(sample: "Sample", carried: Record) -> Record:
    record = asdict(sample)
    if not sample.cut_off:
        del record["cut_off"]
    return {**record, **carried, "version": RESULT_FORMAT}


def _begins_like(content: str, beginning: str) -> bool:
    return content.startswith(beginning) or beginning.startswith(content)


class Text:
    """Prompts and their continuations, to be read by people."""

    head = ""

    def __init__(self, prompts: Prompts, samples_each: int) -> None:
        self._prompts, self._each = prompts.texts, samples_each

    def as_stored(self, text: str) -> str:
        return text

    def line(self, record: Record, first: bool) -> str:
        closing = self.closing(record["finish_reason"] == "cancelled", "cut_off" in record)
        return f"{self.opening(record['prompt'], first)}{record['text']}{closing}"

    def opening(self, prompt: str, first: bool) -> str:
        return prompt if first else SEPARATOR + prompt

    def closing(self, interrupted: bool, cut_off: bool = False) -> str:
        return (INTERRUPTED if interrupted else CUT_OFF * cut_off) + "\n"

    @staticmethod
    def first_text(content: str, prompt: str) -> str:
        """Returns the continuation of the first sample in `content`, which may be truncated."""
        text = content.removeprefix(SEPARATOR)[len(prompt) :]
        return text.partition("\n" + SEPARATOR)[0].removesuffix(INTERRUPTED + "\n")

    def stored(self, content: str) -> Iterator[Stored]:
        """Yields the complete samples. A sample counts as complete only if the next has begun."""
        prompts = (prompt for prompt in self._prompts for _ in range(self._each))
        prompt, start = next(prompts), 0
        if not _begins_like(content, prompt):
            raise Foreign
        for following in prompts:
            end = content.find("\n" + SEPARATOR + following, start + len(prompt))
            if end < 0:
                _, parted, last = content[start + len(prompt) :].partition("\n" + SEPARATOR)
                if parted and not following.startswith(last):
                    raise Foreign
                return
            if (text := content[start + len(prompt) : end]).endswith(INTERRUPTED):
                return
            yield Stored({"prompt": prompt, "text": text.removesuffix(CUT_OFF)}, end + 1)
            prompt, start = following, end + 1 + len(SEPARATOR)
        if "\n" + SEPARATOR in content[start + len(prompt) :]:
            raise Foreign


class JsonLines:
    head = ""

    def as_stored(self, text: str) -> str:
        return text

    def line(self, record: Record, first: bool) -> str:
        return json_line(record)

    def stored(self, content: str) -> Iterator[Stored]:
        for line in re.finditer(r"\S.*\n?", content):
            try:
                record = json.loads(line[0])
            except (ValueError, RecursionError):
                is_torn = _begins_like(line[0].rstrip("\n"), '{"prompt": "')
                if is_torn:  # it is written again
                    continue
                raise Foreign from None
            if not (isinstance(record, dict) and record.keys() >= set(_OWN_COLUMNS)):
                raise Foreign
            if line[0].endswith("\n"):
                yield Stored(record, line.end())


class Columns:
    """The columns of a results table: the row number, the input's other cells, then our own."""

    def __init__(self, prompts: Prompts) -> None:
        self._carried = list({name: 0 for row in prompts.rows for name in row["columns"]})
        self.names = ["row"] * bool(prompts.rows)
        for name in self._carried:
            self.names.append(unused_name(name, [*self.names, *_OWN_COLUMNS]))
        self.names += _OWN_COLUMNS

    def cells(self, record: Record) -> list[str | int]:
        carried = (record["columns"].get(name) for name in self._carried)
        first = [record["row"], *map(as_cell, carried)] if "row" in record else []
        return [*first, *(record[name] for name in _OWN_COLUMNS)]

    def record(self, cells: list[str]) -> Record:
        """The reverse of `cells`. Raises ValueError for a row that is not whole."""
        record: Record = dict(zip(self.names, cells, strict=True))
        own = {name: record[name] for name in _OWN_COLUMNS} | {"seed": int(record["seed"])}
        if "row" not in record:
            return own
        return own | {"row": int(record["row"]), "columns": dict(zip(self._carried, cells[1:]))}

    def workbook(self, records: Iterable[Record]) -> bytes:
        from app.batches import excel  # openpyxl is slow to import

        return excel.write([self.names, *map(self.cells, records)])


def as_cell(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


class Delimited:
    def __init__(self, prompts: Prompts, separator: str) -> None:
        self._columns, self._separator = Columns(prompts), separator
        self.head = "\ufeff" + self._joined(self._columns.names)  # the BOM tells Excel it is UTF-8

    def as_stored(self, text: str) -> str:
        """Puts an apostrophe before text that a spreadsheet would take for a formula."""
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    def _joined(self, cells: Iterable[str | int]) -> str:
        writer = csv.writer(text := io.StringIO(), delimiter=self._separator)
        writer.writerow(self.as_stored(str(cell)) for cell in cells)
        return text.getvalue()

    def line(self, record: Record, first: bool) -> str:
        return self._joined(self._columns.cells(record))

    def stored(self, content: str) -> Iterator[Stored]:
        if not _begins_like(content, self.head):
            raise Foreign
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        stream = io.StringIO(content, newline="")
        stream.seek(len(self.head))
        try:
            for cells in filter(None, csv.reader(stream, delimiter=self._separator, strict=True)):
                if content.endswith("\n", 0, stream.tell()):  # otherwise the last row is truncated
                    yield Stored(self._columns.record(cells), stream.tell())
        except ValueError:
            raise Foreign from None
        except csv.Error:
            if stream.tell() < len(content):  # an error at the very end is only a truncated row
                raise Foreign from None


Form = Text | JsonLines | Delimited
