"""pytest -m gpu: needs a card, but no download and no Gradio."""

import warnings

import pytest
import torch

import model
from benchmarks import synthetic
from model.backends.cuda.graphs import Graphed
from tests.contract import CONFIGS, check_gpt
from tests.support import FIXTURES, assert_close, assert_matches_upstream, expected, load_fixture
from tests.test_backends import RECURRENT, check_overflow, check_recurrent

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("precision", "arithmetic"),
    [
        ("fp32", torch.float32),
        ("fp16", torch.float32),
        ("fp16", torch.float16),
        ("bf16", torch.float32),
        ("bf16", torch.bfloat16),
        ("int8", torch.float32),
        ("int8", torch.float16),
    ],
)
def test_contract(name, precision, arithmetic):
    if arithmetic == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card never computes in bfloat16")
    assert check_gpt(name, precision, Graphed, CUDA, arithmetic).name == "CUDA graphs"


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_networks(name):
    check_recurrent(name, "fp32", "cuda")


@pytest.mark.parametrize("name", FIXTURES)
def test_fixtures(name):
    assert_matches_upstream(load_fixture(name, device="cuda", precision="fp32"), name)
    loaded = load_fixture(name, device="cuda")
    for case in expected(name)["prompts"]:
        if case.get("min_margin", case.get("greedy_min_margin")) > 0.5:
            [sample] = loaded.generate(
                case["text"], greedy=True, max_new_tokens=len(case["greedy_ids"])
            )
            assert sample.ids == case["greedy_ids"]


def test_overflow(notices):
    check_overflow(Graphed, CUDA, notices)


def test_real_size_with_one_host_sync_for_each_token(tmp_path):
    synthetic.write_rugpt2(tmp_path)
    loaded, prompt = model.load(tmp_path, device="cuda"), synthetic.prompt(5)
    ids = loaded.encode(prompt)
    assert_close(loaded.logits(ids), model.load(tmp_path, device="cpu").logits(ids), 0.05)
    settings = {"min_new_tokens": 20, "max_new_tokens": 20, "repetition_penalty": 1.1}
    loaded.generate(prompt, **settings)
    assert loaded.scheduler.backend.name == "CUDA graphs"
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            loaded.generate(prompt, **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("synchroniz" in str(warning.message) for warning in heard) <= 20
