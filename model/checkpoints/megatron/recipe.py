"""The network's settings in one form for all the trainers that derive from Megatron."""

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
# Maps a setting to its harmless values, and to the name of the feature that other values turn on.
Refusals = dict[str, tuple[tuple[Any, ...], str]]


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
    all_biases: bool = True  # if False, the weights show which biases exist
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
    may_be_sparse: bool = False  # block-sparse attention may leave no trace in the weights

    # How the weights are stored. QKV rows are ordered within each rank: all queries, all keys and
    # all values; or channel by channel; or each group's queries, its key and its value.
    qkv_order: Literal["by kind", "by channel", "by group"] = "by group"
    gate_second: bool = False  # each rank's rows are [linear, activated]
    norms_less_one: Literal["none", "all", "all but the last"] = "none"
    one_norm_per_layer: bool = False  # the MLP shares attention's input norm
    ranks_drift: bool = False  # each tensor rank trained its own copy of the norms
    output_biases_add: bool = False  # the ranks' output biases must be summed

    text: TextHints
    notes: tuple[str, ...] = ()


def refuse(options: Options, refusals: Refusals) -> None:
    """Raises `Unsupported` for a setting that is present, not None and not a harmless value."""
    for key, (harmless, feature) in refusals.items():
        if options.get(key) is not None and options[key] not in harmless:
            raise Unsupported(Message("{} ({} is {})", feature, key, shown(options[key])))


def meaning(options: Options, key: str, default: str, known: dict[str, Meaning]) -> Meaning:
    """Returns the entry in `known` for a string setting, or raises `Unsupported`."""
    word = options.get(key) or default
    if not isinstance(word, str) or word.lower() not in known:
        raise Unsupported(Message("the {} {}", key, shown(word)))
    return known[word.lower()]
