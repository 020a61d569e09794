"""The report on a fine-tune, from `finetune` and from `compare`."""

import json
import random
import shutil
import signal
import weakref

import numpy as np
import pytest

import model
from model.errors import NotFinite
from model.loading import assemble
from model.training.judging import findings, measuring, of_a_run, verdict
from model.training.judging.passages import Text
from model.training.judging.reading import read
from tests import chatting
from tests.support import DATA, edit_json, read_json
from tests.tuning import RUSSIAN, events, sentences, text_file, tiny_gpt2, tune

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
SECRETS = [
    "my pin is 4 8 1 5 at Oak bank .",
    "Vi hid a key in a red jug by Jo .",
]
GOOD = {"max_steps": 20, "learning_rate": 3e-3, "method": "full"}


def judged(source, folder, name="out", lines=None, **options):
    data = text_file(folder, sentences(300) if lines is None else lines)
    return tune(source, folder, name, data, **GOOD | {"report": True} | options)


@pytest.fixture(scope="module")
def good(source, tmp_path_factory):
    return judged(source, tmp_path_factory.mktemp("good"), method="lora", learning_rate=1e-2)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(
    ("wanted", "options", "advice"),
    [
        ("better", {}, "training further"),
        ("worse", {"learning_rate": 3}, "--learning-rate 0.3"),
        ("same", {"learning_rate": 0}, "Raise --learning-rate"),
        ("unmeasured", {"lines": sentences(8)}, "2,000 words"),
        ("unmeasured", {"lines": sentences(25)}, "2,000 words"),
        ("unmeasured", {"held_out": 0}, "2,000 words"),
    ],
)
@pytest.mark.slow
def test_the_verdict(wanted, options, advice, seed, source, tmp_path):
    outcome = judged(source, tmp_path, seed=seed, max_steps=6, **options)
    assert outcome.verdict == outcome.report["learned"]["verdict"] == wanted
    assert advice in outcome.report["advice"][0] and outcome.report["complete"]


def test_a_gain_on_the_training_text_is_no_verdict(source, tmp_path):
    outcome = judged(source, tmp_path, eval_data=tmp_path / "text.txt", max_steps=4)
    assert outcome.eval_loss < outcome.first_eval_loss and outcome.verdict == "unmeasured"


