"""What a row brings to a sampler, and what it gets back."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..settings import Settings

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
NO_IDS: Ids = np.zeros(0, np.int64)
NO_AMOUNTS: Floats = np.zeros(0, np.float32)
LEAST_TEMPERATURE = 1e-5  # below it, dividing could overflow


@dataclass(slots=True)
class Edits:
    """All that a row's history does to its logits, in the order of these fields."""

    scaled: Ids  # divided by `factor`, or multiplied if negative; once, however often listed
    factor: float
    shifted: Ids  # each listed once
    amounts: Floats  # added to those
    banned: Ids


@dataclass(slots=True)
class Draw:
    """What one row brings to a step."""

    settings: Settings  # only the filters are read: the penalties are in `edits`
    edits: Edits
    uniform: float  # in [0, 1)
    alternatives: int | None = None  # asks for log-probabilities, and this many likeliest tokens


@dataclass(slots=True)
class Choice:
    """Log-probabilities are the model's own, before any setting; None when not asked for."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
