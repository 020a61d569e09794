import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model.tokenization import standard
from model.tokenization.continuation import Continuation
from model.tokenization.dictionary import Dictionary
from model.tokenization.tidy import tidy
from model.tokenization.youtokentome import YouTokenToMe
from tests.support import DATA
from tests.test_youtokentome import TEXTS

BYTES = standard.from_pair(DATA / "lightning/vocab.json", DATA / "lightning/merges.txt", 320, ())
RUGPT2 = YouTokenToMe(DATA / "yttm/default.bpe", 1536, megatron=True)
PHRASES = st.lists(
    st.sampled_from(
        ["кот", "кто", "то", "тоже", "из", "за", "do", "not", "n", "t", "s", "re", *"-'.,:(  \n"]
    ),
    max_size=60,
).map(" ".join)


def streamed(tokenizer, prompt, ids, **options):
    text = Continuation(tokenizer, prompt, tokenizer.encode(prompt.rstrip(" ")), **options)
    pieces = [text.push(token) for token in ids if not text.stopped] + [text.finish()]
    assert "".join(pieces) == text.text
    return text.text


@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")),
    st.text("ё中🙂 a\n", max_size=80),
)
def test_characters_split_over_tokens_come_out_whole(prompt, rest):
    assert streamed(BYTES, prompt + ".", BYTES.encode(rest)) == rest


def test_a_character_cut_short_by_the_limit_is_dropped():
    assert streamed(BYTES, "a", BYTES.encode("ё🙂")[:-1]) == "ё"


@pytest.mark.parametrize("family", ["ruGPT2", "ru_transformers", "fairseq", "tidied"])
def test_the_stream_equals_decoding_everything_at_once(family, tmp_path):
    tokenizer, polish = RUGPT2, tidy if family == "tidied" else str
    if family == "ru_transformers":
        tokenizer = YouTokenToMe(
            shutil.copy(DATA / "yttm/default.bpe", tmp_path / "encoder.model"), 1500, False
        )
    elif family == "fairseq":
        tokenizer = Dictionary(DATA / "dynamicconv/dict.txt", 2)

    @settings(max_examples=300)
    @given(TEXTS | PHRASES)
    def same(text):
        start, ids = tokenizer.encode("the"), tokenizer.encode(text)
        whole = polish(tokenizer.decode(start + ids))
        assert "the" + streamed(tokenizer, "the", ids, tidied=family == "tidied") == whole

    same()


@given(
    st.text("ab\nё", max_size=30),
    st.lists(st.text("ab\nё", min_size=1, max_size=3), min_size=1, max_size=1),
)
def test_text_ends_before_a_stop_string(text, stops):
    assert streamed(BYTES, "x", BYTES.encode(text), stops=tuple(stops)) == text.split(stops[0])[0]


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "wanted"),
    [
        (BYTES, "a ", "кот"),
        (BYTES, "a", " кот"),
        (BYTES, "a\n", " кот"),
        (RUGPT2, "кот\n", "кот"),
        (RUGPT2, "", "кот"),
        (RUGPT2, "中 '", "кот"),
    ],
)
def test_a_space_is_written_once(tokenizer, prompt, wanted):
    assert streamed(tokenizer, prompt, tokenizer.encode(" кот")) == wanted


def test_tidying_closes_particles_and_leaves_dashes():
    assert (
        tidy("кто - то сказал : « Москва - столица » ( из - за 10 : 30 )")
        == "кто-то сказал: «Москва - столица» (из-за 10:30)"
    )
    assert tidy("он - тоже") == "он - тоже"
