"""Tables of prompts, tables of results, and resuming."""

import csv
import datetime
import io
import json
import signal

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.batches import excel
from app.batches.prompts import read_prompt_file
from model import ModelError
from model.readers.tables import delimited, workbook
from model.readers.tables.columns import Wanted
from tests.support import PROMPT, RUGPT2, write_files
from tests.test_cli import watch_updates
from tests.test_training_data import as_csv

TEXTS = ['Он сказал: "да; нет", и ушёл.', "Две\nстроки ", "- Кто там?"]
NOTES = ["007", "", "a,b"]
ROWS = [["note", "Prompt"], *map(list, zip(NOTES, TEXTS))]
FRAME = pandas.DataFrame(ROWS[1:], columns=ROWS[0])
KINDS = ["txt", "jsonl", "csv", "tsv", "xlsx"]


def as_xlsx(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "pandas.csv": FRAME.to_csv(index=False).encode(),
    "excel.CSV": as_csv([["Мои тексты", ""], [], *ROWS[:2], ["", ""], *ROWS[2:]], ";").encode(
        "cp1251"
    ),
    "titled.csv": as_csv([["Prompt"], *ROWS], "|").encode("utf-8-sig"),
    "exported.csv": as_csv([["Saved on", "Monday"], [], *ROWS]).encode(),
    "stated.csv": ("sep=!\n" + as_csv(ROWS, "!")).encode(),
    "trailing.csv": as_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])]).encode(),
    "russian.tsv": as_csv([["note", " ЗАПРОС "], *ROWS[1:]], "\t").encode(),
    "unicode text.txt": as_csv(ROWS, "\t").encode("utf-16"),
    "pandas.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "list.json": FRAME.to_json(orient="records", indent=2).encode(),
    "excel.xlsx": as_xlsx([["Read me"]], [["Текст"], [], *ROWS[:2], [], *ROWS[2:]]),
    "indented.xlsx": as_xlsx([[], *([None, *row] for row in ROWS)]),
}


def read(folder, name, content, column=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_prompt_file(folder / name, column)


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_they_are_saved(name, tmp_path):
    prompts = read(tmp_path, name, SAVED[name])
    assert prompts.texts == TEXTS
    assert prompts.rows == [{"row": n, "columns": {"note": x}} for n, x in enumerate(NOTES, 1)]


CELLS = st.text('ab ,;"\t|\nя', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=40), st.sampled_from(",;\t|"))
def test_any_table_is_read_back(rows, separator):
    lines = io.StringIO(as_csv([["n", "text"], *rows], separator).replace("\r", ""))
    found = delimited.read(lines, "table", Wanted([], ["text"], "--flag"))
    assert [(row.others["n"], row.text) for row in found] == rows


@given(st.text("=a_x0D\r\x01 я😀<&", min_size=1).filter(str.strip) | st.just("_x000D_"))
def test_any_text_survives_a_workbook(text):
    assert workbook.sheets(excel.write([[text, 2**60]]), "a")["Results"] == [[text, str(2**60)]]


def test_a_workbooks_values_are_read_as_they_look(tmp_path):
    rows = [["text", "day", "share", None], [1984, datetime.date(2024, 2, 1), 0.1 + 0.2, "x"]]
    prompts = read(tmp_path, "a.xlsx", as_xlsx(rows))
    assert prompts.texts == ["1984"]
    assert prompts.rows[0]["columns"] == {"day": "2024-02-01", "share": "0.3", "column 4": "x"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "id,question\n1,who\n",
            "no column 'prompt'. It has 'id', 'question'.*--prompt-column",
        ),
        ("a.csv", "My list\nid;question\n1;who\n2;what", "It has 'id', 'question'"),
        ("a.csv", "question\nwho is it\n", "It has 'question'"),
        ("a.csv", "prompt,Text\na,b\n", "more than one column"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns 'prompt'"),
        ("a.csv", "id,prompt,note\n1,a,b\n2,yes, and no,\n", "Line 3 of a.csv has more cells"),
        ("a.csv", "id,prompt\n", "no prompts"),
        ("a.csv", "\u3000\n\x0c\n", "no prompts"),
        ("a.csv", "sep=;\n", "no prompts"),
        ("a.jsonl", '{"prompt": "a", "n": 1}\n{"n": 2}', "Line 2 of a.jsonl has no column"),
        ("a.xlsx", as_xlsx([["id", "question"], [1, "who"]]), "It has 'id', 'question'"),
        ("a.xlsx", as_xlsx([["prompt"], ["=A1&A1"]]), "Row 2.*formula without a result"),
        ("a.xlsx", as_xlsx([["prompt"], ["#REF!"]]), "Row 2 of a.xlsx has #REF!"),
        ("a.xlsx", "id,prompt\n1,a", "cannot be read as a workbook"),
        ("a.xls", "", "Save it as .xlsx"),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)
