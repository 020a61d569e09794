"""From files as people save them to samples."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from model import ModelError
from model.readers import reader
from model.readers.encodings import decode, decode_blocks
from model.training.data import tidying
from model.training.data.chats import Chats
from model.training.data.corpus import Corpus, write_corpus
from model.training.data.encoder import Encoder
from model.training.data.samples import Samples, targets_in
from model.training.options import Options
from tests.support import DATA, load_fixture, open_tokenizer, saved_path, write_files
from tests.tuning import RUSSIAN, TOKENIZER, sentences, text_file, tune
from tests.user_files import read, selected

TEXTS = ['Он сказал: "да; нет", и ушёл.', "Две\nстроки", "=1+1"]


def as_csv(rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


ROWS = [["id", "Text", "note"], *([n, text, "x"] for n, text in enumerate(TEXTS))]
SAVED = {
    "pandas.csv": as_csv(ROWS).encode(),
    "excel.csv": as_csv([["Мои тексты", "", ""], [], *ROWS, ["", "", ""]], ";").encode("cp1251"),
    "marked.CSV": ("sep=;\r\n" + as_csv(ROWS, ";")).encode("utf-8-sig"),
    "typed.csv": as_csv(ROWS, "|").replace("|", "| ").encode(),
    "unicode.tsv": as_csv(ROWS, "\t").encode("utf-16"),
    "one column.csv": as_csv([["Текст"], *([text] for text in TEXTS)], ";").encode(),
    "objects.jsonl": "\r\n\r\n".join(json.dumps({"n": 1, "text": t}) for t in TEXTS).encode(
        "utf-8-sig"
    ),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
    "strings.jsonl": "\n".join(json.dumps(t, ensure_ascii=False) for t in TEXTS).encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_they_are_saved(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == TEXTS


def test_columns_can_be_named_and_joined(tmp_path):
    write_files(tmp_path, {"a.csv": "q,a\nwho,me\n", "a.jsonl": '{"q": "who", "a": "me"}'})
    for name in ("a.csv", "a.jsonl"):
        assert read(tmp_path / name, text_column=["Q", "a"]) == ["who\nme"]
        with pytest.raises(ModelError, match=r"It has 'q', 'a'.*--text-column"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,yes, and no\n", "Line 2 of a.csv.*more cells"),
        ("a.csv", ",kind,body\n1,image,a\n2,text,b\n3,video,c\n", "no column 'text'"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "stray quote"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "Line 2 of a.jsonl is not a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "broken Unicode"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "not a conversation in a known form"),
        ("a.jsonl", '{"id": 1}\n{"text": "a"}', "Line 1 of a.jsonl has no column 'text'"),
        ("a.docx", "PK\x03\x04", "a.docx is cut short or damaged"),
        ("a.txt", " \n\n", "contain no text"),
        ("a.npy", "no ids", "token ids"),
        ("books/a.xml", "<book/>", r"contains no texts.*a\.xml"),
    ],
)
def test_bad_data_is_named_and_leaves_nothing_behind(name, content, message, tmp_path):
    write_files(tmp_path, {name: content})
    with pytest.raises(ModelError, match=message):
        tune(DATA / "rwkv4", tmp_path, data=tmp_path / name.split("/")[0])
    assert not (tmp_path / "out").exists()


@given(st.text("aя\r\n猫 ", max_size=30), st.sampled_from(["utf-8", "utf-16"]), st.integers(1, 5))
def test_decoding_in_blocks_equals_decoding_at_once(text, encoding, size):
    raw = (text + "\x1a").encode(encoding)
    blocks = [raw[start : start + size] for start in range(0, len(raw), size)]
    assert "".join(decode_blocks(blocks, "file", encoding)) == decode(raw, "file", encoding)


@pytest.mark.parametrize(
    "name", ["rugpt2-fp16", "rugpt3", "dynamicconv", "sentencepiece", "add-bos-token", "rwkv-world"]
)
def test_a_document_in_parts_has_the_ids_of_the_whole(name, tmp_path, monkeypatch):
    for limit in ("PART", "_BLOCK", "_FIRST_BLOCK"):
        monkeypatch.setattr(reader, limit, 41)
    monkeypatch.setattr(tidying, "_PART", 41)
    tokenizer = (
        load_fixture(name) if (DATA / name).is_dir() else model.load(saved_path(name))
    ).tokenizer
    text = "  " + "\n\n".join(sentences(9, RUSSIAN) + sentences(9))
    path = text_file(tmp_path, ["", " ", text, ""])
    with selected(path) as selection:
        document = next(selection.documents(selection.training[0]))
        parts = list(Encoder(tokenizer, False).encode(document))
    assert len(parts) > 8
    assert [i for part in parts for i in part] == [*tokenizer.encode(text), tokenizer.end_ids[0]]


def test_each_document_ends_with_one_end_token(tmp_path):
    tokenizer = open_tokenizer(TOKENIZER, 320)
    write_files(tmp_path, {"a.txt": "one\ntwo\n", "b.txt": "", "c.txt": "three<|endoftext|>\n"})
    np.save(tmp_path / "d.npy", np.array(tokenizer.encode("four"), np.uint16))
    with selected(*sorted(tmp_path.iterdir())) as selection:
        write_corpus(tmp_path, selection, tokenizer, Options(), lambda: None)
    corpus = Corpus.open(tmp_path)
    text = tokenizer.decode(corpus.read(0, corpus.ends[-1]).tolist())
    assert text == "one\ntwo<|endoftext|>three<|endoftext|>four"
    for content, message in (("{", "not valid JSON"), ('{"format": 3}', "newer")):
        with pytest.raises(ModelError, match=message):
            Corpus.open(write_files(tmp_path, {"corpus.json": content}))


@settings(max_examples=200)
@given(
    st.lists(st.integers(2, 400), min_size=1, max_size=30),
    st.integers(1, 500),
    st.booleans(),
    st.sampled_from([0, 0.05, 0.9]),
)
def test_every_token_is_a_target_once_and_none_held_out_is_trained_on(
    lengths, block, by_line, share
):
    ends = np.cumsum(lengths)
    samples = Samples.of(
        Corpus(None, ends, len(ends), Chats.open(None, 0, None)),
        block,
        Options(line_by_line=by_line, held_out=share),
    )
    spans = [*samples.training, *samples.held_out]
    firsts = {0, *ends} if by_line else {0}
    assert sorted(t for a, b in spans for t in range(a + 1, b)) == sorted(
        set(range(ends[-1])) - firsts
    )
    assert samples.longest <= block and targets_in(samples.training) > 0
    if not by_line:
        can_spare_a_sample = len(spans) > 1 and round(share * len(spans)) > 0
        can_spare_a_part = share > 0 and ends[-1] - 1 >= 200
        assert bool(len(samples.held_out)) == (can_spare_a_sample or can_spare_a_part)
