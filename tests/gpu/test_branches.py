"""Each branch of each kernel is broken in turn, and the load check must notice."""

import ctypes
from dataclasses import replace

import pytest
import torch

from model.backends.cuda import kernels
from model.backends.cuda.check import Mismatch, check
from model.backends.cuda.gpu import gpu_of
from model.networks.config import GPTConfig, SlidingWindow, Sparsity
from model.networks.positions import Rotary
from tests.contract import CONFIGS, LLAMA
from tests.gpu import CUDA, cases, fused
from tests.gpu.branches import Branches

pytestmark = [pytest.mark.simulated, pytest.mark.any_capability]
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SMALL = GPTConfig(1, 32, 40, 2, 300, 53)
MODELS = {  # each with its weights' format and its arithmetic
    "gpt2": (GPTConfig(1, 26, 50, 2, 300, 53), "int8", F32),
    "llama": (
        replace(
            LLAMA,
            layers=1,
            heads=2,
            query_groups=1,
            channels_per_head=8,
            context=600,
            inner=1100,
            qk_norm=True,
            sparsity=SlidingWindow(280, frozenset({0})),
        ),
        "int4",
        F16,
    ),
    "neox": (
        replace(SMALL, positions=Rotary(6, 500, True), activation="gelu", qk_norm=True),
        "bf16",
        BF16,
    ),
    "bloom": (
        replace(
            SMALL,
            positions="alibi",
            embedding_norm=True,
            activation="squared_relu",
            biases=frozenset(),
        ),
        "fp32",
        BF16,
    ),
    "sparse": (
        replace(SMALL, heads=16, activation="relu", sparsity=Sparsity(128, 16, 8, frozenset({0}))),
        "fp16",
        F32,
    ),
    "gemma2": (replace(CONFIGS["gemma2"], layers=1, heads=2, query_groups=1), "fp32", F32),
    "bf16 on an old GPU": (replace(SMALL, context=64, channels_per_head=24), "bf16", F32),
}


@pytest.fixture
def branches(tmp_path, monkeypatch):
    from tests.simulated_gpu import driver

    switched, built = Branches(tmp_path), driver.built

    def with_switches(text):
        ctypes.c_void_p.in_dll(built(text), "switches").value = switched.switches.ctypes.data
        return built(text)

    monkeypatch.setattr(kernels, "_FOLDER", tmp_path)
    monkeypatch.setattr(driver, "built", with_switches)
    return switched


def loaded(name):
    """On a fresh GPU, since a broken arm may have crashed the last one."""
    from tests.simulated_gpu import plug_in

    plug_in("8.6")
    return fused.fused(gpu_of(CUDA), *MODELS[name])


def use(name):
    """Far more work than the load check does, against the naive network and sampler."""
    fused.check_logits(backend := loaded(name), steps=4)
    fused.check_sampler(backend.gpu, backend.network.config.vocab, rounds=12)


def passes(work):
    try:
        work()
        torch.cuda.synchronize()
    except (Mismatch, AssertionError, RuntimeError):
        return False
    return True


def test_the_check_takes_every_arm_that_a_model_uses_and_some_model_uses_each(branches):
    checked = set()
    for name in MODELS:
        own = branches.taken_by(lambda name=name: check(loaded(name)))
        unchecked = branches.taken_by(lambda name=name: use(name)) - own
        assert not [branches.arms[arm] for arm in unchecked], name
        checked |= own
    assert len(branches.arms) > 250
    assert not [words for arm, words in enumerate(branches.arms) if arm not in checked]


PARTS = 12  # of a model's arms


@pytest.mark.parametrize(
    ("name", "part"),
    cases([(name, part) for name in MODELS for part in range(PARTS)], {("neox", 5)}),
)
def test_a_broken_arm_is_caught_unless_it_changes_no_result(name, part, branches):
    """Some arms only save work, such as one that skips a sum of zeros."""
    arms, missed = sorted(branches.taken_by(lambda: check(loaded(name))))[part::PARTS], []
    for arm in arms:
        branches.break_arm(arm)
        if passes(lambda: check(loaded(name))):
            missed.append(arm)
    harmful = []
    for arm in missed:
        branches.break_arm(arm)
        if not passes(lambda: use(name)):
            harmful.append(branches.arms[arm])
    print(f"{len(arms)} arms; harmless:", *(branches.arms[arm] for arm in missed), sep="\n")
    assert not harmful and len(missed) < len(arms)
