"""The prompts of a file: one on each line, or a column of a table."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app import files
from model import ModelError, report
from model.readers.encodings import decode
from model.readers.tables import delimited, json_lines
from model.readers.tables.columns import Row, Wanted
from model.settings import MAX_PROMPT_CHARACTERS
from mpu_compat.messages import Message

_USUAL = ("prompt", "text", "промпт", "промт", "текст", "запрос", "затравка", "подсказка")
_NO_VALUES = (
    "#N/A",
    "#REF!",
    "#VALUE!",
    "#NAME?",
    "#DIV/0!",
    "#Н/Д",
    "#ССЫЛКА!",
    "#ЗНАЧ!",
    "#ИМЯ?",
)


@dataclass
class Prompts:
    texts: list[str]
    rows: list[dict[str, Any]] = field(default_factory=list)  # table fields copied to the results

    def carried(self, number: int) -> dict[str, Any]:
        return self.rows[number] if self.rows else {}


def read_prompt_file(path: Path, column: str | None = None, encoding: str | None = None) -> Prompts:
    return parse_prompts(files.read_bytes(path), path.name, column, encoding)


def parse_prompts(raw: bytes, name: str, column: str | None, encoding: str | None) -> Prompts:
    wanted = Wanted([column] if column else [], _USUAL, "--prompt-column")
    kind = Path(name).suffix.lower()
    if kind in (".xls", ".xlsb", ".ods", ".numbers"):
        raise ModelError(
            Message("{} is in a format that is not read. Save it as .xlsx or .csv.", name)
        )
    if kind in (".xlsx", ".xlsm"):
        from model.readers.tables import workbook  # openpyxl is slow to import

        return _from_rows(workbook.read(raw, name, wanted), name, workbook.UNCALCULATED)
    text = decode(raw, name, encoding)
    lines = io.StringIO(text).readlines()
    if kind in (".jsonl", ".ndjson", ".json") or json_lines.looks_like_one(lines, wanted):
        return _from_rows(json_lines.read(lines, name, wanted), name)
    if kind in (".csv", ".tsv") or column or delimited.looks_like_one(lines, wanted):
        return _from_rows(delimited.read(lines, name, wanted), name)
    return Prompts(prompt_lines(text, name))


def prompt_lines(text: str, name: str) -> list[str]:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_PROMPT_CHARACTERS:
            raise _too_long(Message("Line {} of {}", number, name))
    if not (prompts := [line for line in lines if line.strip()]):
        raise ModelError(Message("{} contains no prompts. Write one on each line.", name))
    return prompts


def _too_long(where: str) -> ModelError:
    return ModelError(
        Message("{} is longer than {:,} characters. Shorten it.", where, MAX_PROMPT_CHARACTERS)
    )


def _from_rows(rows: Iterable[Row], name: str, *no_values: str) -> Prompts:
    prompts, empty = Prompts([]), []
    for number, (where, text, others) in enumerate(rows, 1):
        if text in (*_NO_VALUES, *no_values):
            raise ModelError(
                Message(
                    "{} has {} for its prompt: a formula without a result. Open the table in "
                    "Excel, fix the cell if necessary, and save it.",
                    where,
                    text,
                )
            )
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise _too_long(where)
        if text:
            prompts.texts.append(text)
            prompts.rows.append({"row": number, "columns": others})
        else:
            empty.append(where)
    if not prompts.texts:
        raise ModelError(
            Message("{} contains no prompts. Write one in each row, under the header.", name)
        )
    if empty:
        more = Message(", as are {} more", len(empty) - 1) if empty[1:] else ""
        report.notice(Message("{} has no prompt and is left out{}.", empty[0], more))
    return prompts
