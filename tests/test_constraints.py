"""Output under a JSON schema, a regex or a grammar."""

import csv
import json
import re
from datetime import date, datetime

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import model
from benchmarks.chat import SCHEMAS
from model import ModelError
from model.backends import sampling
from model.backends.draws import bitmask_of, flags_of
from model.generation.constraints.matching import without
from tests.support import PROMPT, RUGPT2, load_fixture, saved_path, write_files
from tests.test_sampling import case

HOT = {"temperature": 1.5, "top_k": 0, "top_p": 1, "seed": 0}


@pytest.fixture(scope="module")
def loaded(source):
    return model.load(source, device="cpu")


@pytest.mark.parametrize("own", SCHEMAS, ids=lambda own: " ".join(own["properties"]))
def test_every_sample_fits_its_schema_unless_it_is_marked_as_cut_off(own, loaded, notices):
    schema = {"type": "object", "required": list(own["properties"])} | own
    samples = loaded.generate("a", json_schema=schema, num_samples=16, max_new_tokens=150, **HOT)
    assert [s.cut_off for s in samples] == [s.finish_reason == "length" for s in samples]
    assert any("reached the length limit" in notice for notice in notices) == any(
        s.cut_off for s in samples
    )
    whole = [json.loads(sample.text) for sample in samples if not sample.cut_off]
    for value in whole:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    assert len(whole) > 1 and all(value.keys() == own["properties"].keys() for value in whole)


TOKENIZERS = {
    "youtokentome": lambda: load_fixture("rugpt2-fp16"),
    "rugpt3": lambda: load_fixture("rugpt3"),
    "torch": lambda: load_fixture("rugpt3", backend="torch"),
    "rwkv": lambda: load_fixture("rwkv4"),
    "fairseq": lambda: load_fixture("lightconv"),
    **{
        name: (lambda name=name: model.load(saved_path(name)))
        for name in ("sentencepiece", "bert-vocab-txt", "nanogpt", "rwkv-world")
    },
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_every_tokenizer_keeps_to_a_regex_whatever_it_does_with_spaces(name):
    loaded = TOKENIZERS[name]()
    texts = (loaded.decode([token]) for token in range(loaded.tokenizer.size))
    one, other = [text for text in texts if text.isalpha()][-2:]
    pattern = f"{one}( {other}| {one}){{1,3}}"
    for prompt in ("", one, f"{one} "):
        samples = loaded.generate(prompt, regex=pattern, num_samples=6, **HOT)
        assert all(re.fullmatch(pattern, s.text) and s.finish_reason == "eos" for s in samples)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "num_samples": 3},
        {"greedy": True},
        {"preset": "story", "stop": "a", "tidy_spaces": True},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 100},
    ],
)
def test_no_other_setting_breaks_the_form(settings, loaded):
    grammar = 'root ::= word (" , " word){3} "."\nword ::= "aa" | "кот"'
    for sample in loaded.generate(PROMPT, grammar=grammar, seed=1, **settings):
        assert re.fullmatch(r"(aa|кот)( , (aa|кот)){3}\.", sample.text) and not sample.cut_off


def test_bans_still_hold_and_a_pattern_keeps_its_own_first_space(loaded):
    samples = loaded.generate("a", regex=" [ax]\\.", ban="a", num_samples=9, **HOT)
    assert {sample.text for sample in samples} == {" x."}


def test_a_pydantic_model_serves_as_a_schema_and_a_stream_gives_the_same_text(loaded):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=4)
        tame: bool

    [sample] = loaded.generate("a", json_schema=Pet, seed=3)
    assert (
        Pet.model_validate_json(sample.text)
        and "".join(loaded.stream("a", json_schema=Pet, seed=3)) == sample.text
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": "{"}, "line 1"),
        ({"json_schema": "[]"}, "not a JSON object"),
        (
            {
                "json_schema": {
                    "type": "array",
                    "uniqueItems": True,
                    "x-guidance": {"lenient": True},
                }
            },
            "uniqueItems",
        ),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "no text"),
        ({"json_schema": {"description": "a" * 200_000}}, "at most"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(2000)), True)}}, "properties"),
        ({"json_schema": {"multipleOf": 999_983}}, "multipleOf"),
        ({"json_schema": "[" * 9000}, "recursion"),
        ({"json_schema": {"const": 10**20}}, "beyond"),
        ({"json_schema": {"required": True}}, "not a list"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"grammar": "root ::= other"}, "other"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "only one"),
    ],
    ids=range(15),
)
def test_an_unusable_constraint_is_refused_with_its_cause(settings, cause, loaded):
    with pytest.raises(ModelError, match=cause):
        loaded.generate("a", **settings)


