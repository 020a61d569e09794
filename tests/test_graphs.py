"""CUDA graph safety with no GPU. Each check is also shown to catch planted faults."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model import Settings
from model.backends import Limits, sampling
from model.backends.cuda.graphs import Graphed
from model.backends.eager import Eager
from model.networks.config import GPTConfig, Sparsity
from tests.contract import CONFIGS, Driver, network_of
from tests.support import assert_close

CPU, LIMITS = torch.device("cpu"), Limits(rows=4, slots=4)
CONFIG = GPTConfig(2, 16, 64, 2, 300, 40, sparsity=Sparsity(8, 2, 2, frozenset({0})))


def network():
    return network_of(CONFIG)


def traced(step):
    """Like a CUDA graph: fixed operations on fixed buffers, with Python's state frozen in."""
    recording = make_fx(step)()
    output = recording()
    return lambda: output.copy_(recording())


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(torch.is_tensor(t) and t.device == CPU for t in tree_leaves((args, kwargs, result))):
            raise RuntimeError(f"{func} touches the host")
        return result


class NoLiterals(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.tensor, torch.as_tensor):
            raise RuntimeError("a literal is copied from the host")
        return func(*args, **(kwargs or {}))


def step_on_meta(config, precision, fault=None):
    """The meta device has no data, so it rejects host syncs and shapes that depend on data."""
    net = network_of(config, precision).to("meta")
    if fault:
        net.transformer.layers[1].mlp.register_forward_hook(lambda _, __, x: fault(x))
    backend, inputs = Eager(net, LIMITS), torch.zeros(2, 2, dtype=torch.long, device="meta")
    for slot in range(2):
        backend.cache.reserve(slot, 1)
    with NoHostTensors(), NoLiterals():
        return backend.decode(inputs, 256)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_decode_step_can_be_captured(name, precision):
    assert step_on_meta(CONFIGS[name], precision).shape == (2, 1, CONFIGS[name].vocab)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * x.max().item(),
        lambda x: x if x.isfinite().all() else -x,
        lambda x: x + x[x > 0].sum(),
        lambda x: x + torch.ones(16).to(x.device),
        lambda x: x * torch.tensor(2.0, device=x.device),
        lambda x: x.cpu().to(x.device),
    ],
)
def test_planted_capture_faults_are_caught(fault):
    with pytest.raises((RuntimeError, NotImplementedError)):
        step_on_meta(CONFIG, "fp32", fault)


def test_sampling_on_the_device_needs_no_sync_before_its_one_transfer():
    chosen = Settings(min_p=0.1, repetition_penalty=1.2, presence_penalty=1, top_k=5)
    edits = sampling.Edits(np.arange(3), 1.2, np.arange(2), np.ones(2, np.float32), np.arange(1))
    draws = [sampling.Draw(chosen, edits, 0.5, 3), sampling.Draw(Settings(greedy=True), edits, 0.5)]
    assert sampling.choose_on_device(torch.zeros(2, 40, device="meta"), draws).shape == (2, 9)


def follow_eager(backend):
    """Across a length bucket, with rows coming and going; earlier results must stay intact."""
    ours, theirs = Driver(backend), Driver(Eager(network(), LIMITS))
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
    follow_eager(Graphed(network(), LIMITS, lambda _: lambda s: recorded.append(s) or traced(s)))
    assert len(recorded) == 5 and not notices  # four buckets, the first again once the cache grew


def test_spare_rows_leave_the_caches_of_waiting_texts_whole():
    ours = Driver(Graphed(network(), LIMITS, lambda _: traced))
    texts = [[number, 9, 8] for number in range(4)]
    for running in ([0, 1, 2, 3], [0, 1, 2], [3], [1, 3, 0], [2, 1, 0, 3]):
        batch = [texts[number] for number in running]
        assert_close(ours.logits(batch), Driver(Eager(network(), LIMITS)).logits(batch))
        for text in batch:
            text.append(5)


class FrozenPositions(Graphed):
    def _replay(self, inputs, count, span):
        self.positions = inputs[1].tolist()
        return super()._replay(inputs, count, span)

    def decode(self, inputs, span):
        return super().decode(torch.stack([inputs[0], torch.tensor(self.positions)]), span)


class StaleGraphs(Graphed):
    """Moves its cache and keeps the graphs that point into the old one."""

    def keep(self, *arguments):
        self.cache.tensor = self.cache.tensor.clone()
        self._recorded_on = lambda: self.cache.tensor
        super().keep(*arguments)


@pytest.mark.parametrize("faulty", [FrozenPositions, StaleGraphs])
@pytest.mark.slow
def test_planted_replay_faults_are_caught(faulty):
    with pytest.raises(AssertionError):
        follow_eager(faulty(network(), LIMITS, lambda _: traced))


@pytest.mark.parametrize(
    "recorder",
    [lambda step: 1 / 0, lambda step: lambda: step() + 0.01, lambda step: step().clone],
    ids=["fails", "differs", "frozen"],
)
def test_a_bad_capture_falls_back_to_eager_with_one_notice(recorder, notices):
    follow_eager(Graphed(network(), LIMITS, lambda _: recorder))
    assert len(notices) == 1 and "CUDA graphs failed" in notices[0]
