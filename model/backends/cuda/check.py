"""The kernels against plain torch, on this card and with this model, before they are trusted."""

import random

import numpy as np
import torch
from torch import Tensor

from ...networks.gpt import GPT
from ...settings import Settings
from .. import Feed
from ..draws import Draw, Edits
from ..sampling import choose
from .backend import ROW_COUNTS, Fused

_PROMPT = 20  # tokens: more than a graph takes
# Of the logits' error to their spread. A wrong kernel gives about 1.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
_SETTINGS = Settings(top_k=7, top_p=0.9, min_p=0.01, typical_p=0.9)


@torch.inference_mode()
def check(backend: Fused) -> None:
    """Reads a prompt, then goes through every graph and the sampler. Raises if they differ."""
    network, rng = backend.network, random.Random(0)
    length = min(backend.context, _PROMPT + sum(ROW_COUNTS))
    ids = [rng.randrange(network.config.vocab) for _ in range(length)]
    feeds, start = [], 0
    for count in (_PROMPT, *ROW_COUNTS):
        if tokens := ids[start : start + count]:
            feeds.append(Feed(0, start, tokens, len(tokens)))
        start += count
    try:
        ours = torch.cat([backend.forward([feed]) for feed in feeds])
        _check_logits(network, ids, ours, backend.arithmetic)
        _check_sampler(backend, Feed(0, length - 1, ids[-1:], 1), rng)
    finally:
        backend.reset()


def _error(logits: Tensor, exact: Tensor) -> float:
    """Of the worst token. Infinite if any logit is not finite."""
    spread = (exact - exact.mean(-1, keepdim=True)).norm(dim=-1) + 1e-3 * exact.norm(dim=-1)
    return float(
        ((logits - exact).norm(dim=-1) / (spread + 1e-6)).nan_to_num(torch.inf, torch.inf).max()
    )


def _check_logits(network: GPT, ids: list[int], ours: Tensor, arithmetic: torch.dtype) -> None:
    tokens = torch.tensor([ids], device=network.device)
    exact = network.head(network(tokens))[0]
    error = _error(ours, exact)
    if error <= _TOLERANCE[arithmetic] or not exact.isfinite().all():
        return  # damaged weights are reported when the model is used
    # Some models are that sensitive to 16 bits, or overflow in them. Then torch does no better.
    vectors = {name: p.to(arithmetic) for name, p in network.named_parameters() if p.dim() == 1}
    rounded = network.head(torch.func.functional_call(network, vectors, tokens))[0]
    if error > 2 * _error(rounded, exact):
        raise RuntimeError(f"their logits differ from torch's by {error:.2g} of their spread")


def _check_sampler(backend: Fused, feed: Feed, rng: random.Random) -> None:
    logits = backend.forward([feed]).cpu()
    best = logits[0].argsort(descending=True)[:3].numpy()
    edits = Edits(best[1:2], 1.1, best[2:3], np.ones(len(best[2:3]), np.float32), best[:1])
    draws = [Draw(_SETTINGS, edits, rng.random()) for _ in range(3)]
    if any(backend.step([feed], [draw]) != choose(logits, [draw]) for draw in draws):
        raise RuntimeError("their sampler chooses other tokens than torch's")
