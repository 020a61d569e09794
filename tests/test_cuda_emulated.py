"""The CUDA kernels, driven by the real backend, in an emulator on the CPU."""

import pytest
import torch

from model.backends.cuda import products
from model.backends.cuda.graphs import Graphed
from model.backends.cuda.kernels import Source
from model.backends.cuda.nvrtc import Compiler
from model.loading import card_backends, placement
from model.loading.assemble import open_model
from model.loading.placement import CPU, Gpu, Plan
from model.networks.formats import FP16
from tests import fused
from tests.contract import LIMITS, Driver
from tests.emulator import Emulator
from tests.fused import ALL_CONFIGS, EVERY_CASE, HALF_TYPES, check_kernels, check_sampler
from tests.support import DATA, assert_close
from tests.test_graphs import traced

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "precision"), EVERY_CASE)
def test_contract(name, precision):
    check_kernels(Emulator(list(ALL_CONFIGS).index(name)), name, precision, steps=6)


@pytest.mark.parametrize("name", ["odd", "qwen3", "heads of 80"])
@pytest.mark.parametrize("precision", HALF_TYPES)
def test_contract_with_16_bit_caches(name, precision):
    check_kernels(Emulator(), name, precision, HALF_TYPES[precision], steps=6)


@pytest.mark.parametrize(("vocab", "rounds"), [(7, 10), (1031, 20), (50257, 10)])
def test_sampler(vocab, rounds):
    check_sampler(Emulator(), vocab, rounds)


def test_overflow(notices):
    fused.check_overflow(Emulator(), notices)


def test_steps_that_were_begun_ahead():
    fused.check_steps_ahead(Emulator())


def test_a_large_matrix_is_expanded_in_bands(monkeypatch):
    monkeypatch.setattr(products, "_EXPANDED_BYTES", 8000)
    check_kernels(card := Emulator(), "odd", "int4", steps=2)
    assert card.launched.count("expand") > 2 * card.launched.count("finish")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("many tiles", "if (start) __syncthreads();", ""),
        ("wide heads", "    }\n    __syncthreads();\n", "    }\n"),
        ("wide heads", "__syncthreads();\n  if (!finishes)", "if (!finishes)"),
        ("odd", "__syncthreads();  // the new key", "//"),
        ("odd", "total = total;\n  __syncthreads();", "total = total;"),
        ("odd", "member < SUMS && own < outputs", "member < SUMS && own <= outputs"),
        ("odd", "if (column + i < size)", "if (size && column + i <= size)"),
        ("odd", "seen[a] = at < end", "seen[a] = at <= end"),
        ("odd", "threadIdx.x; i < width;", "threadIdx.x; i <= width;"),
    ],
)
def test_planted_faults_are_caught(name, old, new):
    """Missing barriers, then indices that go one too far."""
    assert sum(Source(file).text().count(old) for file in ("product", "attention", "rows")) == 1
    with pytest.raises(AssertionError):
        check_kernels(Emulator(change=(old, new)), name, "fp32", steps=1)


def test_timings_are_made_once_for_each_card(monkeypatch):
    def shapes_on(card):
        return [m.shapes for m in fused.fused(card, ALL_CONFIGS["wide heads"])._step.matrices]

    first = shapes_on(Emulator(1))
    assert shapes_on(Emulator(2)) != first
    monkeypatch.delattr(Emulator, "seconds")
    assert shapes_on(Emulator(1)) == first


@pytest.fixture
def load_on(monkeypatch):
    """Loads a model as it is loaded on a card."""

    def load(card, arithmetic=torch.float32):
        monkeypatch.setattr(card_backends, "card_of", lambda device: card())
        monkeypatch.setattr(
            card_backends, "Graphed", lambda *parts: Graphed(*parts, lambda _: traced)
        )
        checkpoint = open_model(DATA / "rugpt2-fp16", None, 4).checkpoint
        return card_backends.on_card(checkpoint, Plan(CPU, FP16, arithmetic, LIMITS))

    return load


@pytest.mark.parametrize("arithmetic", [torch.float32, torch.float16])
def test_sound_kernels_pass_their_own_check(load_on, arithmetic, notices):
    assert load_on(Emulator, arithmetic).name == "CUDA kernels" and not notices


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (lambda: Compiler("99.0"), "nvrtc"),
        (lambda: Emulator(change=("y + own_bias", "y - own_bias")), "logits differ"),
        (lambda: Emulator(change=("= -ENDLESS;\n  __sync", "= 1e9;\n  __sync")), "sampler"),
    ],
)
def test_kernels_that_fail_or_differ_give_way_to_graphs(load_on, card, cause, notices, rugpt2):
    backend, ids = load_on(card), [5, 6, 7]
    assert backend.name == "CUDA graphs" and len(notices) == 1 and cause in notices[0]
    assert_close(Driver(backend).logits([ids], len(ids))[0], rugpt2.logits(ids))


def test_doctors_trial_runs_the_kernels(monkeypatch):
    monkeypatch.setattr(placement, "find_gpu", lambda name: Gpu(CPU, (6, 1), 8 << 30))
    monkeypatch.setattr(card_backends, "card_of", lambda device: Emulator())
    assert card_backends.kernel_failure() is None
    wrong = Emulator(change=("y + own_bias", "y - own_bias"))
    monkeypatch.setattr(card_backends, "card_of", lambda device: wrong)
    assert "logits differ" in card_backends.kernel_failure()
