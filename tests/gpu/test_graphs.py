"""torch's steps as CUDA graphs. Each check is also shown to catch planted faults."""

import gc
from contextlib import nullcontext

import pytest
import torch

from model.backends import Limits
from model.backends.cuda.graphs import Graphed
from model.backends.cuda.recorder import CudaRecorder
from model.backends.eager import Eager
from model.networks.config import GPTConfig, Sparsity
from tests.contract import Driver, network_of
from tests.gpu import CUDA
from tests.support import assert_close
from tests.test_backends import check_recurrent

pytestmark = [pytest.mark.gpu, pytest.mark.any_capability]
LIMITS = Limits(rows=4, slots=4)
CONFIG = GPTConfig(2, 16, 64, 2, 300, 40, sparsity=Sparsity(8, 2, 2, frozenset({0})))


def network():
    return network_of(CONFIG, device=CUDA)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * x.max().item() / x.max(),
        lambda x: x if x.isfinite().all() else -x,
        lambda x: x + 0 * x[x > 0].sum(),
        lambda x: x + torch.zeros(16).to(x.device),
        lambda x: x * torch.tensor(1.0, device=x.device),
        lambda x: x.cpu().to(x.device),
    ],
)
def test_planted_capture_faults_are_caught(fault, notices):
    """Each waits for the GPU, or reads the host's memory. Neither changes an eager result."""
    faulty = network()
    faulty.transformer.layers[1].mlp.register_forward_hook(lambda _, __, x: fault(x))
    Driver(backend := Graphed(faulty, LIMITS)).logits([[5]])
    assert backend.name == Eager.name and "captur" in notices[0]


def follow_eager(backend):
    """Across a length bucket, with rows coming and going; earlier results must stay intact."""
    ours, theirs = Driver(backend), Driver(Eager(network_of(CONFIG), LIMITS))
    ids, results = (
        torch.randint(40, (4, 270), generator=torch.Generator().manual_seed(0)).tolist(),
        [],
    )
    for end in range(250, 262):
        rows = [
            row[: end - 60 * i]
            for i, row in enumerate(ids[: 1 if end < 253 else 3 if end < 259 else 2])
        ]
        results.append((ours.logits(rows), theirs.logits(rows)))
    for pair in results:
        assert_close(*pair)


def test_replays_follow_eager_and_are_recorded_once_for_each_bucket(notices):
    recorded = []

    def counting(device):
        record = CudaRecorder(device)
        return lambda step: recorded.append(step) or record(step)

    follow_eager(Graphed(network(), LIMITS, counting))
    assert len(recorded) == 5 and not notices  # four buckets, the first again once the cache grew


def test_spare_rows_leave_the_caches_of_waiting_texts_whole():
    ours = Driver(Graphed(network(), LIMITS))
    texts = [[number, 9, 8] for number in range(4)]
    for running in ([0, 1, 2, 3], [0, 1, 2], [3], [1, 3, 0], [2, 1, 0, 3]):
        batch = [texts[number] for number in running]
        assert_close(ours.logits(batch), Driver(Eager(network(), LIMITS)).logits(batch))
        for text in batch:
            text.append(5)


class FrozenPositions(Graphed):
    def _replay(self, inputs, count, span):
        self.positions = inputs[1].to(CUDA)
        return super()._replay(inputs, count, span)

    def decode(self, inputs, span):
        return super().decode(torch.stack([inputs[0], self.positions]), span)


class StaleGraphs(Graphed):
    """Moves its cache and keeps the graphs that point into the old one."""

    def keep(self, *arguments):
        self.cache.tensor = self.cache.tensor.clone()
        self._recorded_on = lambda: self.cache.tensor
        super().keep(*arguments)


@pytest.mark.parametrize("faulty", [FrozenPositions, StaleGraphs])
@pytest.mark.simulated
def test_planted_replay_faults_are_caught(faulty):
    with pytest.raises((AssertionError, torch.AcceleratorError)):
        follow_eager(faulty(network(), LIMITS))


@pytest.mark.parametrize(
    "recorder",
    [lambda step: 1 / 0, lambda step: lambda: step() + 0.01, lambda step: step().clone],
    ids=["fails", "differs", "frozen"],
)
def test_a_bad_capture_falls_back_to_eager_with_one_notice(recorder, notices):
    follow_eager(Graphed(network(), LIMITS, lambda _: recorder))
    assert len(notices) == 1 and "CUDA graphs failed" in notices[0]


@pytest.mark.parametrize(
    "record", [lambda _, step: 1 / 0, lambda _, step: step().clone], ids=["fails", "frozen"]
)
def test_a_recurrent_network_does_without_a_bad_capture(record, notices, monkeypatch):
    monkeypatch.setattr(CudaRecorder, "__call__", record)
    check_recurrent("rwkv4", "fp32", "cuda")
    assert len(notices) == 1 and "CUDA graphs failed" in notices[0]


GUARDED = [True, pytest.param(False, marks=pytest.mark.simulated)]


@pytest.fixture
def guarded(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr("model.backends.cuda.recorder._undisturbed", nullcontext)
    return request.param


@pytest.mark.parametrize("guarded", GUARDED, indirect=True)
def test_a_dead_models_graphs_are_not_collected_during_a_capture(guarded, notices):
    def make_garbage(*_):
        if torch.cuda.is_current_stream_capturing() and dead:
            dead.clear()
            _kept = [[] for _ in range(1_000_000)]  # so many objects set off a full collection

    dead, live = [Driver(Graphed(network(), LIMITS))], network()
    dead[0].logits([[5]])
    dead[0].cycle = dead[0]
    live.transformer.layers[0].register_forward_hook(make_garbage)
    Driver(Graphed(live, LIMITS)).logits([[5]])
    assert not dead and gc.isenabled() and len(notices) == (not guarded)


@pytest.mark.parametrize("guarded", GUARDED, indirect=True)
def test_a_models_graphs_outlive_those_of_another_on_the_same_stream(guarded, monkeypatch):
    stream = torch.cuda.Stream(CUDA)  # torch has 32, and deals them out in turn
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
    first, second = (Driver(Graphed(network(), LIMITS)) for _ in range(2))
    first.logits([[5]])
    wanted = first.logits([[5, 6]]).cpu()
    second.logits([[5]])
    del first
    gc.collect()
    torch.cuda.empty_cache()
    with nullcontext() if guarded else pytest.raises(torch.AcceleratorError):
        assert_close(second.logits([[5, 6]]), wanted)
