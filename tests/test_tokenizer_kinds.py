"""Vocabularies that come with no word from transformers, against their own libraries."""

import io
import json
import pickle
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import model
from model import ModelError
from model.tokenization.continuation import Continuation
from model.tokenization.sentencepiece_export import as_core
from tests.support import (
    DATA,
    ROOT,
    SAVED,
    assert_matches_saved,
    copy_fixture,
    copy_saved,
    edit_json,
    load_fixture,
    open_tokenizer,
    write_json,
)

LINES = [
    *(ROOT / "benchmarks/prose.txt").read_text(encoding="utf-8").replace("\n", " ").split(". "),
    "На старом маяке жил рыжий кот.",
    "我们 今天 去 北京 大学 。",
]
WORDS = [
    "the",
    "The",
    " ",
    "  ",
    "\n",
    "light",
    "house",
    "кот",
    "北京",
    "ﬁ",
    "é",
    "🙂",
    ".",
    "<sep>",
    "<s>",
]
texts = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)


def converted(tokenizer, folder):
    (folder / "out").mkdir()
    tokenizer.save(folder / "out")
    return hf.AutoTokenizer.from_pretrained(folder / "out")


def assert_streams_as_it_decodes(tokenizer, ids):
    stream = Continuation(tokenizer, "", ids[:1])
    written = "".join(map(stream.push, ids[1:])) + stream.finish()
    assert tokenizer.decode(ids[:1]).rstrip("\ufffd") + written == tokenizer.decode(ids)


def train_sentencepiece(path, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(written := io.BytesIO()),
        vocab_size=500 if options.get("byte_fallback") else 240,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    path.write_bytes(written.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        {"add_dummy_prefix": False, "user_defined_symbols": ["<sep>"], "bos_id": -1},
    ],
    ids=["plain", "as Llama's", "own symbols"],
)
def test_sentencepiece(kind, options, tmp_path):
    theirs = train_sentencepiece(tmp_path / "словарь.model", model_type=kind, **options)
    ours = open_tokenizer(tmp_path, theirs.vocab_size())
    exported = converted(ours, tmp_path)
    assert ours.end_ids == (theirs.eos_id(),) and exported.eos_token_id == theirs.eos_id()

    @given(texts)
    def same(text):
        ids = ours.encode(text)
        assert ids == theirs.encode(text) == exported.encode(text)
        assert ours.decode(ids) == theirs.decode(ids)
        assert_streams_as_it_decodes(ours, ids)

    same()


def test_sentencepiece_starts_a_prompt_only_where_its_trainer_did(tmp_path):
    theirs = train_sentencepiece(tmp_path / "tokenizer.model")
    size, started = theirs.vocab_size(), theirs.encode("the", add_bos=True)
    assert open_tokenizer(tmp_path, size, model_type="llama").encode("the") == started
    assert open_tokenizer(tmp_path, size, needs_start_token=True).encode("the") == started
    write_json(tmp_path / "added_tokens.json", {"<new>": size})
    ours = open_tokenizer(tmp_path, size + 1)
    assert ours.encode("the<new>") == [*started[1:], size] and ours.decode([size]) == "<new>"


@pytest.mark.windows
def test_cpm_cuts_words_first_and_keeps_spaces_and_line_breaks(tmp_path):
    marks = ["\u2583", "<eod>", "\u2582"]
    theirs = train_sentencepiece(
        tmp_path / "chinese_vocab.model", user_defined_symbols=marks, character_coverage=1
    )
    write_json(tmp_path / "vocab.json", {theirs.id_to_piece(i): i for i in range(len(theirs))})
    ours, text = open_tokenizer(tmp_path, len(theirs)), "我们今天去北京 the\n大学。"
    cut = "我们 今天 去 北京 \u2582 the \u2583 大学 。"
    assert ours.encode(text) == theirs.encode(cut)
    assert ours.decode(ours.encode(text)) == text
    assert ours.end_ids == (theirs.piece_to_id("<eod>"),)
    assert_streams_as_it_decodes(ours, ours.encode(text))
    assert converted(ours, tmp_path).encode(cut) == ours.encode(text)
    assert open_tokenizer(tmp_path / "out", len(theirs)).encode(text) == ours.encode(text)


