"""What is chosen from folders, and how `data`, `finetune` and `perplexity` show it."""

import json
import os

import pytest

import model
from model.training.data import corpus, digests
from model.training.data.corpus import Corpus
from model.training.options import Options
from model.training.storage.run_folder import RunFolder
from tests.support import DATA, edit_json, python, write_files
from tests.test_books import PARAGRAPHS, REFUSED, wrapped
from tests.tuning import sentences, text_file, tiny_gpt2, tune
from tests.user_files import (
    BOOK,
    CONVERSATIONS,
    SAMPLES,
    as_json,
    documents_of,
    read,
    read_and_report,
    saved,
    selected,
)


def rows(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def test_a_folder_gives_its_texts_in_order_and_names_the_rest(tmp_path):
    files = {"b10.TXT": "3", "b2.md": "2", "a": "1", "sub/finetune.json": as_json([{"text": "4"}])}
    others = [
        "code.py",
        "settings.json",
        "run/finetune.json",
        "run/log.jsonl",
        ".git/x.txt",
        "Thumbs.db",
    ]
    write_files(tmp_path, files | dict.fromkeys(others, '{"a": 1}') | {"empty.txt": ""})
    for name in ("photo.txt", "drm.epub", "old.doc"):
        saved(tmp_path, name, REFUSED[name][0])
    found, said = read_and_report(tmp_path, tmp_path / "a")
    assert found == ["1", "2", "3", "4"] and "git" not in said and "Thumbs" not in said
    for words in (
        "code.py, photo.txt, settings.json:",
        "run:",
        "empty.txt: empty",
        "DRM",
        "old.doc is",
    ):
        assert words in said


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_a_linked_folder_is_read_once(tmp_path):
    write_files(tmp_path, {"elsewhere/a.txt": "1", "data/b.txt": "2"})
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert read(tmp_path / "data") == ["2", "1"]


def test_a_hub_folder_holds_out_its_own_validation_split(tmp_path):
    splits = {f"data/{name}-00000.jsonl": rows(name) for name in ("train", "validation", "test")}
    write_files(tmp_path, splits | {"README.md": "# About", "contest.jsonl": rows("contest")})
    with selected(tmp_path) as selection:
        assert documents_of(selection, selection.training) == ["contest", "train"]
        assert documents_of(selection, selection.held_out) == ["validation"]


def test_duplicates_are_left_out_in_any_form(tmp_path):
    book = "\n\n".join(f"{n}. {PARAGRAPHS[0]}" for n in range(20))
    files = {"a.txt": book, "b (1).txt": book, "c.txt": f"Another edition\n\n{book}"}
    write_files(tmp_path, files | {"e.jsonl": rows("x", "y", "x")})
    saved(tmp_path, "d.txt", book.replace("\n", "\r\n").encode("utf-16"))
    found, said = read_and_report(tmp_path)
    assert found == [book, "x", "y"] and "duplicates (1)" in said
    assert "b (1).txt, c.txt, d.txt: a duplicate of a.txt" in said
    assert len(read(tmp_path, as_is=True)) == 7


@pytest.mark.parametrize("options", [{"line_by_line": True}, {"text_column": "text"}])
def test_repeated_lines_and_named_rows_are_kept_saying_so(options, tmp_path):
    found, said = read_and_report(saved(tmp_path, "a.jsonl", rows("x", "y", "x")), **options)
    assert found == ["x", "y", "x"] and "1 repeated line or row" in said


def test_a_table_of_no_texts_does_not_stop_its_folder(tmp_path):
    write_files(tmp_path, {"story.txt": "A story.", "list.csv": "item,price\nbread,2"})
    found, said = read_and_report(tmp_path)
    assert found == ["A story."] and "list.csv has no column 'text'" in said


@pytest.mark.parametrize(
    "junk", ["<a b='c'>d</a>" * 20, "QUJD" * 40 + "\n" + "words " * 9, "=D0=9F=D1=80 " * 9]
)
def test_markup_and_base64_get_a_warning(junk, tmp_path):
    assert "markup or base64" in read_and_report(saved(tmp_path, "a.txt", junk))[1]
    assert "markup or base64" not in read_and_report(saved(tmp_path, "a.txt", wrapped(70)))[1]


def with_a_book_and_a_chat(folder):
    for name in ("book.fb2", "result.json"):
        saved(folder, name, SAMPLES[name])
    return folder


def test_data_shows_each_file_and_needs_no_torch(tmp_path):
    code = "import sys, app.cli; app.cli.run(sys.argv[1:]); print('torch' in sys.modules)"
    shown = python("-c", code, "data", with_a_book_and_a_chat(tmp_path)).out
    assert f"book.fb2 (FB2, cp1251): 1 text, {len(BOOK)} characters" in shown
    assert "  | Море спит,\n" in shown and "forwarded messages (1)" in shown
    assert "Борис (3), Анна К (2)" in shown and shown.endswith("False\n")


def test_the_output_reads_back_the_same_and_nothing_is_overwritten(cli, tmp_path):
    folder, output = with_a_book_and_a_chat(tmp_path / "data"), tmp_path / "all.jsonl"
    long = saved(folder, "long.txt", text := '"кот" \\ \u2028 ' * 30_000 + "конец")
    assert "--speaker" in cli("data", folder, "--output", output).err and not output.exists()
    assert cli("data", folder, "--output", output, "--speaker", "Анна").code == 0
    assert read(output) == [BOOK, text, *CONVERSATIONS]
    assert "--overwrite" in cli("data", long, "--output", output).err
    assert "one of the files" in cli("data", output, "--output", output, "--overwrite").err
    assert json.loads(cli("data", output, "--json").out)["files"][0]["conversations"] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.jsonl", "data"]


def trained_text(output):
    stored = Corpus.open(RunFolder(output).data)
    return model.load(output).decode(stored.read(0, stored.tokens).tolist())


def test_finetune_says_what_it_read_and_learns_that(tmp_path, notices):
    source = tiny_gpt2(tmp_path / "source", n_positions=128)
    data = with_a_book_and_a_chat(tmp_path / "data")
    text = trained_text(tune(source, tmp_path, data=data, speaker="Анна").output)
    assert BOOK in text and "Assistant: На маяке" in text and "<p>" not in text
    assert "Read 2 files (FB2, Telegram JSON): 1 text, 2 conversations" in notices[1]


def test_lines_longer_than_the_block_are_counted(source, tmp_path, notices):
    data = text_file(tmp_path, ["a", " ".join(sentences(9)), " ".join(sentences(8))])
    tune(source, tmp_path, data=data, line_by_line=True, block_size=16)
    assert any("2 lines or rows are longer than the block of 16" in one for one in notices)


def test_a_large_validation_split_is_used_in_part(source, tmp_path, notices, monkeypatch):
    monkeypatch.setattr(corpus, "_MOST_VALIDATION_TOKENS", 1)
    write_files(tmp_path, {"d/train.jsonl": rows(*sentences(9)), "d/dev.jsonl": rows("one", "two")})
    text = trained_text(tune(source, tmp_path, data=tmp_path / "d").output)
    assert "one" in text and "two" not in text and any("Only the first" in n for n in notices)


def test_a_run_of_1f76f71_resumes_with_its_folder_named_again(source, tmp_path):
    """That release read the README and not the JSON file, and its checksum says so."""
    write_files(tmp_path, {"d/README.md": "About", "d/train.json": rows(*sentences(20))})
    output = tune(source, tmp_path, data=tmp_path / "d", save_every=1).output
    then = digests._digest([tmp_path / "d/README.md"])
    assert digests.matches(then, Options(data=tmp_path / "d"), output)
    edit_json(output / "finetune.json", data_digest=then)
    assert model.finetune(data=tmp_path / "d", output=output, resume=True, max_steps=4).steps == 4


def test_perplexity_scores_texts_and_takes_a_plain_file_as_it_is(cli, tmp_path):
    loaded, texts = model.load(DATA / "rwkv4"), ["the keeper wrote", "a boy rang", "a boy rang"]
    files = {"a.jsonl": rows(*texts), "a.txt": f"\n{wrapped(70)}\n", "a.csv": "x,y\n1,2\n"}
    write_files(tmp_path, files)
    paths = [*(tmp_path / name for name in files), saved(tmp_path, "a.epub", SAMPLES["book.epub"])]
    done = cli("perplexity", "--model", DATA / "rwkv4", "--json", *paths)
    scored = [json.loads(line)["tokens"] for line in done.out.splitlines()[:-1]]
    wanted = [texts, [files["a.txt"]], [files["a.csv"]], [BOOK]]
    assert scored == [sum(score.tokens for score in loaded.score(each)) for each in wanted]


def test_an_empty_folder_is_not_blamed_on_another_folders_files(tmp_path):
    write_files(tmp_path, {"books/a.txt": "text", "books/code.py": "x = 1"})
    saved(tmp_path / "books", "old.doc", REFUSED["old.doc"][0])
    (tmp_path / "nothing").mkdir()
    with pytest.raises(model.ModelError, match=r"nothing contains no texts.* or chats\. To"):
        read(tmp_path / "books", tmp_path / "nothing")