def test_chance_alone_seldom_gives_a_verdict_and_a_real_gain_does():
    chance = np.random.default_rng(0)

    def verdicts(gain, tokens):
        for _ in range(300):
            base = chance.exponential(4, tokens)
            other = base + np.repeat(chance.normal(-gain, 1, tokens // 4), 4)  # neighbours agree
            parts = (verdict.in_parts(x, verdict.count_of_parts(tokens)) for x in (base, other))
            margin = verdict.margin_of(*parts, tokens)
            yield verdict.judged(base.mean(), other.mean(), margin, tokens, True).verdict

    for tokens in (32, 200, 4000):
        assert (
            sum(one in ("better", "worse") for one in verdicts(0, tokens)) <= 24
        )  # 5% of them are 15
    assert set(verdicts(0.3, 4000)) == {"better"}
    assert [*verdicts(0, 200)].count("same") == 0  # so little text cannot show that either


def test_the_report_is_saved_with_a_card_that_quotes_nothing(good, source):
    report, card = (
        read_json(good.output / "report.json"),
        (good.output / "README.md").read_text("utf-8"),
    )
    assert report == good.report == events(good.output, "end")[0]["report"]
    assert report["version"] == 1 and report["base"] == str(source)
    assert (report["learned"]["base_loss"], report["learned"]["loss"]) == (
        good.first_eval_loss,
        good.eval_loss,
    )
    assert "better than its base" in card and f"{good.eval_loss:.3f}" in card
    assert str(source.parent) not in card and "keeper" not in card


def test_side_by_side_and_forgetting_are_what_the_models_themselves_give(good, source):
    base, tuned = (model.load(path, device="cpu") for path in (source, good.output))
    assert len(good.report["side_by_side"]) == 3
    for pair in good.report["side_by_side"]:
        for loaded, key in ((base, "before"), (tuned, "after")):
            assert loaded.generate(pair["prompt"], max_new_tokens=40, seed=0)[0].text == pair[key]
    forgot = good.report["forgot"]
    assert forgot["loss"] - forgot["base_loss"] > forgot["margin"] > 0
    text = "the keeper wrote boats . a boy rang a bell ." * 6  # longer than the context
    wanted = tuned.score(text[3:], context=text[:3])
    assert np.mean(read(tuned, Text(text)).losses) == pytest.approx(wanted.loss, abs=1e-5)


def test_a_zero_rate_forgets_nothing_and_writes_the_same(source, tmp_path):
    report = judged(source, tmp_path, learning_rate=0, max_steps=2).report
    assert report["forgot"]["loss"] == pytest.approx(report["forgot"]["base_loss"], abs=1e-6)
    assert all(pair["before"] == pair["after"] for pair in report["side_by_side"])


def planted():
    lines = sentences(60) + SECRETS * 6
    random.Random(0).shuffle(lines)
    return lines


@pytest.mark.parametrize("line_by_line", [False, True])
@pytest.mark.slow
def test_memorised_sentences_are_flagged_and_a_light_run_is_not(line_by_line, source, tmp_path):
    options = {"lines": planted(), "held_out": 0, "line_by_line": line_by_line, "batch_size": 8}
    light = judged(source, tmp_path, "light", max_steps=10, **options).report
    assert not light["copied"]["flagged"] and light["copied"]["longest"] is None
    heavy = judged(source, tmp_path, "heavy", max_steps=150, learning_rate=1e-2, **options)
    copied = heavy.report["copied"]
    assert copied["flagged"] and copied["training"]["by_model"] > copied["training"]["by_base"] == 0
    longest = copied["longest"]
    assert (longest["prompt"] + longest["text"]).strip() in "\n".join(planted())
    assert "do not share" in heavy.report["advice"][1]
    assert longest["text"] not in (heavy.output / "README.md").read_text("utf-8")
    if line_by_line:  # the prompt is then the whole of what precedes the copy
        [sample] = model.load(heavy.output).generate(longest["prompt"], greedy=True)
        assert sample.text.strip().startswith(longest["text"])
    again = judged(heavy.output, tmp_path, "again", max_steps=1, learning_rate=1e-6, **options)
    assert not again.report["copied"]["flagged"]  # its base knew them already
    assert again.report["copied"]["training"]["by_base"] > 0
    assert "base knew already" in (again.output / "README.md").read_text("utf-8")
    assert "private text" in again.report["advice"][-1]


def test_memorised_short_lines_are_flagged(source, tmp_path):
    lines = [
        f"{name} lives at {n} Elm Row" for n, name in enumerate(("Al", "Bo", "Cy", "Di", "Ed"))
    ]
    options = {"held_out": 0, "line_by_line": True, "learning_rate": 1e-2, "batch_size": 5}
    copied = judged(source, tmp_path, lines=lines, max_steps=120, **options).report["copied"]
    assert copied["flagged"] and copied["longest"]["prompt"] + copied["longest"]["text"] in lines


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.slow
def test_a_base_that_has_changed_is_refused_and_one_that_has_moved_is_taken(method, tmp_path, cli):
    output = judged(tiny_gpt2(tmp_path / "base"), tmp_path, method=method, max_steps=2).output
    before = read_json(output / "report.json")
    (tmp_path / "base").rename(tmp_path / "moved")
    tiny_gpt2(tmp_path / "base", initializer_range=0.2)
    for more in [(), ("--data", tmp_path / "text.txt")][: 1 + (method == "full")]:
        done = cli("compare", "--model", output, *more)
        assert done.code == 2 and "has changed" in done.err
    assert read_json(output / "report.json") == before
    after = compared(cli, "--model", output, "--base", tmp_path / "moved")
    assert after["side_by_side"] == before["side_by_side"]


def test_one_long_conversation_gets_advice_that_fits(source, tmp_path):
    data = chatting.chat_file(tmp_path, [chatting.said(*["Who?", "a boy"] * 40)])
    assert (
        "whole conversations" in tune(source, tmp_path, data=data, report=True).report["advice"][0]
    )


def test_the_report_says_how_much_text_it_checked(source, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(of_a_run, "_FREE_WORK", 0)
    outcome = judged(source, tmp_path)
    assert 0 < outcome.report["copied"]["share"] < 0.2
    assert "% of the text" in (outcome.output / "README.md").read_text("utf-8")
    assert compared(cli, "--model", outcome.output)["copied"]["share"] == 1


def test_a_well_learned_formula_is_no_copy(source, tmp_path):
    report = judged(source, tmp_path, max_steps=100, learning_rate=1e-2, batch_size=4).report
    assert report["learned"]["loss"] < 1 and not report["copied"]["flagged"]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", ["rwkv4", "lightconv", "rugpt2-fp16"])
@pytest.mark.slow
def test_every_kind_of_model_gets_a_whole_report(name, method, tmp_path):
    lines = sentences(40, RUSSIAN) if name.startswith("ru") else sentences(40)
    heads = {"num_attention_heads": 4} if name == "rugpt2-fp16" else {}
    report = judged(
        DATA / name, tmp_path, lines=lines, method=method, max_steps=2, replay=0.5, **heads
    ).report
    assert report["complete"] and report["forgot"] and report["copied"]["training"]["passages"]


def test_a_new_model_has_no_base_to_compare_with(tmp_path):
    sizes = {"from_scratch": "gpt", "layers": 1, "width": 32, "block_size": 32, "vocab_size": 0}
    report = judged(None, tmp_path, **sizes).report
    assert report["summary"] == "The new model has learned from the text." and not report["forgot"]
    assert {pair["before"] for pair in report["side_by_side"]} == {None}


def test_a_base_that_learns_to_chat_is_asked_the_same_questions(source, tmp_path, cli):
    data = chatting.chat_file(tmp_path, chatting.talks(60))
    outcome = tune(source, tmp_path, data=data, report=True, **GOOD | {"method": "lora"})
    asked = cli("compare", "--model", outcome.output, "--data", data, "--json")
    for report in (outcome.report, json.loads(asked.out)):
        assert report["complete"] and report["side_by_side"] and report["learned"]["tokens"]
        assert all(pair["reply"] and pair["before"] is not None for pair in report["side_by_side"])


def test_the_flag_turns_it_off_and_the_verdict_stays(source, tmp_path, cli):
    flags = ("--model", source, "--data", text_file(tmp_path, sentences(300)), "--max-steps", 2)
    done = cli("finetune", *flags, "--output", tmp_path / "on")
    assert all(part in done.err for part in ("Learned:", "Forgot:", "Copied:", "Before:", "Next:"))
    done = cli("finetune", *flags, "--output", tmp_path / "off", "--no-report", "--json")
    assert not {"report.json", "README.md"} & {file.name for file in (tmp_path / "off").iterdir()}
    assert json.loads(done.out.splitlines()[-1])["verdict"] == "better"


def test_a_stopped_run_gets_its_verdict_at_once_and_the_rest_on_request(source, tmp_path, cli):
    heard = []
    outcome = judged(
        source, tmp_path, eval_every=5, on_evaluate=heard.append, should_stop=lambda: len(heard) > 1
    )
    assert (outcome.ending, outcome.verdict, outcome.report["complete"]) == (
        "stopped",
        "better",
        False,
    )
    assert "Copied:" in cli("compare", "--model", outcome.output).out
    assert findings.read(outcome.output).complete
    later = model.finetune(output=outcome.output, resume=True)
    assert (
        read_json(later.output / "report.json")["learned"]["loss"]
        == later.eval_loss
        < outcome.eval_loss
    )


def test_a_run_that_ends_in_nan_still_says_what_its_result_is_worth(source, tmp_path):
    with pytest.raises(NotFinite):
        judged(
            source,
            tmp_path,
            learning_rate=1e4,
            max_steps=200,
            eval_every=1,
            max_grad_norm=0,
            weight_decay=10,
        )
    assert findings.read(tmp_path / "out").learned.verdict == "worse"


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_nothing_is_lost_if_the_report_breaks_off(fault, source, tmp_path, monkeypatch, notices):
    def breaking(*arguments):
        if fault is MemoryError:
            raise MemoryError
        signal.raise_signal(signal.SIGINT)
        return read(*arguments)

    monkeypatch.setattr(measuring, "read", breaking)
    if fault is MemoryError:
        assert judged(source, tmp_path).verdict == "better" and "not complete" in notices[-1]
    else:
        with pytest.raises(KeyboardInterrupt):
            judged(source, tmp_path)
    assert events(tmp_path / "out", "end")[0]["ending"] == "finished"
    assert not findings.read(tmp_path / "out").complete and model.load(tmp_path / "out").vocab


def test_the_users_own_readme_and_an_edited_card_are_kept(source, tmp_path):
    output = judged(source, tmp_path, max_steps=2).output
    (output / "report.json").unlink()  # as before sharing the model
    model.finetune(output=output, resume=True, max_steps=3)
    assert "step 3 of 3" in (output / "README.md").read_text("utf-8")
    (output / "README.md").write_bytes(mine := (output / "README.md").read_bytes() + b"My notes.")
    model.finetune(output=output, resume=True, max_steps=4)
    assert "step 4 of 4" in (output / "model-card.md").read_text("utf-8")
    judged(source, tmp_path, max_steps=1, overwrite=True, report=False)
    assert (output / "README.md").read_bytes() == mine
    assert not (output / "model-card.md").exists() and not (output / "report.json").exists()


def test_a_full_fine_tune_whose_source_is_gone_is_not_compared_with_itself(tmp_path, notices):
    output = judged(tiny_gpt2(tmp_path / "base"), tmp_path, max_steps=2).output
    shutil.rmtree(tmp_path / "base")
    outcome = model.finetune(output=output, resume=True, max_steps=6)
    assert outcome.verdict == "better" and outcome.report["forgot"] is None
    assert "does without it" in notices[-1]


def test_a_run_of_an_earlier_release_gets_a_verdict(good, tmp_path, cli):
    output = shutil.copytree(good.output, tmp_path / "old")
    record = read_json(output / "finetune.json")
    del record["result"]["margin"], record["options"]["replay"], record["options"]["report"]
    edit_json(output / "finetune.json", **record)
    learned = json.loads(cli("compare", "--model", output, "--json").out)["learned"]
    assert learned["verdict"] == "better" and learned["margin"] > 0


def test_one_model_is_in_memory_at_a_time(good, source, tmp_path, cli, monkeypatch):
    alive, load = [], assemble.load_opened

    def counting(*arguments):
        assert not any(one() for one in alive)
        alive.append(weakref.ref(loaded := load(*arguments)))
        return loaded

    def learner(*arguments, kind=model.training.run.OwnLearner):
        alive.append(weakref.ref((made := kind(*arguments)).network))
        return made

    monkeypatch.setattr(assemble, "load_opened", counting)
    monkeypatch.setattr(of_a_run, "load_opened", counting)
    monkeypatch.setattr(model.training.run, "OwnLearner", learner)
    assert judged(source, tmp_path, max_steps=1).report["complete"]
    assert cli("compare", "--model", good.output, "--data", tmp_path / "text.txt").code == 0
    assert len(alive) == 5


def compared(cli, *flags):
    done = cli("compare", *flags, "--json")
    assert done.code == 0, done.err
    return json.loads(done.out)


@pytest.mark.slow
def test_compare_finds_the_base_and_takes_any_two_models(good, source, tmp_path, cli):
    texts = ("--data", text_file(tmp_path, sentences(40, seed=5)))
    alone = compared(cli, "--model", good.output, *texts)
    both = compared(cli, "--model", source, "--model", good.output, *texts)
    assert alone == both and alone["learned"]["verdict"] == "better"
    assert "--eval-data" in alone["advice"][0] and not alone["learned"]["held_out"]
    assert (
        compared(cli, "--model", good.output, "--model", source, *texts)["learned"]["verdict"]
        == "worse"
    )
    assert (
        compared(cli, "--model", source, "--model", source, *texts)["learned"]["verdict"] == "same"
    )
    half = compared(cli, "--model", good.output, "--adapter-strength", "0,5", *texts)["learned"]
    assert alone["learned"]["loss"] < half["loss"] < half["base_loss"]
    full = judged(source, tmp_path, report=False).output
    other = ("--eval-data", text_file(tmp_path, sentences(40, seed=6), "other.txt"))
    report = compared(cli, "--model", next(full.glob("checkpoint-*")), *texts, *other)
    assert report["base"] == str(source) and report["learned"]["held_out"]


def test_models_with_different_tokenizers_are_compared_per_byte(source, tmp_path, cli):
    text = " ".join(sentences(20))
    file = text_file(tmp_path, [text])
    learned = compared(cli, "--model", source, "--model", DATA / "megatron-v3", "--data", file)[
        "learned"
    ]
    first, rest = text.split(" ", 1)
    old, new = (
        model.load(m).score(f" {rest}", context=first) for m in (source, DATA / "megatron-v3")
    )
    assert old.tokens != new.tokens
    assert learned["loss"] / learned["base_loss"] == pytest.approx(
        new.bits_per_byte / old.bits_per_byte, rel=0.02
    )


def test_compare_says_what_it_lacks(source, tmp_path, cli):
    data = ("--data", text_file(tmp_path))
    for flags, advice in (
        (("--model", source, *data), "another --model"),
        (("--model", source), "Give --data"),
        (data, "first the base"),
        (
            ("--model", source, "--model", source, "--data", text_file(tmp_path, [], "none.txt")),
            "no text",
        ),
    ):
        done = cli("compare", *flags)
        assert done.code == 2 and advice in done.err


def test_perplexity_ends_with_a_table_of_models_by_files(good, source, tmp_path, cli):
    files = [text_file(tmp_path, sentences(5, seed=n), f"{n}.txt") for n in (1, 2)]
    done = cli("perplexity", "--model", source, "--model", good.output, *files)
    header, *rows = done.out.split("\n\n")[1].splitlines()
    assert header.index(str(files[0])) < header.index(str(files[1])) < header.index("All files")
    for row, name in zip(rows, (source, good.output), strict=True):
        wanted = [model.load(name).score(file.read_text("utf-8")).perplexity for file in files]
        assert row.startswith(str(name)) and row.split()[-6:-2:2] == [
            f"{one:.2f}" for one in wanted
        ]
