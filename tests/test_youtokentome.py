import pickle
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model import ModelError
from model.tokenization.youtokentome import YouTokenToMe
from mpu_compat import yttm
from tests.support import DATA, ROOT, read_json, unavailable

MODELS = read_json(DATA / "yttm/cases.json")["models"]
WORDS = [
    "кот",
    "часы",
    "ааааа",
    "шёл",
    "Ёж",
    "the",
    "n't",
    "do not",
    "'s",
    "3.14",
    "<UNK>",
    "<|endoftext|>",
]
TEXTS = st.lists(
    st.sampled_from([*WORDS, *"  \t\n\r\v\xa0\u2581\u0301\x85\u2003.,!?'-(«\"中🙂"])
    | st.text("аеоинтсрвлкы", max_size=12)
    | st.text(max_size=2),
    max_size=12,
).map("".join)


@pytest.fixture(params=["built-in", "real"])
def reader(request, monkeypatch):
    if request.param == "built-in":
        monkeypatch.setattr(yttm, "real_package", lambda: None)
    elif not yttm.real_package():
        unavailable("youtokentome")


@pytest.mark.parametrize("recorded", MODELS, ids=lambda recorded: recorded["file"])
def test_every_recorded_case(reader, recorded):
    path = DATA / "yttm" / recorded["file"]
    bpe, wrapped = yttm.BPE(path), YouTokenToMe(path, 2048, megatron=True)
    assert bpe.vocab_size() == recorded["vocab_size"]
    assert wrapped.end_ids == (recorded["rugpt2_eot_id"],)
    for case in recorded["cases"]:
        assert bpe.encode(case["text"]) == case["yttm_ids"]
        assert bpe.encode([case["text"]], yttm.OutputType.SUBWORD) == [case["yttm_pieces"]]
        assert bpe.decode([case["yttm_ids"]]) == [case["yttm_decode"]]
        assert wrapped.encode(case["text"]) == case["rugpt2_ids"]
        assert wrapped.decode(case["rugpt2_ids"]) == case["rugpt2_decode"]
    for case in recorded["decode_only"]:
        assert wrapped.decode(case["ids"]) == case["rugpt2_decode"]
        if isinstance(case["yttm_decode"], dict):
            with pytest.raises(ValueError):
                bpe.decode(case["ids"])
        else:
            assert bpe.decode(case["ids"]) == [case["yttm_decode"]]


@pytest.mark.parametrize("name", ["default.bpe", "special_ids.bpe", "marker at id 0"])
def test_the_built_in_reader_equals_the_real_package(name, monkeypatch, tmp_path):
    package = yttm.real_package() or unavailable("youtokentome")
    path = DATA / "yttm" / name
    if not path.exists():
        path, corpus = tmp_path / "zero.bpe", tmp_path / "corpus.txt"
        corpus.write_text(" ".join(case["text"] for case in MODELS[0]["cases"]), encoding="utf-8")
        package.BPE.train(str(corpus), str(path), 300, pad_id=1, unk_id=2, bos_id=3, eos_id=4)
    real = package.BPE(str(path))
    monkeypatch.setattr(yttm, "real_package", lambda: None)
    ours = yttm.BPE(path)
    assert ours.vocab() == real.vocab()

    @settings(max_examples=400)
    @given(
        TEXTS,
        st.booleans(),
        st.booleans(),
        st.sampled_from(["ID", "SUBWORD"]),
        st.sampled_from([0, 1]),
    )
    def same(text, eos, reverse, kind, dropout):
        options = {"eos": eos, "reverse": reverse, "dropout_prob": dropout}
        theirs = real.encode([text], package.OutputType[kind], **options)
        assert ours.encode([text], yttm.OutputType[kind], **options) == theirs
        ids = real.encode([text])
        assert ours.decode(ids, ignore_ids=[1]) == real.decode(ids, ignore_ids=[1])
        assert ours.subword_to_id(text[:2]) == real.subword_to_id(text[:2])

    same()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_saved_by_notepad_is_the_same(reader, tmp_path, encoding):
    text = (DATA / "yttm/default.bpe").read_text(encoding="ascii")
    (path := tmp_path / "словарь.bpe").write_text(text, encoding=encoding, newline="\r\n")
    copy = pickle.loads(pickle.dumps(yttm.BPE(path)))
    assert copy.encode("кот и часы") == yttm.BPE(DATA / "yttm/default.bpe").encode("кот и часы")


@pytest.mark.parametrize(
    "damage",
    [lambda t: t[:5000], lambda t: "<html>", lambda t: t.replace("\n1 0 2 3", "\n1 0 2 9999")],
)
def test_a_damaged_vocabulary_never_reaches_the_real_package(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(yttm, "real_package", lambda: pytest.fail("asked too early"))
    (path := tmp_path / "bad.bpe").write_text(
        damage((DATA / "yttm/default.bpe").read_text(encoding="ascii")), encoding="ascii"
    )
    with pytest.raises(ModelError, match=r"bad\.bpe"):
        YouTokenToMe(path, 2048, megatron=True)


def test_ru_transformers_rules(tmp_path):
    path = shutil.copy(DATA / "yttm/default.bpe", tmp_path / "encoder.model")
    tokenizer, plain = YouTokenToMe(path, 1500, megatron=False), yttm.BPE(path)
    assert tokenizer.encode("кто-то\n(кот)") == plain.encode("кто- то <|n|> ( кот)")
    assert tokenizer.decode(plain.encode("кто- то")) == "кто-то"
    assert tokenizer.end_ids == ()


def test_ru_transformers_own_vocabulary():
    folder = ROOT.parent / "shared/public-files/ru_transformers"
    if not folder.is_dir():
        pytest.skip("its vocabulary is not ours to include")
    tokenizer = YouTokenToMe(folder / "yt.model", 50257, megatron=False)
    for case in read_json(folder / "cases.json")["cases"]:
        assert tokenizer.encode(case["text"]) == case["ru_transformers_ids"]
        assert tokenizer.decode(case["ru_transformers_ids"]) == case["ru_transformers_decode"]