def test_dates_digits_and_large_bounds_are_such_as_a_validator_takes(loaded):
    def texts(**constraint):
        return [sample.text for sample in loaded.generate("a", num_samples=48, **HOT | constraint)]

    for text in texts(
        json_schema={"type": "string", "format": "date-time"}, logit_bias={loaded.encode("6")[0]: 4}
    ):
        assert datetime.fromisoformat(json.loads(text))
    for text in texts(
        json_schema={"type": "string", "format": "date"},
        logit_bias={loaded.encode(c)[0]: 5 for c in "029"},
    ):
        assert date.fromisoformat(json.loads(text))
    assert all(map(str.isascii, texts(regex=r"\d\d")))
    assert (
        max(
            map(
                int,
                texts(json_schema={"type": "integer", "minimum": 2**53 - 3, "maximum": 2**53 + 3}),
            )
        )
        < 2**53
    )


def test_a_vocabulary_that_cannot_write_the_text_says_so(rugpt2):
    with pytest.raises(ModelError, match="vocabulary"):
        rugpt2.generate(PROMPT, regex="кот 猫")


@pytest.mark.windows
def test_a_batch_fills_a_table_marks_what_is_cut_off_and_resumes(cli, source, tmp_path):
    schema = {"type": "object", "properties": {"цвет": {"enum": ["рыжий"]}}, "required": ["цвет"]}
    write_files(tmp_path, {"p.txt": "one\ntwo"})
    (tmp_path / "s.json").write_text(json.dumps(schema, ensure_ascii=False), encoding="utf-16")
    batch = (
        "generate",
        "--model",
        source,
        "--input-file",
        tmp_path / "p.txt",
        "--json-schema",
        tmp_path / "s.json",
        "--seed",
        1,
    )
    assert not cli(*batch, "--output-file", tmp_path / "out.csv").code
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [json.loads(row["text"]) for row in csv.DictReader(file)] == [{"цвет": "рыжий"}] * 2
    short = *batch, "--max-new-tokens", 2
    assert all(json.loads(line)["cut_off"] for line in cli(*short, "--json").out.splitlines())
    for flags in ((), ("--resume",)):
        assert not cli(*short, "--output-file", tmp_path / "out.txt", *flags).code
        assert (tmp_path / "out.txt").read_text(encoding="utf-8").count(" [cut off]") == 2
    assert (
        "Cannot read"
        in cli("generate", *RUGPT2, "--prompt", "a", "--grammar", tmp_path / "none").err
    )


@given(st.integers(0, 10_000), st.sampled_from([20, 600, 11_001]), st.sampled_from([0.01, 0.9]))
def test_sampling_among_the_allowed_tokens_equals_masking_the_others(seed, vocab, share):
    (logits, _, draws), rng = (
        case(seed, [(model.Settings(greedy=greedy), None) for greedy in (False, True)], vocab),
        np.random.default_rng(seed),
    )
    for draw in draws:
        flags = rng.random(vocab) < share
        flags[np.setdiff1d(np.arange(vocab), draw.edits.banned)[-1]] = True
        draw.edits.allowed = bitmask_of(flags)
        left = flags_of(without(draw.edits.allowed, draw.edits.banned), vocab)
        assert np.array_equal(left, flags & ~np.isin(np.arange(vocab), draw.edits.banned))
    naive = sampling.unpack(sampling.choose_on_device(logits, draws).tolist(), draws)
    assert [choice.token for choice in sampling.choose(logits, draws)] == [
        choice.token for choice in naive
    ]
