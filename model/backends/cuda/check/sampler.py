"""Checks the sampler on synthetic logits, with a row for each filter and each kind of edit."""

import math
import random

import numpy as np
import torch

from ....settings import Settings
from ...draws import NO_AMOUNTS, NO_IDS, Choice, Draw, Edits, Floats, Ids, bitmask_of
from ...host_sampling import apply_edits, choose_on_host, passing
from ..backend import Fused
from .comparing import Mismatch

_LIKELY = 40  # tokens per row with a significant probability
_FILTERS: tuple[dict[str, float], ...] = (
    {},
    {"top_k": 7},
    {"top_k": 30, "temperature": 0.5},
    {"top_p": 0.6},
    {"top_p": 0.9, "temperature": 2},
    {"min_p": 0.3},
    {"typical_p": 0.5},
    {"top_k": 25, "top_p": 0.95, "min_p": 0.05, "typical_p": 0.8},
)
_NO_EDITS = Edits(NO_IDS, 1, NO_IDS, NO_AMOUNTS, NO_IDS)

Row = tuple[Floats, Draw]


def check_sampler(backend: Fused) -> None:
    """Compares the kernel with the host sampler. The batch's last row is left as padding."""
    rows = _rows(backend.logits.shape[1], random.Random(0))
    logits, draws = np.stack([logits for logits, _ in rows]), [draw for _, draw in rows]
    backend.logits[: len(rows)] = torch.from_numpy(logits).to(backend.logits.device)
    places = [(0, 1 + row, 2 + row) for row in range(len(rows))]
    choices = backend.sampler.start(draws, places)()
    wanted = [choose_on_host(*row) for row in rows]
    next_step = [[*place, choice.token if choice else 0] for place, choice in zip(places, wanted)]
    next_step += [[0, 0, 0, 0]] * (len(backend.places) - len(rows))
    if not all(map(_agree, choices, wanted)) or backend.places.tolist() != next_step:
        raise Mismatch("their sampler chooses other tokens than torch's")


def _rows(vocab: int, rng: random.Random) -> list[Row]:
    def some_logits() -> tuple[Floats, Ids]:
        """Returns logits and their likely ids, likeliest first, with adjacent and extreme ids."""
        near = [0, vocab - 1, *range(vocab // 2, min(vocab, vocab // 2 + _LIKELY // 4))]
        likely = list(dict.fromkeys(near + rng.sample(range(vocab), min(vocab, _LIKELY))))[:_LIKELY]
        rng.shuffle(likely)
        logits = np.linspace(-60, -50, vocab, dtype=np.float32)
        logits[likely] = np.linspace(1.5, -1.5, len(likely))
        return logits, np.array(likely)

    def filtered(**filters: float) -> Settings:
        return Settings.model_validate({"temperature": 1, "top_k": 0, "top_p": 1} | filters)

    rows = []
    for filters in _FILTERS:
        rows.append(_aimed(some_logits()[0], filtered(**filters), _NO_EDITS))

    logits, likely = some_logits()
    unlikely = np.setdiff1d(np.arange(min(vocab, 2000)), likely)  # so that each list is long
    some = np.concatenate([unlikely, likely[1::3]])
    amounts = np.linspace(-1, 1, len(some), dtype=np.float32)
    allowed = bitmask_of(~np.isin(np.arange(vocab), likely[2::3]))
    for edits in (
        Edits(
            np.concatenate([unlikely, likely[: len(likely) // 4]]), 3, NO_IDS, NO_AMOUNTS, NO_IDS
        ),
        Edits(NO_IDS, 1, some, amounts, NO_IDS),
        Edits(NO_IDS, 1, NO_IDS, NO_AMOUNTS, some, allowed),
    ):
        rows.append(_aimed(logits, filtered(), edits))

    tied, broken = logits.copy(), logits.copy()
    tied[likely[1:3]], broken[likely[-1]] = logits.max(), np.nan
    banned = Edits(NO_IDS, 1, NO_IDS, NO_AMOUNTS, likely[:1])
    penalised = Edits(likely[:1], 3, NO_IDS, NO_AMOUNTS, NO_IDS)
    return [
        *rows,
        (logits - 3, Draw(Settings(greedy=True), penalised, 0.999)),  # a negative logit must fall
        (tied, Draw(Settings(greedy=True), _NO_EDITS, 0.999, alternatives=0)),
        (logits, Draw(Settings(greedy=True), banned, 0.999, alternatives=5)),
        (broken, Draw(filtered(), _NO_EDITS, 0.5)),
    ]


def _aimed(logits: Floats, settings: Settings, edits: Edits) -> Row:
    """Returns a row whose random number falls mid-way into an unlikely token's interval.

    Rounding then cannot change the choice, and almost any change to the probabilities does.
    """
    scores = logits.copy()
    apply_edits(scores, edits)
    kept = scores[passing(scores, settings)].astype(np.float64)
    probabilities = np.exp((kept - kept.max()) / settings.temperature)
    probabilities /= probabilities.sum()
    middles = probabilities.cumsum() - probabilities / 2
    in_play = probabilities > 1e-4
    inner = in_play & (abs(middles - 0.5) < 0.4)  # the CDF barely moves near 0 and 1
    target = np.where(inner if inner.any() else in_play, probabilities, np.inf).argmin()
    return logits, Draw(settings, edits, float(middles[target]))


def _agree(ours: Choice | None, wanted: Choice | None) -> bool:
    if ours is None or wanted is None:
        return ours is wanted
    pairs = ([(one.token, one.logprob or 0), *one.alternatives] for one in (ours, wanted))
    return all(a == b and math.isclose(p, q, abs_tol=1e-3) for (a, p), (b, q) in zip(*pairs))