def test_what_is_unclear_is_refused(name, content, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(tmp_path, name, content)


def test_a_named_column_a_lone_one_and_a_row_without_a_prompt(tmp_path, notices):
    assert read(tmp_path, "a.dat", "prompt,Вопрос\na,\nb,c", "вопрос").rows == [
        {"row": 2, "columns": {"prompt": "b"}}
    ]
    assert read(tmp_path, "a.csv", 'Once upon\n"a, time"\n').texts == ["Once upon", "a, time"]
    assert "Line 2 of a.dat has no prompt" in notices[0] and "first row counts" in notices[1]
    assert read(tmp_path, "a.csv", "sep=;\nOnce upon\na time\n").texts == ["Once upon", "a time"]
    assert read(tmp_path, "a.txt", "prompt\nHello, text\nb").texts == ["prompt", "Hello, text", "b"]


@pytest.fixture
def batch(cli, tmp_path):
    rows = [["seed", "prompt"], ["=1+1", PROMPT], ["-5", "- кот\nжил"], ["", PROMPT], ["@a", "кот"]]
    write_files(tmp_path, {"in.csv": as_csv(rows).replace("\r", "")})
    flags = ("--input-file", tmp_path / "in.csv", "--temperature", 2, "--max-new-tokens", 12)

    def run(name, *more):
        options = ("--num-samples", 3, "--output-file", tmp_path / name, *more)
        return cli("generate", *RUGPT2, *flags, *options)

    return run


def results(path):
    """All but the speed."""
    if path.suffix == ".xlsx":
        return list(openpyxl.load_workbook(path).active.values)
    if path.suffix == ".jsonl":
        return [
            json.loads(line) | {"tokens_per_second": 0} for line in path.read_bytes().splitlines()
        ]
    return path.read_bytes()


@pytest.mark.windows
def test_results_carry_their_rows_and_no_text_becomes_a_formula(batch, tmp_path):
    assert [batch(f"a.{kind}", "--seed", 1).code for kind in ("jsonl", "csv", "xlsx")] == [0] * 3
    records = results(tmp_path / "a.jsonl")
    assert [(r["row"], r["columns"]["seed"]) for r in records[::3]] == [(1, "=1+1"), (2, "-5"), (3, ""), (4, "@a")]  # fmt: skip
    names, *rows = csv.reader(io.StringIO((tmp_path / "a.csv").read_bytes().decode("utf-8-sig")))
    assert names == ["row", "seed (2)", "prompt", "text", "finish_reason", "seed"]
    assert [row[1:3] for row in rows[:6:3]] == [["'=1+1", PROMPT], ["-5", "'- кот\nжил"]]
    assert [row[3].lstrip("'") for row in rows] == [record["text"] for record in records]
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert (sheet["B2"].value, sheet["B2"].data_type) == ("=1+1", "s")
    assert [cell.value or "" for cell in sheet["D"][1:]] == [record["text"] for record in records]
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "a.jsonl", "a.csv", "a.xlsx"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_torn_file_is_finished_as_an_unbroken_run(batch, tmp_path, kind):
    batch(f"whole.{kind}", "--seed", 7)
    whole, torn = (tmp_path / f"whole.{kind}").read_bytes(), tmp_path / f"torn.{kind}"
    for size in (0, 2, *range(len(whole) // 7, len(whole), len(whole) // 7), -1, None):
        torn.write_bytes(whole[:size] + b"\0" * 9 * (size == 2))
        done = batch(torn.name, "--seed", 7, "--resume")
        assert done.code == 0 and results(torn) == results(tmp_path / f"whole.{kind}"), done.err
    assert f"Keeping {11 if kind == 'txt' else 12} samples" in done.err


@pytest.mark.windows
@pytest.mark.parametrize(
    ("kind", "more"), [*((kind, ()) for kind in KINDS), ("csv", ("--num-beams", 3))]
)
def test_ctrl_c_then_resume(batch, tmp_path, monkeypatch, kind, more):
    seed = ("--seed", 7) if kind == "txt" else ()  # the other forms hold theirs
    with monkeypatch.context() as patch:
        patch.setattr("secrets.randbelow", lambda _: 7)  # with some, all beams end in one step
        watch_updates(patch, lambda count: count == 100 and signal.raise_signal(signal.SIGINT))
        stopped = batch(f"a.{kind}", *seed, *more)
    assert stopped.code == 130 and "of 12 samples" in stopped.err and "Wrote 12" not in stopped.err
    done = batch(f"a.{kind}", *seed, *more, "--resume")
    assert done.code == 0 and "Keeping 0" not in done.err and "Wrote 12 of 12" in done.err
    path = tmp_path / f"a.{kind}"
    if not seed:
        read = {"jsonl": lambda p: pandas.read_json(p, lines=True), "xlsx": pandas.read_excel}
        table = read.get(kind, lambda p: pandas.read_csv(p, sep=None, engine="python"))(path)
        seed = ("--seed", table["seed"][0])
    batch(f"b.{kind}", *seed, *more)
    assert results(path) == results(tmp_path / f"b.{kind}")


def test_a_killed_workbook_goes_on_from_the_rows_beside_it(batch, tmp_path):
    batch("whole.xlsx", "--seed", 7), batch("a.xlsx.jsonl", "--seed", 7)
    (rows := tmp_path / "a.xlsx.jsonl").write_bytes(rows.read_bytes()[:-30])
    assert "--resume" in batch("a.xlsx").err and "Keeping 11" in batch("a.xlsx", "--resume").err
    assert results(tmp_path / "a.xlsx") == results(tmp_path / "whole.xlsx") and not rows.exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", [("--seed", 8), ("--top-k", 2), ("--num-samples", 2), ()])
def test_another_runs_file_is_left_alone(batch, tmp_path, kind, change):
    path = tmp_path / f"a.{kind}"
    batch(path.name, "--seed", 7) if change else path.write_bytes(b"a day's work\n")
    before = path.read_bytes()
    assert batch(path.name, "--seed", 7, "--resume", *change).code == 2
    assert path.read_bytes() == before


LONG = "кот " * 1100
TABLE = [["note", "prompt"], ["a", PROMPT], ["b", f"{LONG}жил"], ["c", "кот"]]
CHANGES = {
    "a row at the top": [TABLE[0], ["new", "лодки"], *TABLE[1:]],
    "a row in the middle": [*TABLE[:2], ["new", "лодки"], *TABLE[2:]],
    "a row less": [TABLE[0], *TABLE[2:]],
    "the end of a long prompt": [*TABLE[:2], ["b", f"{LONG}был"], TABLE[3]],
    "another cell": [*TABLE[:3], ["changed", "кот"]],
    "another column": [[*row, "x"] for row in TABLE],
}


@pytest.fixture
def short_batch(cli, tmp_path):
    def run(source, content, name, *more):
        (tmp_path / source).write_bytes(content.encode())
        files = ("--input-file", tmp_path / source, "--output-file", tmp_path / name)
        return cli("generate", *RUGPT2, *files, "--seed", 7, "--max-new-tokens", 4, *more)

    return run


@pytest.mark.parametrize("kind", ["jsonl", "csv", "xlsx"])
def test_results_of_a_table_that_has_changed_are_left_alone(short_batch, tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    short_batch("in.csv", as_csv(TABLE), path.name)
    before = path.read_bytes()
    for change, rows in CHANGES.items():
        done = short_batch("in.csv", as_csv(rows), path.name, "--resume")
        assert done.code == 2 and "left as it is" in done.err, change
        assert path.read_bytes() == before
    longer = short_batch("in.csv", as_csv([*TABLE, ["d", "свет"]]), path.name, "--resume")
    assert "Keeping 3" in longer.err and "Wrote 4 of 4" in longer.err


def test_a_prompt_that_a_workbook_cuts_is_still_told_from_another(short_batch, tmp_path):
    prompts = f"{PROMPT}\n{'кот ' * 9000}"
    wild = ("--temperature", 5, "--top-k", 0)
    short_batch("in.txt", prompts + "жил", "a.xlsx", *wild)
    assert short_batch("in.txt", prompts + "жил", "a.xlsx", *wild, "--resume").code == 0
    assert short_batch("in.txt", prompts + "был", "a.xlsx", *wild, "--resume").code == 2


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("place", [1, 2, 9])
def test_results_with_a_line_of_the_users_are_left_alone(short_batch, tmp_path, kind, place):
    path = tmp_path / f"a.{kind}"
    short_batch("in.txt", "кот\nлодки\nсвет", path.name)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(edited := b"".join([*lines[:place], b"my notes\r\n", *lines[place:]]))
    assert short_batch("in.txt", "кот\nлодки\nсвет", path.name, "--resume").code == 2
    assert path.read_bytes() == edited


@pytest.mark.parametrize("kind", ["jsonl", "csv", "xlsx"])
def test_a_gap_is_filled_and_the_samples_after_it_stay(short_batch, tmp_path, kind):
    """Without row numbers, a line that was inserted looks like a sample that failed."""
    short_batch("in.txt", "лодки\nсвет", f"a.{kind}")
    done = short_batch("in.txt", "кот\nлодки\nмаяк\nсвет\nморе", f"a.{kind}", "--resume")
    assert "Keeping 2" in done.err and "Wrote 5 of 5" in done.err
    short_batch("in.txt", "кот\nлодки\nмаяк\nсвет\nморе", f"b.{kind}")
    assert results(tmp_path / f"a.{kind}") == results(tmp_path / f"b.{kind}")


def test_a_story_that_begins_with_the_prompt_is_not_taken_for_a_torn_sample(short_batch, tmp_path):
    (story := tmp_path / "story.txt").write_bytes(LONG.encode())
    assert short_batch("in.txt", "кот", story.name, "--resume").code == 2
    assert story.read_bytes() == LONG.encode()


def test_files_beside_a_workbook_are_not_used_for_its_rows(short_batch, tmp_path):
    done = short_batch("a.xlsx.jsonl", '{"prompt": "кот"}', "a.xlsx", "--overwrite")
    assert "holds the prompts" in done.err
    assert "holds something else" in short_batch("in.txt", "кот", "a.xlsx", "--overwrite").err
    assert (tmp_path / "a.xlsx.jsonl").read_bytes() == '{"prompt": "кот"}'.encode()
