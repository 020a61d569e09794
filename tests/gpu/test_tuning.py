"""How the launch shapes are timed. The simulated GPU makes its timings up."""

import pytest
import torch

from model.backends.cuda import tuning
from model.backends.cuda.gpu import CudaGpu
from model.backends.cuda.step import Step
from model.networks.config import GPTConfig
from tests.contract import network_of
from tests.gpu import CUDA

pytestmark = [pytest.mark.simulated, pytest.mark.any_capability]


@pytest.fixture
def tune(cuda_gpu):
    """Tunes a new copy of a network, whose 8 MB are more than twice the L2 cache."""

    def run():
        network = network_of(GPTConfig(3, 256, 768, 4, 64, 500), device=CUDA)
        step = Step(cuda_gpu, network, torch.float32)
        tuning.tune(step.products, step.matrices, [1])
        return step.matrices

    return run


def test_timings_are_made_once_for_each_gpu(tune, cuda_gpu, monkeypatch):
    first = [matrix.shapes for matrix in tune()]
    monkeypatch.setattr(CudaGpu, "seconds", lambda *_: pytest.fail("timed again"))
    assert [matrix.shapes for matrix in tune()] == first
    cuda_gpu.identity = "another GPU"
    with pytest.raises(pytest.fail.Exception, match="timed again"):
        tune()


def test_a_small_matrix_has_left_l2_whenever_it_is_timed(tune, cuda_gpu, gpu, monkeypatch):
    from tests.simulated_gpu.memory import Block

    sizes, make = {}, Block.__init__
    monkeypatch.setattr(
        Block, "__init__", lambda self, size: make(self, size) or sizes.update({self.address: size})
    )
    gpu.history = []
    small = min(tune(), key=lambda matrix: matrix.weight.nbytes).weight
    gaps, touched = [], set()
    for name, addresses in gpu.history:
        if name == "product" and small.data_ptr() in addresses:
            gaps.append(sum(sizes.get(address, 0) for address in touched))
            touched = set()
        else:
            touched.update(addresses)
    assert small.nbytes < cuda_gpu.l2_bytes / 10 and len(gaps) > 30
    assert min(gaps[-30:]) >= 2 * cuda_gpu.l2_bytes


def test_timings_that_another_program_disturbed_are_not_kept(tune, monkeypatch):
    calls = []

    def seconds(self, works, before, rounds):
        """The first work is the fastest by its median, and by far the slowest at the end."""
        calls.append(len(works))
        first = [1] * (rounds - 4) + [slowest] * 4
        return [first] + [[2] * rounds] * (len(works) - 1)

    monkeypatch.setattr(CudaGpu, "seconds", seconds)
    for slowest, timed in ((9, True), (1, True), (1, False)):  # noqa: B007
        calls.clear()
        tune()
        assert bool(calls) == timed