@pytest.mark.parametrize(
    "make",
    [
        tokenizers.CharBPETokenizer,
        lambda: tokenizers.CharBPETokenizer(lowercase=True),
        tokenizers.SentencePieceBPETokenizer,
        tokenizers.ByteLevelBPETokenizer,
        tokenizers.BertWordPieceTokenizer,
        lambda: tokenizers.BertWordPieceTokenizer(lowercase=False),
    ],
    ids=["word-end", "word-end, lower case", "word-start", "bytes", "BERT", "BERT, cased"],
)
def test_what_save_model_writes_gives_the_trainers_ids(make, tmp_path):
    theirs = make()
    theirs.train_from_iterator(LINES, vocab_size=400, min_frequency=1, show_progress=False)
    theirs.save_model(str(tmp_path))
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    ours = open_tokenizer(tmp_path, theirs.get_vocab_size())
    exported = converted(ours, tmp_path)

    @given(texts)
    def same(text):
        ids = ours.encode(text)
        assert ids == theirs.encode(text).ids == exported.encode(text)
        assert_streams_as_it_decodes(ours, ids)

    same()


def test_a_bert_vocabulary_from_notepad_with_a_repeated_piece(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "北", "\u2028", "京", "a", "北", "##a"]
    (tmp_path / "vocab.txt").write_bytes((" \r\n".join(pieces) + "\r\n\r\n").encode("utf-8-sig"))
    ours = open_tokenizer(tmp_path / "vocab.txt", len(pieces))
    assert ours.encode("北京 Aa") == [9, 7, 8, 10] and ours.size == len(pieces)
    assert ours.decode([9, 7, 8, 10]) == "北京 aa"


def test_rwkv_world_takes_the_longest_piece(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)]
    longer = ["th", "the", " the", "e l", "\n\n", "  ", "кот", "ot's", ".\n", "<s"]
    pieces += [*(piece.encode() for piece in longer), "北".encode()[:2], b"\\'\""]
    lines = []
    for token, piece in enumerate(pieces, 1):
        whole = piece.decode(errors="ignore").encode() == piece
        lines.append(f"{token} {(piece.decode() if whole else piece)!r} {len(piece)}\r\n")
    (tmp_path / "rwkv_vocab_v20230424.txt").write_bytes("".join(lines).encode())
    ours = open_tokenizer(tmp_path, 272)
    exported = converted(ours, tmp_path)

    def naive(data):
        best = max((piece for piece in pieces if data.startswith(piece)), key=len, default=b"")
        return [pieces.index(best) + 1, *naive(data[len(best) :])] if data else []

    @given(texts)
    def same(text):
        ids = ours.encode(text)
        assert ids == naive(text.encode()) == exported.encode(text)
        assert ours.decode(ids) == text == exported.decode(ids)
        assert_streams_as_it_decodes(ours, ids)

    same()
    assert ours.end_ids == (0,) == (exported.eos_token_id,)
    assert exported.encode(exported.eos_token) == ours.encode(exported.eos_token)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rwkvs_character_table(encoding, tmp_path):
    table = json.dumps(dict(enumerate("\n коты")), ensure_ascii=False)
    (tmp_path / "vocab.json").write_text(table, encoding=encoding)
    ours = open_tokenizer(tmp_path, 6)
    assert ours.encode("кот\r\nты") == [2, 3, 4, 0, 4, 5] and ours.decode([4, 5, 1]) == "ты "
    assert ours.unknown_characters("Кот\r\n") == {"К"}


