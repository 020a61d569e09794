from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from model import ModelError, Settings
from model.backends import sampling
from model.backends.draws import NO_IDS
from model.generation import penalties
from model.generation.request import Request, Vocabulary
from model.presets import PRESETS, STYLE
from model.settings import parse_settings

SEEDS = st.integers(0, 2**31)
SETTINGS = st.builds(
    Settings,
    temperature=st.sampled_from([0, 0.3, 1, 1.7]),
    top_k=st.sampled_from([0, 1, 2, 40, 10**6]),
    top_p=st.sampled_from([0, 0.001, 0.5, 0.9, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    typical_p=st.sampled_from([1, 1, 0.001, 0.4, 0.95]),
    repetition_penalty=st.sampled_from([1, 0.8, 1.3]),
    no_repeat_ngram_size=st.integers(0, 4),
    presence_penalty=st.sampled_from([0, 0.5]),
    frequency_penalty=st.sampled_from([0, -0.3]),
)


def edits_after(prompt, written, chosen, vocab=600):
    vocabulary = Vocabulary(SimpleNamespace(end_ids=()), vocab, NO_IDS)
    history = penalties.Penalties(Request("", prompt, 0, chosen), vocabulary)
    for token in written:
        history.append(token)
    return history.edits(0)


def case(seed, rows, vocab=600):
    """`rows` has each one's settings, and how many alternatives it asks for."""
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(rng.normal(0, 3, (len(rows), vocab)).astype(np.float32))
    texts = rng.integers(0, 5, (len(rows), int(rng.integers(1, 30)))).tolist()
    draws = [
        sampling.Draw(chosen, edits_after(text[:3], text[3:], chosen), rng.random(), top)
        for text, (chosen, top) in zip(texts, rows)
    ]
    return logits, texts, draws


@settings(max_examples=200)
@given(SEEDS, st.lists(SETTINGS, min_size=1, max_size=3))
def test_each_filter_equals_transformers_with_each_rows_own_settings(seed, rows):
    rows = [row.model_copy(update={"presence_penalty": 0, "frequency_penalty": 0}) for row in rows]
    logits, texts, draws = case(seed, [(row, None) for row in rows])
    wanted = [by_transformers(*parts) for parts in zip(logits, texts, rows)]
    torch.testing.assert_close(sampling.filtered(logits, draws), torch.cat(wanted))


def by_transformers(logits, text, chosen):
    theirs = [(hf.RepetitionPenaltyLogitsProcessor, chosen.repetition_penalty)]
    theirs += [(hf.NoRepeatNGramLogitsProcessor, chosen.no_repeat_ngram_size)]
    if not chosen.takes_likeliest:
        theirs += [
            (hf.TemperatureLogitsWarper, chosen.temperature),
            (hf.TopKLogitsWarper, chosen.top_k),
        ]
        theirs += [(hf.TopPLogitsWarper, chosen.top_p), (hf.MinPLogitsWarper, chosen.min_p)]
        theirs += [(hf.TypicalLogitsWarper, chosen.typical_p % 1)]
    wanted = logits[None].clone()
    for processor, value in theirs:
        wanted = processor(value)(torch.tensor([text]), wanted) if value else wanted
    return wanted


@settings(max_examples=300)
@given(
    SEEDS,
    st.lists(st.tuples(SETTINGS, st.sampled_from([None, 0, 2, 25])), min_size=1, max_size=3),
    st.sampled_from([20, 600, 11_001]),
)
def test_the_cpu_sampler_equals_the_one_for_the_device(seed, rows, vocab):
    logits, _, draws = case(seed, rows, vocab)
    naive = sampling.unpack(sampling.choose_on_device(logits, draws).tolist(), draws)
    for fast, slow in zip(sampling.choose(logits, draws), naive, strict=True):
        assert fast.token == slow.token
        assert fast.logprob == pytest.approx(slow.logprob, abs=1e-4)
        assert dict(fast.alternatives) == pytest.approx(dict(slow.alternatives), abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 0, 1, 9]))), st.integers(1, 5))
