"""The ways in which fine-tuning has gone wrong for the users of other tools."""

import multiprocessing
import re
import subprocess
import weakref

import peft
import pytest
import torch
import transformers as hf

import model
from model import ModelError
from model.training.options import Options
from model.training.planning import placement
from model.training.steps.optimiser import Optimiser
from tests.support import DATA, assert_close, read_json, saved_path
from tests.test_training_arithmetic import planner
from tests.tuning import (
    RUSSIAN,
    assert_result_is_what_was_trained,
    assert_same_state,
    events,
    held_out_loss,
    losses,
    samples_of,
    sentences,
    state,
    text_file,
    tiny_gpt2,
    tune,
)


def test_what_cannot_fit_is_refused_with_flags_that_would():
    with pytest.raises(
        ModelError, match=r"needs about 1\d\.\d GiB.*would fit: --method lora"
    ) as error:
        planner(1536, 2048, method="full").choose()
    offered = {k.replace("-", "_"): v for k, v in re.findall(r"--([\w-]+) (\w+)", str(error.value))}
    assert planner(1536, 2048, **offered).choose().block_size == 2048


def test_a_text_shorter_than_a_block_is_trained_on(source, tmp_path):
    data = text_file(tmp_path, ["the fog rang a bell"])
    outcome = tune(source, tmp_path, data=data, max_steps=40, learning_rate=0.01)
    [sample] = model.load(outcome.output).generate("the fog", greedy=True)
    assert (sample.text, sample.finish_reason) == (" rang a bell", "eos")


def test_the_default_block_is_the_models_context(source, tmp_path):
    assert events(tune(source, tmp_path).output, "start")[0]["block_size"] == 48
    with pytest.raises(ModelError, match="Give 48 at most"):
        tune(source, tmp_path, "long", block_size=49)


def test_stopping_is_learned_though_padding_has_the_end_tokens_id(source, tmp_path):
    options = {"line_by_line": True, "batch_size": 8, "max_steps": 50, "learning_rate": 0.01}
    loaded = model.load(tune(source, tmp_path, **options).output)
    assert loaded.tokenizer.end_ids == (0,)
    for sample in loaded.generate(["the keeper wrote", ""], greedy=True):
        assert sample.finish_reason == "eos" and sample.prompt + sample.text in sentences(200)


def test_accumulation_equals_one_large_batch(source, tmp_path):
    options = {"line_by_line": True, "batch_size": 7, "log_every": 1, "learning_rate": 1e-4}
    data = text_file(tmp_path, [line * (1 + n % 3) for n, line in enumerate(sentences(30))])
    whole, pieces = (
        tune(source, tmp_path, f"by {rows}", data, micro_batch_size=rows, **options).output
        for rows in (7, 1)
    )
    assert losses(pieces) == pytest.approx(losses(whole), abs=1e-5)
    assert_same_state(pieces, whole, 2e-5)


@pytest.mark.windows
@pytest.mark.parametrize("method", ["full", "lora"])
def test_resuming_keeps_the_order_of_the_data_and_the_dropout(source, method, tmp_path):
    options = {"method": method, "dropout": 0.1, "batch_size": 3, "max_steps": 12, "log_every": 2}
    whole = tune(source, tmp_path, "whole", **options).output
    seen = []
    first = tune(
        source, tmp_path, on_log=seen.append, should_stop=lambda: len(seen) == 2, **options
    )
    assert (first.ending, first.steps) == ("stopped", 4)
    assert model.finetune(output=first.output, resume=True).steps == 12
    assert events(whole, "train")[-1]["epoch"] > 1
    assert_same_state(first.output, whole)
    assert losses(first.output) == losses(whole)


def test_resuming_holds_no_second_copy_of_the_state():
    weights = {name: torch.nn.Parameter(torch.ones(3, 3)) for name in "abc"}
    saved = Optimiser(weights, Options(), False)
    sum(weights.values()).sum().backward()
    saved.step(0.1, 1)
    alive = []

    class Watched:
        def __init__(self, weight):
            self.shape, self._weight = weight.shape, weight

        def read(self):
            assert not any(tensor() is not None for tensor in alive)
            alive.append(weakref.ref(tensor := self._weight.read()))
            return tensor

    fresh = {name: torch.nn.Parameter(torch.zeros(3, 3)) for name in "abc"}
    Optimiser(fresh, Options(), False).restore({n: Watched(w) for n, w in saved.state().items()})
    assert len(alive) == 12 and torch.equal(fresh["c"], weights["c"])


def test_a_step_that_overflows_float16_changes_no_weight(source, tmp_path, monkeypatch):
    options = {"log_every": 1, "block_size": 2, "batch_size": 1}  # few tokens: large gradients
    wide = tune(source, tmp_path, "wide", **options).output
    monkeypatch.setattr(placement, "arithmetic_for", lambda format, gpu: torch.float16)
    scaled = tune(source, tmp_path, **options).output
    assert 1 < read_json(scaled / "checkpoint-3/progress.json")["loss_scale"] < 65536
    assert losses(scaled) == pytest.approx(losses(wide), abs=0.02)
    assert state(scaled)["word_embeddings.weight/step"] == 3


@pytest.mark.parametrize("method", ["full", "lora"])
def test_trained_weights_are_float32_over_a_float16_source(method, tmp_path):
    data = text_file(tmp_path, sentences(60, RUSSIAN))
    options = {"method": method, "precision": "fp16", "num_attention_heads": 4}
    outcome = tune(DATA / "rugpt2-fp16", tmp_path, data=data, **options)
    assert {tensor.dtype for tensor in state(outcome.output).values()} == {torch.float32}
    assert_result_is_what_was_trained(outcome)


