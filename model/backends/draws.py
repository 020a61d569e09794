"""The inputs and outputs of a sampler, for one row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..settings import Settings

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
Bitmask = NDArray[np.int32]  # token t is bit t % 32 of word t // 32
NO_IDS: Ids = np.zeros(0, np.int64)
NO_AMOUNTS: Floats = np.zeros(0, np.float32)
LEAST_TEMPERATURE = 1e-5  # dividing logits by a lower temperature could overflow


@dataclass(slots=True)
class Edits:
    """The penalties, biases and bans on a row's logits, applied in the order of these fields."""

    scaled: Ids  # logits divided by `factor` (multiplied if negative), once even if repeated
    factor: float
    shifted: Ids  # has no duplicates
    amounts: Floats  # added to the logits of `shifted`
    banned: Ids
    allowed: Bitmask | None = None  # if set, every other token is banned


def flags_of(bitmask: Bitmask, vocab: int) -> NDArray[np.bool_]:
    """Returns whether each token's bit is set."""
    return np.unpackbits(bitmask.view(np.uint8), count=vocab, bitorder="little").view(np.bool_)


def bitmask_of(flags: NDArray[np.bool_]) -> Bitmask:
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view(np.int32)


@dataclass(slots=True)
class Draw:
    """The sampling parameters of one row for one step."""

    settings: Settings  # only the filters are read: the penalties are in `edits`
    edits: Edits
    uniform: float  # in [0, 1)
    alternatives: int | None = None  # if set, return log-probabilities and this many top tokens


@dataclass(slots=True)
class Choice:
    """A sampled token. Log-probabilities are of the raw logits, and None unless requested."""

    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
