"""Checks the whole backend, calling it in each way that the scheduler does."""

import random

import numpy as np
import torch
from torch import Tensor

from ....networks.gpt import GPT
from ....settings import Settings
from ... import Feed
from ...draws import NO_IDS, Draw, Edits
from ..attention import LEAST_SPAN
from ..backend import Fused
from .comparing import Mismatch

_PREFILL = 20  # tokens: too many for a decode graph
_SHARED = 10  # tokens that the second text copies from the first
_LAST_GRAPHS = (16, 8, 1)
_LENGTH = LEAST_SPAN + 14  # the last decode steps grow the KV cache and split attention
# The largest error of the logits, relative to their spread. A wrong kernel gives about 1.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


class _Texts:
    """Two random texts, in slots 0 and 1, and the logits that the backend has given for them."""

    def __init__(self, backend: Fused) -> None:
        rng, vocab, self._backend = random.Random(0), backend.network.config.vocab, backend
        length = min(backend.context, _LENGTH)
        self.ids = [[rng.randrange(vocab) for _ in range(length)] for _ in range(2)]
        self.fed = [0, 0]
        self.logits: list[dict[int, Tensor]] = [{}, {}]  # by position

    def _next(self, slot: int, count: int, wanted: int) -> Feed:
        """Returns the slot's next feed, which has fewer than `count` tokens at the text's end."""
        start = self.fed[slot]
        tokens = self.ids[slot][start : start + max(0, count)]
        self.fed[slot] += len(tokens)
        return Feed(slot, start, tokens, min(wanted, len(tokens)))

    def _keep(self, feeds: list[Feed], logits: Tensor) -> None:
        for feed, rows in zip(feeds, logits.split([feed.wanted for feed in feeds])):
            self.logits[feed.slot] |= enumerate(rows, feed.start + len(feed.tokens) - feed.wanted)

    def forward(self, *counts: int, wanted: int = _PREFILL) -> None:
        """Feeds `counts[i]` tokens to slot i, in one step."""
        feeds = [self._next(slot, count, wanted) for slot, count in enumerate(counts)]
        if feeds := [feed for feed in feeds if feed.tokens]:
            self._keep(feeds, self._backend.forward(feeds))

    def fork(self) -> None:
        self.fed[1] = shared = min(_SHARED, self.fed[0])
        self.ids[1][:shared] = self.ids[0][:shared]
        self._backend.keep(1, 0, shared)

    def step_ahead(self) -> None:
        """Forces each text's next token on the sampler, and keeps the queued step's logits."""
        if max(self.fed) + 2 > len(self.ids[0]):
            return
        feeds, ahead = ([self._next(slot, 1, 1) for slot in range(2)] for _ in range(2))
        boost = np.array([1e30], np.float32)
        forced = [Edits(NO_IDS, 1, np.array(feed.tokens), boost, NO_IDS) for feed in ahead]
        draws = [Draw(Settings(greedy=True), edits, 0) for edits in forced]
        if all(self._backend.step(feeds, draws)):  # non-finite logits show in other steps
            self._keep(ahead, self._backend.logits[:2].clone())


def check_network(backend: Fused) -> None:
    texts = _Texts(backend)
    texts.forward(_PREFILL, wanted=2)
    texts.fork()
    texts.forward(1, 2)  # the graph for four rows, one of them padding
    texts.step_ahead()
    backend.drop(1)  # the plan may hold only one long KV cache
    texts.forward(len(texts.ids[0]) - texts.fed[0] - sum(_LAST_GRAPHS), wanted=2)
    for count in _LAST_GRAPHS:
        texts.forward(count)
    backend.reset()
    for ids, fed, logits in zip(texts.ids, texts.fed, texts.logits):
        if logits:
            _compare(backend.network, ids[:fed], logits, backend.arithmetic)


def _error(logits: Tensor, exact: Tensor) -> float:
    """Returns the largest relative error of any token, or infinity if a logit is not finite."""
    spread = (exact - exact.mean(-1, keepdim=True)).norm(dim=-1) + 1e-3 * exact.norm(dim=-1)
    return float(
        ((logits - exact).norm(dim=-1) / (spread + 1e-6)).nan_to_num(torch.inf, torch.inf).max()
    )


def _compare(
    network: GPT, ids: list[int], ours: dict[int, Tensor], arithmetic: torch.dtype
) -> None:
    tokens, positions = torch.tensor([ids], device=network.device), list(ours)
    exact = network.head(network(tokens)[0, positions])
    error = _error(torch.stack(list(ours.values())), exact)
    if error <= _TOLERANCE[arithmetic] or not exact.isfinite().all():
        return  # damaged weights are reported when the model is used
    # Some models are sensitive to 16-bit rounding, or overflow, so allow twice the error that torch
    # has in the same type.
    vectors = {name: p.to(arithmetic) for name, p in network.named_parameters() if p.dim() == 1}
    rounded = network.head(torch.func.functional_call(network, vectors, tokens)[0, positions])
    if error > 2 * _error(rounded, exact):
        raise Mismatch(f"their logits differ from torch's by {error:.2g} of their spread")
