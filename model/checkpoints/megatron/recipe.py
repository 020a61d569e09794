"""What a trainer's settings say about the network, in words that all the trainers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from mpu_compat.messages import Message

from ...errors import Unsupported
from ...networks.config import Activation
from ...networks.positions import Scaling
from ..options import Options, shown
from ..record import TextHints

Meaning = TypeVar("Meaning")
Refusals = dict[str, tuple[tuple[Any, ...], str]]  # a setting, its harmless values, what it does


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A count is 0 where it is not stored."""

    layout: str
    layers: int
    heads: int
    groups: int = 0
    head_size: int = 0
    context: int = 0
    tensor_shards: int = 1
    stages: int = 1

    activation: Activation
    gated: bool = False
    norm: Literal["layer", "rms"] = "layer"
    eps: float
    all_biases: bool = True  # otherwise there may be any, or none
    tied: bool | None = None
    qk_norm: bool = False
    parallel_residual: bool = False

    positions: Literal["learned", "rotary", "alibi"] = "learned"
    rotary_share: float = 1.0
    rotary_base: float = 10_000.0
    rotary_interleaved: bool = False
    rotary_scaling: Scaling | None = None
    window: int = 0
    slides: Callable[[int], bool] = lambda layer: True
    may_be_sparse: bool = False  # with no trace of it in the weights

    # How the weights are stored. QKV rows are ordered within each rank: all queries, all keys and
    # all values; or channel by channel; or each group's queries, its key and its value.
    qkv_order: Literal["by kind", "by channel", "by group"] = "by group"
    gate_second: bool = False  # each rank's rows are [linear, activated]
    norms_less_one: Literal["none", "all", "all but the last"] = "none"
    one_norm_per_layer: bool = False  # the MLP reads what attention's norm gives
    ranks_drift: bool = False  # each trained its own copy of the norms
    output_biases_add: bool = False  # each rank adds its own

    text: TextHints
    notes: tuple[str, ...] = ()


def refuse(options: Options, refusals: Refusals) -> None:
    """A setting that is absent or None is harmless."""
    for key, (harmless, feature) in refusals.items():
        if options.get(key) is not None and options[key] not in harmless:
            raise Unsupported(Message("{} ({} is {})", feature, key, shown(options[key])))


def meaning(options: Options, key: str, default: str, known: dict[str, Meaning]) -> Meaning:
    """Of a setting that is one of a few words."""
    word = options.get(key) or default
    if not isinstance(word, str) or word.lower() not in known:
        raise Unsupported(Message("the {} {}", key, shown(word)))
    return known[word.lower()]
