import copy
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from model.checkpoints.record import TextHints
from model.tokenization import auto, standard
from model.tokenization.continuation import Continuation
from model.tokenization.declarations import Declarations
from model.tokenization.dictionary import Dictionary
from model.tokenization.tidy import tidy
from model.tokenization.youtokentome import YouTokenToMe
from tests.support import DATA
from tests.test_youtokentome import TEXTS

BYTES = auto.from_pair(
    DATA / "lightning/vocab.json", DATA / "lightning/merges.txt", 320, TextHints()
)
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
    st.lists(st.text("ab\nё", min_size=1, max_size=3), min_size=1, max_size=3),
)
@example("abaё", ["baё", "aba"])
@example("aab", ["ab", "aab"])
def test_text_ends_before_the_first_stop_string_to_appear(text, stops):
    ids, wanted = BYTES.encode(text), text
    for count in range(len(ids), 0, -1):
        so_far = BYTES.decode(ids[:count])
        if hits := [so_far.index(stop) for stop in stops if stop in so_far]:
            wanted = so_far[: min(hits)]
    assert streamed(BYTES, "x", ids, stops=tuple(stops)) == wanted


def sentencepiece_like():
    pieces = [
        "<unk>",
        "\u2581",
        "\u2581a",
        "b",
        "\u2581\u2581",
        *(f"<0x{b:02X}>" for b in "\nё".encode()),
    ]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = (
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    core.decoder = decoders.Sequence(list(steps))
    return standard.StandardTokenizer(
        "test", core, Declarations.read(DATA), len(pieces), TextHints()
    )


@pytest.mark.parametrize("tokenizer", [BYTES, RUGPT2, sentencepiece_like()], ids=lambda t: t.name)
def test_fixed_pieces_give_what_decoding_gives(tokenizer):
    decoding = copy.copy(tokenizer)
    decoding.fixed_piece = lambda token: None
    assert sum(bool(tokenizer.fixed_piece(token)) for token in range(tokenizer.size)) > 3
    tokens = st.integers(0, tokenizer.size - 1) | st.sampled_from(
        tokenizer.encode(" do not ' s, ё") or [1]
    )

    @settings(max_examples=300)
    @given(st.lists(tokens, max_size=3), st.lists(tokens, max_size=70), st.booleans())
    def same(prompt, ids, stops):
        fast, slow = (
            Continuation(t, t.decode(prompt), prompt, (" and",) * stops)
            for t in (tokenizer, decoding)
        )
        for token in ids:
            if not slow.stopped:
                assert (fast.push(token), fast.piece) == (slow.push(token), slow.piece)
        assert fast.finish() == slow.finish()

    same()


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