def test_the_index_of_runs_equals_a_search_of_the_window(steps, size):
    index, ids, start = penalties.Ngrams(size), array("q"), 0
    for token, slide in steps:
        ids.append(token)
        start = min(start + slide, len(ids) - 1)
        seen = ids[start:].tolist()
        runs = [seen[at : at + size] for at in range(len(seen) - size + 1)]
        wanted = [run[-1] for run in runs if run[:-1] == seen[len(seen) - size + 1 :]]
        assert list(index.repeating(ids, start) or ()) == wanted


def test_penalties_look_back_no_further_than_their_window(monkeypatch):
    monkeypatch.setattr(penalties, "PENALTY_WINDOW", 3)
    chosen = Settings(repetition_penalty=2, presence_penalty=1, no_repeat_ngram_size=1)
    edits = edits_after([1], [2, 3, 4, 5], chosen)
    assert [list(ids) for ids in (edits.scaled, edits.shifted, edits.banned)] == [[3, 4, 5]] * 3


def test_tokens_are_drawn_in_proportion():
    shares, chosen = [0.1, 0.0, 0.6, 0.3], Settings(temperature=1, top_p=0)
    draws = [
        sampling.Draw(chosen, edits_after([0], [], chosen), (i + 0.5) / 100) for i in range(100)
    ]
    choices = sampling.choose(torch.tensor([shares] * 100).log(), draws)
    assert np.bincount([choice.token for choice in choices]).tolist() == [10, 0, 60, 30]


def test_presence_and_frequency_penalties_count_only_new_tokens():
    chosen = Settings(presence_penalty=1, frequency_penalty=0.25, spare_words=False)
    edits = edits_after([0], [1, 1, 2], chosen)
    assert sampling.edited(torch.zeros(1, 4), [edits]).tolist() == [[0, -1.5, -1.25, 0]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_are_caught_in_their_own_row(value):
    logits, _, draws = case(0, [(Settings(), None)] * 3)
    first, _, last = sampling.choose(logits, draws)
    logits[1, 7] = value
    assert sampling.choose(logits, draws) == [first, None, last]
    table = sampling.choose_on_device(logits, draws).tolist()
    assert sampling.unpack(table, draws) == [first, None, last]


def test_greedy_drops_the_default_penalty_but_not_one_asked_for():
    assert Settings().no_repeat_ngram_size and not Settings(greedy=True).no_repeat_ngram_size
    assert Settings(greedy=True, no_repeat_ngram_size=3).no_repeat_ngram_size == 3


@pytest.mark.parametrize(
    "values", [{}, {"greedy": True}, {"temperature": 0}, {"top_k": 1, "no_repeat_ngram_size": 6}]
)
def test_settings_behave_the_same_once_saved_and_loaded(values):
    chosen = Settings(**values)
    for again in (
        Settings(**chosen.model_dump()),
        Settings.model_validate_json(chosen.model_dump_json()),
    ):
        assert again == chosen and again.no_repeat_ngram_size == chosen.no_repeat_ngram_size


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": -1},
        {"top_p": "nan"},
        {"stop": ""},
        {"colour": 1},
        {"min_new_tokens": 999},
        {"top_k": "many"},
        {"preset": "sad"},
        {"ban": [""]},
        {"logit_bias": {1: 101}},
        {"max_length": 50},
    ],
)
def test_a_bad_setting_is_named(values):
    with pytest.raises(ModelError, match=next(iter(values))) as caught:
        parse_settings(values)
    assert caught.value.setting in (*values, "max_new_tokens", None)


def test_a_preset_lies_under_what_is_given_and_over_an_interfaces_defaults():
    defaults = {"top_k": 0, "max_new_tokens": 16}
    chosen = parse_settings({"preset": "Careful", "temperature": 0.3}, defaults)
    assert (chosen.temperature, chosen.top_k, chosen.max_new_tokens) == (0.3, 20, 16)
    assert all(set(values) <= set(STYLE) for values in PRESETS.values())


def test_transformers_names_mean_the_same():
    theirs = {"do_sample": False, "num_return_sequences": 2, "stop_strings": ["."]}
    assert parse_settings(theirs) == Settings(greedy=True, num_samples=2, stop=["."])
    with pytest.raises(ModelError, match="greedy is given twice"):
        parse_settings({"do_sample": True, "greedy": True})