def test_an_unknown_character_is_named_before_anything_is_written(cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("the\n" * 40 + "Ёж\n", encoding="utf-8")
    done = cli(
        "generate", "--model", SAVED / "nanogpt/out", "--input-file", tmp_path / "prompts.txt"
    )
    assert done.code == 2 and "'Ё'" in done.err and not done.out


def test_a_meta_pkl_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a", 1: "b"}, "x": Trap()}))
    assert open_tokenizer(tmp_path, 2).encode("ba") == [1, 0] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("notes.txt", b"Just some words.\n", "not a BERT vocabulary"),
        ("thing.model", b"\x01\x02\x03 what", "not a kind of tokenizer"),
        ("thing.bpe", b"what is this", "not a kind of tokenizer"),
        ("thing.json", b'{"a": 1}', "does not describe a tokenizer"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\nIw== 2\n", "tiktoken"),
    ],
)
def test_an_unknown_file_is_not_called_damaged(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ModelError, match=message) as refusal:
        open_tokenizer(tmp_path / name, 300)
    assert "again" not in str(refusal.value) and "damaged" not in str(refusal.value)


def test_another_models_vocabulary_above_the_weights_is_named(tmp_path, cli):
    folder = copy_saved("trainer-checkpoints", tmp_path) / "run/checkpoint-500"
    flags = ("generate", "--model", folder, "--prompt", "a", "--max-new-tokens", 1)
    assert "nonsense" not in cli(*flags).err
    for name in ("vocab.json", "merges.txt"):
        (folder / name).unlink()
        shutil.copy(DATA / "lightning" / name, folder.parents[1])
    said = cli(*flags).err
    assert (
        said.count(str(folder.parents[1] / "vocab.json")) == 2
        and "where the model's embedding has" in said
    )


@pytest.mark.parametrize("name", ["rugpt2-mp2", "rugpt3", "megatron-v2-tp2"])
def test_a_vocabulary_that_padding_explains_gets_no_warning(name, tmp_path, notices):
    load_fixture(name, copy_fixture(name, tmp_path))
    assert not notices


@pytest.mark.parametrize(
    ("config", "generation", "ends"),
    [
        (200, 200, (0,)),  # carried over from a base model: an ordinary word here
        (0, [0, 200], (0, 200)),
        ([0, 200], None, (0, 200)),
        (0, 330, (0, 330)),
        (0, ["200", 201.0, True], (0, 200, 201)),
        (50256, 999, (0,)),
    ],
)
def test_end_tokens_from_both_configs(config, generation, ends, tmp_path):
    folder = copy_saved("added-eos-lost", tmp_path) / "model"
    edit_json(folder / "config.json", eos_token_id=config)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    assert model.load(folder, device="cpu").tokenizer.end_ids == ends


def test_each_stored_setting_that_goes_unused_is_named(tmp_path, notices):
    folder = copy_saved("bpe-dropout", tmp_path) / "model"
    model.load(folder, device="cpu")
    assert not notices
    settings = {"bad_words_ids": [[5]], "temperature": 0.7, "top_p": 1.0, "dola_layers": "high"}
    edit_json(folder / "generation_config.json", **settings)
    model.load(folder, device="cpu")
    assert "sets bad_words_ids, temperature, dola_layers: not used" in notices[0]


def test_a_tokenizer_in_a_folder_of_its_own(tmp_path):
    run = copy_saved("sentencepiece", tmp_path)
    (run / "tokenizer").mkdir()
    shutil.move(run / "model/spiece.model", run / "tokenizer")
    assert_matches_saved(model.load(run, device="cpu"), "sentencepiece")


def test_a_character_model_sees_the_space_that_ends_a_prompt():
    loaded = model.load(SAVED / "nanogpt/out", device="cpu")
    for sample in loaded.generate("the ", seed=0, num_samples=40, max_new_tokens=2, top_k=0):
        assert sample.prompt_ids == loaded.encode("the ") and len(sample.prompt_ids) == 4
        assert sample.text == loaded.decode(sample.ids)


def test_runs_of_spaces_with_equal_scores_are_converted_as_sentencepiece_splits_them():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(file := io.BytesIO()),
        vocab_size=120,
        model_type="bpe",
        minloglevel=2,
        remove_extra_whitespaces=False,
    )
    proto = ModelProto.FromString(file.getvalue())
    for length in range(2, 9):
        proto.pieces.add(piece="\u2581" * length, score=-1e9)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    ours = as_core(proto.SerializeToString())
    for text in (f"the{' ' * spaces}light" for spaces in range(1, 20)):
        assert ours.encode(text).ids == theirs.encode(text)
