import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from model import ModelError, Settings
from model.backends import sampling
from model.settings import parse_settings

SEEDS = st.integers(0, 2**31)
SETTINGS = st.builds(
    Settings,
    temperature=st.sampled_from([0, 0.3, 1, 1.7]),
    top_k=st.sampled_from([0, 1, 2, 40, 10**6]),
    top_p=st.sampled_from([0, 0.001, 0.5, 0.9, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    repetition_penalty=st.sampled_from([1, 0.8, 1.3]),
    no_repeat_ngram_size=st.integers(0, 4),
    presence_penalty=st.sampled_from([0, 0.5]),
    frequency_penalty=st.sampled_from([0, -0.3]),
)


def case(seed, chosen, vocab=600):
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(rng.normal(0, 3, (3, vocab)).astype(np.float32))
    texts = rng.integers(0, 5, (3, int(rng.integers(1, 30))))
    bans = (sampling.repeating_ids(text, chosen.banned_run) for text in texts)
    return (
        logits,
        texts,
        [sampling.Draw(t, t[3:], ban, rng.random()) for t, ban in zip(texts, bans)],
    )


@settings(max_examples=300)
@given(SEEDS, SETTINGS)
def test_each_filter_equals_transformers(seed, chosen):
    chosen = chosen.model_copy(update={"presence_penalty": 0, "frequency_penalty": 0})
    logits, texts, draws = case(seed, chosen)
    theirs = [(hf.RepetitionPenaltyLogitsProcessor, chosen.repetition_penalty)]
    theirs += [(hf.NoRepeatNGramLogitsProcessor, chosen.no_repeat_ngram_size)]
    if not chosen.takes_likeliest:
        theirs += [
            (hf.TemperatureLogitsWarper, chosen.temperature),
            (hf.TopKLogitsWarper, chosen.top_k),
        ]
        theirs += [(hf.TopPLogitsWarper, chosen.top_p), (hf.MinPLogitsWarper, chosen.min_p)]
    wanted = logits.clone()
    for processor, value in theirs:
        wanted = processor(value)(torch.from_numpy(texts).long(), wanted) if value else wanted
    torch.testing.assert_close(sampling.filtered(logits, draws, chosen), wanted)


@settings(max_examples=300)
@given(SEEDS, SETTINGS, st.sampled_from([None, 0, 2]), st.sampled_from([20, 600, 11_001]))
def test_the_cpu_sampler_equals_the_one_for_the_device(seed, chosen, top, vocab):
    logits, _, draws = case(seed, chosen, vocab)
    naive = sampling.unpack(sampling.choose_on_device(logits, draws, chosen, top).tolist(), top)
    for fast, slow in zip(sampling.choose(logits, draws, chosen, top), naive, strict=True):
        assert fast.token == slow.token
        assert fast.logprob == pytest.approx(slow.logprob, abs=1e-4)
        assert dict(fast.alternatives) == pytest.approx(dict(slow.alternatives), abs=1e-4)


def test_tokens_are_drawn_in_proportion():
    shares, none = [0.1, 0.0, 0.6, 0.3], sampling.NO_IDS
    draws = [sampling.Draw(none, none, none, (i + 0.5) / 100) for i in range(100)]
    choices = sampling.choose(
        torch.tensor([shares] * 100).log(), draws, Settings(temperature=1, top_p=0)
    )
    assert np.bincount([choice.token for choice in choices]).tolist() == [10, 0, 60, 30]


def test_presence_and_frequency_penalties_count_only_new_tokens():
    draw = sampling.Draw(np.array([0, 1, 1, 2]), np.array([1, 1, 2]), sampling.NO_IDS, 0)
    chosen = Settings(greedy=True, presence_penalty=1, frequency_penalty=0.25)
    assert sampling.filtered(torch.zeros(1, 4), [draw], chosen).tolist() == [[0, -1.5, -1.25, 0]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_are_caught_before_sampling(value):
    logits, _, draws = case(0, Settings())
    logits[1, 7] = value
    assert sampling.choose(logits, draws, Settings()) is None
    assert (
        sampling.unpack(sampling.choose_on_device(logits, draws, Settings(), None).tolist(), None)
        is None
    )


def test_greedy_drops_the_default_penalty_but_not_one_asked_for():
    assert Settings().banned_run and not Settings(greedy=True).banned_run
    assert Settings(greedy=True, no_repeat_ngram_size=3).banned_run == 3


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": -1},
        {"top_p": "nan"},
        {"stop": ""},
        {"colour": 1},
        {"min_new_tokens": 999},
        {"top_k": "many"},
    ],
)
def test_a_bad_setting_is_named(values):
    with pytest.raises(ModelError, match=next(iter(values))):
        parse_settings(values)
