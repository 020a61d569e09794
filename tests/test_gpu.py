"""pytest -m gpu: needs a card, but no download and no Gradio."""

import threading
import warnings

import pytest
import torch

import model
from benchmarks import synthetic
from model.backends.cuda.backend import Fused
from model.backends.cuda.card import Card, card_of
from model.backends.cuda.graphs import Graphed
from model.backends.cuda.kernels import Source
from model.loading import card_backends
from tests import fused
from tests.contract import CONFIGS, Driver, check_gpt
from tests.support import (
    DATA,
    FIXTURES,
    assert_close,
    assert_matches_upstream,
    expected,
    load_fixture,
)
from tests.test_backends import RECURRENT, check_overflow, check_recurrent
from tests.tuning import held_out_loss, losses, our_gpt, tune

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.fixture
def card():
    return card_of(CUDA)


def computes_in(arithmetic):
    if arithmetic == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card never computes in bfloat16")
    return arithmetic


@pytest.mark.parametrize(("name", "precision"), fused.EVERY_CASE)
def test_kernels(card, name, precision):
    fused.check_kernels(card, name, precision, steps=12)
    if precision in fused.HALF_TYPES:
        fused.check_kernels(card, name, precision, computes_in(fused.HALF_TYPES[precision]), 12)


@pytest.mark.parametrize("vocab", [7, 1031, 50257, 250_002])
def test_sampler(card, vocab):
    fused.check_sampler(card, vocab, rounds=20, rows=16)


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
        ("int4", torch.float32),
    ],
)
def test_torchs_graphs(name, precision, arithmetic):
    computes_in(arithmetic)
    assert check_gpt(name, precision, Graphed, CUDA, arithmetic).name == "CUDA graphs"


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_networks(name):
    assert check_recurrent(name, "fp32", "cuda").name == "CUDA graphs"


@pytest.mark.parametrize("name", FIXTURES)
def test_fixtures(name, notices):
    assert_matches_upstream(load_fixture(name, device="cuda", precision="fp32"), name)
    loaded = load_fixture(name, device="cuda")
    for case in expected(name)["prompts"]:
        if case.get("min_margin", case.get("greedy_min_margin")) > 0.5:
            [sample] = loaded.generate(
                case["text"], greedy=True, max_new_tokens=len(case["greedy_ids"])
            )
            assert sample.ids == case["greedy_ids"]
    assert not [notice for notice in notices if "CUDA" in notice]


def test_overflow(notices):
    check_overflow(Graphed, CUDA, notices)


def test_overflow_in_the_kernels(card, notices):
    fused.check_overflow(card, notices)


def test_steps_that_were_begun_ahead(card):
    fused.check_steps_ahead(card)


def write(loaded, **settings):
    samples = loaded.generate("На старом маяке", seed=1, max_new_tokens=20, **settings)
    return [sample.ids for sample in samples]


def test_a_seed_gives_the_cpus_text_from_any_thread():
    loaded, written = load_fixture("rugpt2-fp16", device="cuda", precision="fp32"), []
    thread = threading.Thread(target=lambda: written.append(write(loaded, num_samples=19)))
    thread.start()
    thread.join()
    assert written == [write(load_fixture("rugpt2-fp16"), num_samples=19)]
    assert loaded.facts["running"]["backend"] == Fused.name


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("KERNEL(", "not C++("), "NVRTC"),
        (("y + own_bias", "y - own_bias"), "logits differ"),
        (("= -ENDLESS;\n  __sync", "= 1e9;\n  __sync"), "sampler"),
    ],
)
def test_kernels_that_fail_or_differ_give_way_to_graphs(change, cause, monkeypatch, notices):
    text = Source.text
    assert card_backends.kernel_failure() is None
    monkeypatch.setattr(Source, "text", lambda source: text(source).replace(*change))
    monkeypatch.setattr(card_backends, "card_of", Card)
    loaded = load_fixture("rugpt2-fp16", device="cuda", precision="fp32")
    assert loaded.facts["running"]["backend"] == "CUDA graphs"
    assert len(notices) == 1 and cause in notices[0] and cause in card_backends.kernel_failure()
    assert_matches_upstream(loaded, "rugpt2-fp16")


@pytest.fixture(scope="module")
def real_size(tmp_path_factory):
    synthetic.write_rugpt2(folder := tmp_path_factory.mktemp("real size"))
    return folder


@pytest.mark.parametrize("precision", ["auto", "fp32", "int8", "int4"])
def test_real_size(real_size, precision):
    loaded = model.load(real_size, num_attention_heads=16, device="cuda", precision=precision)
    backend, ids = loaded.scheduler.backend, loaded.encode(synthetic.prompt(1000))
    assert backend.name == Fused.name
    wanted = backend.network.head(backend.network(torch.tensor([ids], device=CUDA)))[0]
    assert_close(loaded.logits(ids), wanted, 0.02)
    driver = Driver(backend)
    for end in range(990, 1000):
        assert_close(driver.logits([ids[:end]])[0, 0], wanted[end - 1], 0.02)


def test_writing_never_waits_for_all_of_the_cards_work(real_size):
    loaded = model.load(real_size, num_attention_heads=16, device="cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            loaded.generate(synthetic.prompt(5), min_new_tokens=20, repetition_penalty=1.1)
            torch.ones(1, device=CUDA).item()  # which shows that a wait is heard
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in heard) == 1


def test_a_card_that_fills_up_gives_fewer_rows_then_an_error_and_recovers(real_size):
    loaded = model.load(real_size, num_attention_heads=16, device="cuda", precision="fp32")
    prompts = [synthetic.prompt(5, first) for first in range(8)]

    def write_with_room(megabytes):  # a text's cache takes 192
        loaded.scheduler._batch.forget_caches()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (megabytes << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            return [s.ids for s in loaded.generate(prompts, greedy=True, max_new_tokens=10)]
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    wanted, shortages = write_with_room(2000), torch.cuda.memory_stats()["num_ooms"]
    assert write_with_room(500) == wanted and torch.cuda.memory_stats()["num_ooms"] > shortages
    with pytest.raises(model.ModelError, match="Memory ran out"):
        write_with_room(50)
    assert write_with_room(2000) == wanted


@pytest.mark.parametrize(
    ("method", "precision"),
    [("full", "fp32"), ("full", "auto"), ("lora", "auto"), ("lora", "int8"), ("lora", "int4")],
)
@pytest.mark.parametrize("name", ["sparse", "llama", "rwkv4", "dynamicconv_adaptive"])
def test_training_follows_the_cpu_and_resumes(name, method, precision, tmp_path):
    source = our_gpt(tmp_path / "source", CONFIGS[name]) if name in CONFIGS else DATA / name
    options = {"method": method, "precision": precision, "log_every": 1, "checkpointing": True}
    options |= {"max_steps": 6, "sample_every": 3}
    on_cpu, seen = tune(source, tmp_path, "cpu", **options).output, []
    stopping = {"on_log": seen.append, "should_stop": lambda: len(seen) == 2, "device": "cuda"}
    output = tune(source, tmp_path, **options, **stopping).output
    outcome = model.finetune(output=output, resume=True)
    assert losses(output) == pytest.approx(
        losses(on_cpu), rel=1e-3 if precision == "fp32" else 0.05
    )
    measured = held_out_loss(output, model.load(output, device="cpu").logits)
    assert measured == pytest.approx(outcome.eval_loss, rel=0.1)