@pytest.mark.parametrize("name", ["rugpt3", "rwkv4", "lightconv"])
def test_checkpointing_leaves_a_loras_gradients_unchanged(name, tmp_path):
    options = {"method": "lora", "dropout": 0.1, "block_size": 24, "num_attention_heads": 4}
    plain, lean = (
        tune(DATA / name, tmp_path, way, checkpointing=way, **options).output
        for way in ("off", "on")
    )
    assert all(tensor.any() for tensor in state(lean).values())
    assert_same_state(lean, plain, 1e-6)


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_with_added_tokens_reloads(tied, tmp_path):
    source = tiny_gpt2(tmp_path / "source", tie_word_embeddings=tied)
    data = text_file(tmp_path, [f"<вопрос>{line}<ответ>" for line in sentences(60)])
    options = {"method": "lora", "special_tokens": ["<вопрос>", "<ответ>"], "learning_rate": 0.01}
    outcome = tune(source, tmp_path, data=data, **options)
    ours, text = assert_result_is_what_was_trained(outcome), "<вопрос>the fog<ответ>"
    ids = hf.AutoTokenizer.from_pretrained(outcome.output).encode(text)
    assert ours.encode(text) == ids and (ids[0], ids[-1]) == (320, 321)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(outcome.output)
    assert_close(theirs(torch.tensor([ids])).logits[0], ours.logits(ids))
    table = theirs.get_input_embeddings().weight
    assert torch.equal(table[:320], hf.AutoModel.from_pretrained(source).wte.weight)
    assert not torch.allclose(table[320], table[321], atol=1e-3)


def test_a_square_matrixs_adapter_is_not_transposed(tmp_path):
    source = tiny_gpt2(tmp_path / "source", n_inner=32)
    outcome = tune(source, tmp_path, method="lora", learning_rate=0.02)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(outcome.output).merge_and_unload()
    measured = held_out_loss(outcome.output, lambda ids: theirs(ids[None]).logits[0])
    assert measured == pytest.approx(outcome.eval_loss, abs=1e-4)
    assert outcome.first_eval_loss - outcome.eval_loss > 0.05


@pytest.mark.windows
@pytest.mark.parametrize("name", ["rugpt3", "rwkv4", "dynamicconv"])
def test_no_worker_process_or_compiler_is_started(name, tmp_path, monkeypatch):
    def forbidden(*arguments, **options):
        raise AssertionError("a process was started")

    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", forbidden)
    assert_result_is_what_was_trained(tune(DATA / name, tmp_path, num_attention_heads=4))
    assert not torch.distributed.is_available() or not torch.distributed.is_initialized()


@pytest.mark.windows
def test_code_pages_change_neither_the_data_nor_the_samples(tmp_path, cli):
    lines = sentences(60, RUSSIAN)
    for encoding in ("utf-8", "cp1251", "utf-16"):
        data = text_file(tmp_path, [line + "\r" for line in lines], "мои тексты.txt", encoding)
        output = tmp_path / f"моя модель {encoding}"
        flags = "--model", DATA / "rugpt3", "--num-attention-heads", 4, "--max-steps", 1
        done = cli("finetune", *flags, "--data", data, "--output", output, "--sample-prompt", "Кот")
        assert done.code == 0 and "| Кот" in done.err
        assert '"prompt": "Кот"' in (output / "log.jsonl").read_text(encoding="utf-8")
        assert_same_state(output, tmp_path / "моя модель utf-8")


@pytest.mark.parametrize("name", ["dynamicconv", "as-saved/nanogpt"])
def test_new_text_keeps_the_checkpoints_vocabulary(name, tmp_path, notices):
    path = DATA / name if "conv" in name else saved_path("nanogpt")
    before = model.load(path)
    known = before.decode(range(4, min(40, before.tokenizer.size)))
    outcome = tune(path, tmp_path, data=text_file(tmp_path, [known, f"{known} 猫 犬 鳥"] * 9))
    after = model.load(outcome.output)
    assert after.vocab == before.vocab and after.encode(known) == before.encode(known)
    assert any("has no token for" in notice for notice in notices)
    assert before.tokenizer.unknown_characters("猫") == after.tokenizer.unknown_characters("猫")
    with pytest.raises(ModelError, match="model of its language"):
        tune(path, tmp_path, "foreign", text_file(tmp_path, ["猫犬鳥 犬犬 鳥鳥"] * 50))


def test_epochs_end_the_run_and_each_report_has_its_own_interval(tmp_path):
    intervals = {
        "log_every": 2,
        "eval_every": "1epoch",
        "sample_every": 5,
        "save_every": "0.5 epochs",
    }
    options = {"line_by_line": True, "batch_size": 10, "epochs": 2, "max_steps": None}
    output = tune(DATA / "rwkv4", tmp_path, **options, **intervals).output
    assert len(samples_of(output).training) == 57
    steps = {
        kind: [e["step"] for e in events(output, kind)]
        for kind in ("train", "eval", "sample", "save", "end")
    }
    assert steps == {
        "train": [2, 4, 6, 8, 10, 12],
        "eval": [0, 6, 12],
        "sample": [0, 5, 10, 12],
        "save": [3, 6, 9, 12],
        "end": [12],
    }
