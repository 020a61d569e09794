"""Going on from the editor's tokens, held against one long run."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.ui import continuing
from app.ui.continuing import Token
from model import Settings
from tests.support import PROMPT, load_fixture


@pytest.fixture(scope="module", params=["rugpt2-fp16", "rugpt3", "dynamicconv", "rwkv4"])
def loaded(request):
    return load_fixture(request.param)


def write(loaded, text, lead=(), pick=None, **settings):
    """The pick's text, the new text, and the new tokens."""
    requests, picked = continuing.requests(loaded, text, list(lead), pick, Settings(**settings))
    updates = list(loaded.run(requests))
    tokens = [Token(update.choice.token, update.pieces[0]) for update in updates if update.choice]
    return picked, "".join(update.text for update in updates), tokens


@given(st.lists(st.integers(1, 4), min_size=2, max_size=6), st.booleans())
@pytest.mark.slow
def test_short_runs_add_up_to_one_long_one(loaded, lengths, tidy):
    settings = {"greedy": True, "tidy_spaces": tidy, "min_new_tokens": 1}
    text, lead = "", []
    for length in lengths:
        _, more, tokens = write(loaded, PROMPT, lead, max_new_tokens=length, **settings)
        text, lead = text + more, lead + tokens
    assert (text, lead) == write(loaded, PROMPT, max_new_tokens=len(lead), **settings)[1:]


def test_half_a_character_waits_for_the_next_run():
    loaded = load_fixture("rugpt3")
    first, second = loaded.encode("Щ")
    picked, *_ = write(loaded, "кот", pick=Token(first, "\ufffd"), max_new_tokens=0)
    bias = {second: 100}
    _, text, _ = write(loaded, "кот", [Token(first, picked)], max_new_tokens=1, logit_bias=bias)
    assert (picked, text) == ("", "Щ")


@given(st.lists(st.integers(-1, 500), max_size=5), st.integers(0, 500))
def test_another_models_ids_count_for_nothing(loaded, ids, picked_id):
    lead, pick = [Token(token, " жил") for token in ids], Token(picked_id, " кот")
    [request], picked = continuing.requests(loaded, PROMPT, lead, pick, Settings())
    assert picked == " кот" and request.prompt == PROMPT + " жил" * len(ids) + " кот"
    assert loaded.decode(request.ids) == loaded.decode(loaded.prompt_ids(request.prompt))


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings_and_whole_sentences_never_cut_what_was_there(rugpt2, beams):
    *lead, pick = write(rugpt2, PROMPT, greedy=True, max_new_tokens=7)[2]
    settings = {"greedy": True, "stop": ["."], "whole_sentences": True, "num_beams": beams}
    picked, text, _ = write(rugpt2, PROMPT, lead, pick, max_new_tokens=1, **settings)
    assert (picked, text) == (" кот", " считал")


@pytest.mark.hub
def test_a_line_break_as_stop_string_gives_the_next_line(gpt2):
    poem = "Roses are red,\nViolets are blue,\nRoses are red,\nViolets are blue,"
    assert gpt2.generate(poem, greedy=True, stop="\n")[0].text == ""
    assert write(gpt2, poem, greedy=True, stop="\n")[1].lstrip("\n") not in ("", "\n")


def test_a_sample_can_be_kept_from_its_usual_beginning(rugpt2):
    [request] = rugpt2.requests([PROMPT], Settings(greedy=True, max_new_tokens=1))
    best, second = rugpt2.logits(request.ids)[-1].topk(2).indices.tolist()
    [update] = rugpt2.run([replace(request, not_first=(best,))])
    assert update.sample.ids == [second]
