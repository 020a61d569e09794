import math
import threading

import pandas
import pytest
import torch

import model
from model import ModelError
from model.window import window_start
from tests.support import copy_fixture, expected, load_fixture, rewrite

PROMPT = "На старом маяке"
WILD = {"temperature": 3, "top_k": 0, "top_p": 0}


def test_a_seed_gives_the_same_text_alone_or_in_a_batch(rugpt2):
    prompts = [PROMPT, "кот", "Утром кот считал лодки, днём кот считал чаек" * 9, "кот"]
    together = rugpt2.generate(prompts, num_samples=5, max_new_tokens=30, **WILD)
    assert [s.prompt for s in together] == [p for p in prompts for _ in range(5)]
    assert len({sample.text for sample in together}) == 20
    for sample in together:
        [alone] = rugpt2.generate(sample.prompt, seed=sample.seed, max_new_tokens=30, **WILD)
        assert (alone.ids, alone.text) == (sample.ids, sample.text)


def test_each_run_has_a_new_seed(rugpt2):
    assert len({rugpt2.generate(PROMPT, max_new_tokens=1)[0].seed for _ in range(3)}) == 3


def test_the_stream_joins_up_to_the_sample_even_from_two_threads(rugpt2):
    texts = {}

    def stream(seed):
        texts[seed] = "".join(rugpt2.stream(PROMPT, seed=seed, **WILD))

    threads = [threading.Thread(target=stream, args=(seed,)) for seed in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert texts == {s.seed: s.text for s in rugpt2.generate(PROMPT, seed=0, num_samples=4, **WILD)}


def test_each_way_of_stopping_is_reported(rugpt2):
    def run(prompt=PROMPT, **settings):
        [sample] = rugpt2.generate(prompt, greedy=True, **settings)
        return sample

    assert (run(max_new_tokens=2).finish_reason, run(max_new_tokens=0).text) == ("length", "")
    stopped = run(stop=["ий к", "zzz"])
    assert (stopped.finish_reason, stopped.text) == ("stop", " жил рыж")
    ending = expected("rugpt2-fp16")["prompts"][2]["text"]
    assert (run(ending).finish_reason, run(ending).ids[-1]) == ("eos", 300)
    assert 300 not in run(ending, min_new_tokens=20).ids[:20]


def test_the_window_slides_with_one_notice(rugpt2, notices):
    prompt = expected("rugpt2-fp16")["training_text"] * 2
    [sample] = rugpt2.generate(prompt, greedy=True, min_new_tokens=100, max_new_tokens=100)
    assert len(notices) == 1 and "context of 64" in notices[0]
    ids = sample.prompt_ids + sample.ids
    for end in range(len(sample.prompt_ids), len(ids)):
        window = ids[window_start(end, 64) : end]
        assert 48 < len(window) <= 64 and rugpt2.logits(window)[-1, :300].argmax() == ids[end]


def test_a_trailing_space_changes_nothing_and_is_not_doubled(rugpt2):
    plain, spaced = rugpt2.generate([PROMPT, PROMPT + " "], greedy=True, max_new_tokens=9)
    assert spaced.prompt + spaced.text == plain.prompt + plain.text


def test_padding_rows_are_never_sampled(tmp_path):
    def favour_padding(state):
        table = state["model"]["word_embeddings.weight"]
        table[301:] = 3 * table[200:283]

    rewrite(next(copy_fixture("rugpt2-fp16", tmp_path).rglob("*.pt")), favour_padding)
    loaded = load_fixture("rugpt2-fp16", tmp_path / "copy")
    assert loaded.logits(loaded.encode(PROMPT))[-1].argmax() > 300
    for settings in ({"greedy": True}, {"num_samples": 8, **WILD}):
        assert max(max(sample.ids) for sample in loaded.generate(PROMPT, **settings)) <= 300


def test_a_ban_on_every_token_is_lifted():
    loaded = load_fixture("lightconv")
    [sample] = loaded.generate("", no_repeat_ngram_size=1, min_new_tokens=300, max_new_tokens=300)
    assert len(sample.ids) == 300 and 1 not in sample.ids


def test_continuing_retrying_and_editing_reuse_the_cache(monkeypatch):
    loaded, fed = load_fixture("rugpt2-fp16"), []
    forward = loaded.scheduler.backend.forward
    monkeypatch.setattr(
        loaded.scheduler.backend,
        "forward",
        lambda feeds: fed.append([len(feed.tokens) for feed in feeds]) or forward(feeds),
    )
    text = "На старом маяке жил рыжий кот. Утром кот считал"
    loaded.generate(text, num_samples=4, max_new_tokens=1)
    for again in (text, text + " кот", text + " маяке"):
        loaded.generate(again, max_new_tokens=1)
    assert fed == [[len(loaded.encode(text)) - 1], [1] * 4, [1], [1], [1]]


def test_running_out_of_memory_is_an_error_that_the_model_survives(monkeypatch):
    loaded = load_fixture("rugpt2-fp16")
    before = loaded.generate(PROMPT, seed=1, **WILD)[0].text

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Memory ran out"):
        patch.setattr(loaded.scheduler.backend, "forward", fail)
        loaded.generate("кот", num_samples=4)
    assert loaded.generate(PROMPT, seed=1, **WILD)[0].text == before


def test_scores_of_long_texts_count_every_token_once(rugpt2):
    text = expected("rugpt2-fp16")["training_text"] * 4
    ids, losses = rugpt2.encode(text), []
    for at in range(1, len(ids)):
        begin = next(b for b in range(0, len(ids), 24) if at < b + 64)
        losses.append(-rugpt2.logits(ids[begin:at])[-1].log_softmax(-1)[ids[at]].item())
    score = rugpt2.score(text, stride=24)
    assert score.tokens == len(losses) and score.loss == pytest.approx(
        sum(losses) / len(losses), abs=1e-5
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.generate(None),
        lambda m: m.generate("a" * 2_000_001),
        lambda m: m.generate("\udcff"),
        lambda m: m.stream("a", num_samples=2),
        lambda m: m.logits([]),
        lambda m: m.logits([0] * 65),
        lambda m: m.logits([384]),
        lambda m: m.decode("text"),
        lambda m: m.score(""),
        lambda m: m.score("кот и кот", stride=65),
        lambda m: model.load("./nowhere"),
        lambda m: model.load("nowhere", precision="fp64"),
        lambda m: model.load("nowhere", device="tpu"),
    ],
)
def test_faults_in_the_input_raise_model_error(rugpt2, call):
    with pytest.raises(ModelError):
        call(rugpt2)


