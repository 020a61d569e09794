"""The CUDA kernels, driven by the real backend, in an emulator on the CPU."""

import pytest

from tests import fused
from tests.emulator import Emulator
from tests.fused import ALL_CONFIGS, EVERY_CASE, HALF_TYPES, check_kernels, check_sampler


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
