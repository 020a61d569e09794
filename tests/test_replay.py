"""Replay of the base's own texts, and the defaults that keep a LoRA from forgetting."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import model
from model import ModelError
from model.training.planning import placement
from model.training.steps.losses import Loss
from model.training.steps.replay import Replay
from tests.support import DATA, assert_close, read_json
from tests.tuning import assert_same_state, events, losses, sentences, text_file, tiny_gpt2, tune


@pytest.mark.parametrize("by_hand", [True, False])
def test_several_draws_give_the_loss_and_gradient_of_their_distribution(by_hand):
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 11), torch.randn(7, 8, requires_grad=True)
    draws = torch.randint(11, (7, 32))
    soft = F.one_hot(draws, 11).float().mean(dim=1)
    wanted = F.cross_entropy(head(hidden), soft, reduction="none", label_smoothing=0.1)
    gradients = torch.autograd.grad(0.5 * wanted.sum(), [hidden, head.weight])
    loss = Loss(head if by_hand else torch.nn.Sequential(head), 3, torch.float32, 0.1)
    assert_close(loss.of_each(hidden, draws, 0.5), wanted.detach())
    assert_close(hidden.grad, gradients[0])
    assert_close(head.weight.grad, gradients[1])


def test_the_draws_follow_the_bases_distribution():
    base = model.load(DATA / "rwkv4", device="cpu")
    pool = Replay.made_by(base, 64, 16, lambda: None)
    assert pool.targets.shape == (8, 16, 32) and len(pool.inputs.unique(dim=0)) > 1
    for ids, draws in zip(pool.inputs, pool.targets):
        drawn = F.one_hot(draws, base.vocab).float().mean(dim=1)
        assert (drawn - base.logits(ids).softmax(-1)).abs().max() <= 1 / 32 + 1e-4


def test_replay_lessens_forgetting_and_is_not_in_the_logged_loss(source, tmp_path):
    options = {"max_steps": 30, "learning_rate": 3e-3, "log_every": 1, "report": True}
    off, on = (tune(source, tmp_path, f"{x}", replay=x, **options) for x in (0, 3))
    rises = [one.report["forgot"]["loss"] - one.report["forgot"]["base_loss"] for one in (off, on)]
    assert rises[1] < rises[0] / 2 and on.verdict == "better"
    assert losses(off.output)[0] == losses(on.output)[0]


def test_a_run_with_replay_resumes_exactly_and_ignores_the_micro_batch(source, tmp_path):
    options = {"max_steps": 6, "replay": 0.5, "batch_size": 24, "log_every": 1}
    whole, heard = tune(source, tmp_path, "whole", **options), []
    half = tune(
        source, tmp_path, on_log=heard.append, should_stop=lambda: len(heard) > 2, **options
    )
    with pytest.raises(ModelError, match=r"--replay cannot be changed"):
        model.finetune(output=half.output, resume=True, replay=0)
    model.finetune(output=half.output, resume=True)
    assert_same_state(half.output, whole.output)
    assert_same_state(
        tune(source, tmp_path, "rows", micro_batch_size=1, **options).output, whole.output, 1e-4
    )
    (half.output / ".solotron/data/replay.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(ModelError, match="npz is damaged"):
        model.finetune(output=half.output, resume=True, max_steps=7)


@pytest.mark.parametrize(
    ("size", "options", "rate", "replay"),
    [
        (0.5, {}, 2e-3, 0.1),
        (0.03, {}, 3e-4, 0.1),
        (0.03, {"replay": 0}, 3e-4, 0),
        (0.03, {"line_by_line": True}, 3e-4, 0),
        (0.03, {"learning_rate": 1e-3}, 1e-3, 0),
        (0.03, {"method": "full"}, 2e-3, 0),
    ],
)
def test_the_defaults_leave_given_flags_alone(size, options, rate, replay, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_SMALL_MODEL", 0)
    base = tiny_gpt2(tmp_path / "base", initializer_range=size)
    data = text_file(tmp_path, sentences(20))
    output = tune(base, tmp_path, data=data, max_steps=1, **options).output
    [start] = events(output, "start")
    assert start["peak_learning_rate"] == pytest.approx(rate, rel=0.3)
    assert start["replay"] == read_json(output / "finetune.json")["options"]["replay"] == replay


def test_only_replay_that_was_asked_for_can_end_a_run(source, tmp_path, monkeypatch, notices):
    def refuse(*arguments):
        raise ModelError("It does not fit.")

    monkeypatch.setattr(placement, "_SMALL_MODEL", 0)
    monkeypatch.setattr("model.training.preparation.load_opened", refuse)
    assert events(tune(source, tmp_path, method="lora").output, "start")[0]["replay"] == 0
    assert "Training continues without replay: It does not fit." in notices
    with pytest.raises(ModelError, match="does not fit"):
        tune(source, tmp_path, "asked", replay=1)


def test_a_new_model_has_nothing_to_replay(tmp_path):
    with pytest.raises(ModelError, match="Leave out --replay"):
        tune(None, tmp_path, from_scratch="gpt", layers=1, width=32, vocab_size=0, replay=1)


def test_replay_from_a_newer_release_is_refused(tmp_path):
    np.savez(tmp_path / "replay.npz", format=2, inputs=[[1]], targets=[[[1]]])
    with pytest.raises(model.ModelError, match="newer Solotron"):
        Replay.open(tmp_path)
