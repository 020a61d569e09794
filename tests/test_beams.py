import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from model import ModelError, Settings
from model.generation.beams import BeamSearch
from tests.support import PROMPT, load_fixture
from tests.tuning import tiny_gpt2

EVEN = {"greedy": True, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """With an end token that is often chosen."""
    folder = tiny_gpt2(tmp_path_factory.mktemp("beams"), initializer_range=0.3)
    theirs = hf.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    theirs.transformer.ln_f.bias += theirs.lm_head.weight[0]
    theirs.save_pretrained(folder)
    return model.load(folder, device="cpu"), theirs


@settings(max_examples=60)
@given(
    st.text("abc de", min_size=1, max_size=8).filter(lambda text: not text.endswith(" ")),
    st.fixed_dictionaries(
        {
            "num_beams": st.sampled_from([2, 3, 7]),
            "num_return_sequences": st.integers(1, 2),
            "length_penalty": st.sampled_from([1.0, 0.0, -1.0, 2.0]),
            "repetition_penalty": st.sampled_from([1.0, 1.4]),
            "no_repeat_ngram_size": st.sampled_from([0, 2]),
            "min_new_tokens": st.sampled_from([0, 3]),
            "max_new_tokens": st.sampled_from([3, 14]),
        }
    ),
)
def test_greedy_beams_equal_transformers(pair, prompt, options):
    ours, theirs = pair
    samples = ours.generate(prompt, do_sample=False, **options)
    ids = samples[0].prompt_ids
    rows = theirs.generate(torch.tensor([ids]), do_sample=False, pad_token_id=0, **options)
    wanted = [row[: row.index(0) + 1] if 0 in row else row for row in rows[:, len(ids) :].tolist()]
    assert [sample.ids for sample in samples] == wanted


def test_some_of_those_beams_end_early(pair):
    samples = pair[0].generate(list("abcde"), num_beams=7, num_samples=2, **EVEN)
    assert {sample.finish_reason for sample in samples} == {"eos", "length"}


@pytest.mark.parametrize("name", ["rugpt2-fp16", "rwkv4", "dynamicconv"])
def test_beams_share_caches_and_score_as_the_network_does(name, monkeypatch):
    loaded, fed = load_fixture(name), []
    backend, prompt = loaded.scheduler.backend, "кот жил на старом маяке"
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda feeds: fed.extend(feeds) or forward(feeds))
    chosen = Settings(num_beams=4, num_samples=4, length_penalty=0, **EVEN)
    ends = [update for update in loaded.run(loaded.requests([prompt], chosen)) if update.sample]
    ids = ends[0].sample.prompt_ids
    assert sum(len(feed.tokens) for feed in fed) <= len(ids) + 4 * 11
    for end in ends:
        new = end.sample.ids
        table = loaded.logits(ids + new)[len(ids) - 1 : -1].log_softmax(-1)
        assert end.score == pytest.approx(table[range(len(new)), new].sum().item(), abs=1e-3)


def test_beams_keep_bans_stops_and_sentences(rugpt2):
    def texts(**options):
        return [
            s.text for s in rugpt2.generate(PROMPT, num_beams=3, num_samples=3, **EVEN, **options)
        ]

    assert texts()[0].startswith(" жил рыжий кот.") and len(set(texts())) == 3
    assert not any("рыжий" in text for text in texts(ban="рыжий"))
    assert texts(stop=" кот")[0] == " жил рыжий"
    assert texts(whole_sentences=True)[0].endswith(".")


def test_sampled_beams_follow_their_seed(rugpt2):
    def run(seed):
        options = {"num_beams": 3, "num_samples": 2, "temperature": 5, "max_new_tokens": 8}
        return [s.text for s in rugpt2.generate([PROMPT, "кот"], seed=seed, **options)]

    assert run(1) == run(1) != run(2)


def test_the_edges_of_a_search(rugpt2):
    assert rugpt2.generate(PROMPT, num_beams=2, max_new_tokens=0)[0].text == ""
    with pytest.raises(ModelError, match="above num_beams"):
        rugpt2.generate(PROMPT, num_beams=2, num_samples=3)
    asked = iter(range(1000))
    requests = rugpt2.requests([PROMPT, "кот"], Settings(num_beams=2, min_new_tokens=99))
    [sample] = [u.sample for u in rugpt2.run(requests, lambda: next(asked) > 9) if u.sample]
    assert sample.finish_reason == "cancelled" and 0 < len(sample.ids) < 99


def test_beams_over_the_whole_vocabulary_draw_as_the_plain_way_does(rugpt2, monkeypatch):
    def texts():
        options = {"num_beams": 16, "num_samples": 16, "top_k": 0, "top_p": 1, "temperature": 3}
        return [s.text for s in rugpt2.generate(PROMPT, seed=4, max_new_tokens=6, **options)]

    fast = texts()
    monkeypatch.setattr(BeamSearch, "_gumbel_noise", lambda self, n: self._noise.gumbel(size=n))
    assert texts() == fast and len(set(fast)) > 8