def test_any_iterable_of_prompts_works(rugpt2):
    table = pandas.DataFrame({"prompt": [PROMPT, "кот", None]}, index=[7, 5, 3])
    column = table["prompt"].dropna()
    wanted = [sample.text for sample in rugpt2.generate([PROMPT, "кот"], seed=1)]
    for prompts in (column, column.to_numpy(str), iter(column)):
        assert [sample.text for sample in rugpt2.generate(prompts, seed=1)] == wanted
    for prompts, message in (
        (table, "one column"),
        (table["prompt"], "Prompt 3 of 3.*empty cells"),
    ):
        with pytest.raises(ModelError, match=message):
            rugpt2.generate(prompts)


@pytest.mark.parametrize("context", [PROMPT, PROMPT + " "])
def test_a_continuation_is_scored_after_its_context(rugpt2, context):
    whole = PROMPT + " жил рыжий кот"
    ids, score = rugpt2.encode(whole), rugpt2.score(whole[len(context) :], context=context)
    total = -rugpt2.logits(ids).log_softmax(-1)[range(2, 5), ids[3:]].sum().item()
    assert (score.tokens, score.bytes) == (3, len(" жил рыжий кот".encode()))
    assert score.loss == pytest.approx(total / 3, abs=1e-4)
    assert score.bits_per_byte == pytest.approx(total / math.log(2) / score.bytes, abs=1e-4)


def test_a_list_is_scored_text_by_text(rugpt2):
    texts = [" жил рыжий кот", " считал лодки"]
    assert rugpt2.score(texts) == [rugpt2.score(text) for text in texts]
    likely, unlikely = rugpt2.score(texts, context=PROMPT)
    assert likely.loss < unlikely.loss == rugpt2.score(texts, context=["кот", PROMPT])[1].loss
    with pytest.raises(ModelError, match="as many as"):
        rugpt2.score(texts, context=[PROMPT])
