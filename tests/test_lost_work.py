"""A run removes only what it wrote, knows its base again, and goes on when its source does not."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import model
from model import ModelError
from model.files.scratch import Scratch
from model.loading.export import convert
from model.training.storage.run_folder import RunFolder
from tests.contract import CONFIGS
from tests.support import DATA, read_json, write_files
from tests.test_release_1f76f71 import unpack
from tests.test_training_results import IDS, assert_their_tools_agree
from tests.tuning import (
    assert_result_is_what_was_trained,
    assert_same_state,
    our_gpt,
    text_file,
    tiny_gpt2,
    tune,
)
from tests.user_files import selected

MEGATRON = DATA / "megatron-v3"  # peft cannot load it, so its adapters have a base/
USERS = [
    *("base/my book.txt", "checkpoint-999/notes.txt", "checkpoint-3/notes.txt"),
    *("checkpoint-2/notes.txt", "tensorboard/plot.png", "log.new", "finetune.new"),
]


def plant(output, names=USERS):
    for name in names:
        (output / name).parent.mkdir(exist_ok=True)
        shutil.copy(text_file(output.parent), output / name)
    return {output / name: (output / name).read_bytes() for name in names}


def is_intact(planted):
    return all(path.read_bytes() == content for path, content in planted.items())


def changed(folder, name="transformer.h.1.ln_2.bias", file="model.safetensors"):
    """Another model, by one number."""
    weights = {key: tensor.clone() for key, tensor in load_file(folder / file).items()}
    weights[name].view(-1)[3] += 0.5
    save_file(weights, folder / file, {"format": "pt"})
    return folder


def stopped_after(steps):
    seen = []
    return {"log_every": 1, "on_log": seen.append, "should_stop": lambda: len(seen) == steps}


@pytest.mark.windows
@pytest.mark.parametrize("method", ["full", "lora"])
def test_overwriting_and_pruning_remove_only_the_runs_files(method, tmp_path):
    output = tune(MEGATRON, tmp_path, method="lora").output
    planted = plant(output)
    often = {"save_every": 1, "keep_checkpoints": 1, "max_steps": 4, "method": method}
    outcome = tune(MEGATRON, tmp_path, data=output / USERS[0], overwrite=True, **often)
    assert_result_is_what_was_trained(outcome)
    assert is_intact(planted) and list(RunFolder(output).checkpoints()) == [4]
    for folder in ("base", "checkpoint-2", "checkpoint-3"):
        assert len(os.listdir(output / folder)) == 1
    assert model.finetune(output=output, resume=True, max_steps=5).steps == 5
    assert_their_tools_agree(output, model.load(output, device="cpu"))


@pytest.mark.parametrize("name", ["full", "lora"])
def test_overwriting_a_released_run_removes_only_its_files(name, source, tmp_path):
    output = unpack(f"runs/{name}", tmp_path / "out", tmp_path)
    shutil.copytree(output / "checkpoint-3", backup := output / "checkpoint-77")
    planted = plant(output) | {path: path.read_bytes() for path in backup.iterdir()}
    assert_result_is_what_was_trained(tune(source, tmp_path, overwrite=True, max_steps=2))
    assert is_intact(planted) and os.listdir(output / "checkpoint-3") == ["notes.txt"]
    assert not list(output.glob("adapter*"))


def test_a_users_file_with_a_name_that_the_run_needs_is_kept(source, tmp_path, notices):
    output = tune(source, tmp_path, method="lora").output
    [content] = plant(output, ["config.json"]).values()
    assert_result_is_what_was_trained(tune(source, tmp_path, method="full", overwrite=True))
    assert (output / "config.json.kept-1").read_bytes() == content
    assert any("config.json.kept-1" in notice for notice in notices)


def test_a_kill_at_any_moment_of_an_overwrite_leaves_a_run_that_resumes(
    source, tmp_path, monkeypatch
):
    """The folder is copied before each file is moved or removed, as a kill would leave it."""
    output, moments = tune(source, tmp_path, method="lora").output, []

    def watched(function):
        def call(*given, **more):
            moments.append(shutil.copytree(output, tmp_path / f"killed {len(moments)}"))
            return function(*given, **more)

        return call

    def begin(folder, record, begin=RunFolder.begin):
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, watched(getattr(Path, name)))
            begin(folder, record)

    monkeypatch.setattr(RunFolder, "begin", begin)
    tune(source, tmp_path, overwrite=True, max_steps=2, method="full")
    ends = {tuple(sorted(map(str, (p.relative_to(m) for p in m.rglob("*"))))): m for m in moments}
    outcomes = [model.finetune(output=killed, resume=True) for killed in ends.values()]
    assert len(outcomes) > 8 and {outcome.steps for outcome in outcomes} == {2, 3}
    for outcome in outcomes:
        assert_result_is_what_was_trained(outcome)


def test_a_result_that_is_gone_is_written_again(source, tmp_path):
    outcome = tune(source, tmp_path)
    for name in ("model.safetensors", "tokenizer.json"):
        (outcome.output / name).unlink()
    assert model.finetune(output=outcome.output, resume=True) == outcome
    assert_result_is_what_was_trained(outcome)


def test_an_adapter_knows_its_base(tmp_path, notices):
    source = tiny_gpt2(tmp_path / "source")
    output = tune(source, tmp_path, method="lora").output

    def warns(base):
        notices.clear()
        model.load(output, device="cpu", base=base)
        return any("not the base model" in notice for notice in notices)

    for precision in ("fp16", "bf16"):
        convert(source, tmp_path / precision, precision=precision)
        assert not warns(tmp_path / precision)
    assert not warns(None) and warns(tiny_gpt2(tmp_path / "deeper", n_layer=3))
    changed(source)
    assert warns(None)


def test_a_released_adapter_notices_a_deeper_base(tmp_path, notices):
    output = unpack("runs/lora", tmp_path / "out", tmp_path)
    own = unpack("gpt2", tmp_path / "gpt2", tmp_path)
    model.load(output, device="cpu", base=own)
    assert not any("not the base model" in notice for notice in notices)
    sizes = read_json(own / "config.json")
    deeper = tiny_gpt2(tmp_path / "deeper", n_layer=sizes["n_layer"] + 1, n_embd=sizes["n_embd"])
    model.load(output, device="cpu", base=deeper)
    assert any("not the base model" in notice for notice in notices)


def test_a_second_stage_warns_when_it_is_trained_and_on_the_first_base(source, tmp_path, notices):
    first = tune(source, tmp_path, "first", method="lora", learning_rate=0.01).output
    second = tune(first, tmp_path, "second", method="lora").output
    assert any("has an adapter already" in notice for notice in notices)
    model.load(second, device="cpu")
    assert not any("not the base model" in notice for notice in notices)
    model.load(second, device="cpu", base=source)
    assert any("earlier fine-tune" in notice for notice in notices)


def test_a_run_does_not_go_on_over_other_weights(tmp_path):
    source = tiny_gpt2(tmp_path / "source")
    output = tune(source, tmp_path, method="lora").output
    changed(source)
    with pytest.raises(ModelError, match="not the model"):
        model.finetune(output=output, resume=True, max_steps=5)


def test_a_lora_goes_on_from_its_base_when_the_source_is_gone(tmp_path):
    source = shutil.copytree(MEGATRON, tmp_path / "source")
    options = {"method": "lora", "max_steps": 4, "special_tokens": "<q>"}
    whole = tune(source, tmp_path, "whole", **options).output
    tune(source, tmp_path, **options, **stopped_after(2))
    shutil.rmtree(source)
    outcome = tune(source, tmp_path, resume=True, **options)
    assert_same_state(outcome.output, whole, 1e-5)
    assert_their_tools_agree(outcome.output, assert_result_is_what_was_trained(outcome))


def test_a_base_with_its_rows_in_another_order_is_not_gone_on_from(tmp_path):
    config = next(c for c in CONFIGS.values() if c.rotary and c.rotary.interleaved)
    output = tune(our_gpt(tmp_path / "source", config), tmp_path, method="full").output
    before = model.load(output, device="cpu").logits(IDS)
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(ModelError, match="not the model"):
        model.finetune(output=output, resume=True, max_steps=5)
    assert torch.equal(model.load(output, device="cpu").logits(IDS), before)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("gpt2", "full", "full"),
        ("gpt2", "full", "lora"),
        ("gpt2", "lora", "full"),
        ("gpt2", "lora", "lora"),
        ("rwkv4", "full", "lora"),
    ],
)
def test_a_run_goes_on_after_the_run_that_it_began_from_has(name, first, second, source, tmp_path):
    a = tune(source if name == "gpt2" else DATA / name, tmp_path, "a", method=first).output
    options = {"method": second, "max_steps": 4}
    whole = tune(a, tmp_path, "whole", **options).output
    b = tune(a, tmp_path, "b", **options, **stopped_after(2)).output
    assert model.finetune(output=a, resume=True, max_steps=9).best_step == 9
    outcome = model.finetune(output=b, resume=True)
    assert_same_state(b, whole)
    assert_result_is_what_was_trained(outcome)


def test_held_out_files_are_not_compared_with_each_training_file(tmp_path, monkeypatch):
    write_files(
        tmp_path, {f"{name}/{n}.txt": "a" for name in ("train", "eval") for n in range(200)}
    )
    comparisons = []
    monkeypatch.setattr(Path, "__eq__", lambda one, other: comparisons.append(one))
    monkeypatch.setattr(Path, "__hash__", lambda path: hash(str(path)))
    with selected(tmp_path / "train", eval_data=tmp_path / "eval") as selection:
        assert len(selection.training) == 200 and len(comparisons) < 1000


@pytest.mark.windows
def test_an_old_scratch_folder_stays_while_it_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    in_use = Scratch()
    os.utime(in_use.path, (long_ago := time.time() - 10**6, long_ago))
    Scratch()
    assert in_use.path.is_dir()
