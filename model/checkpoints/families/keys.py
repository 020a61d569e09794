"""The keys of a Hugging Face `config.json`. Each is read into a `GPTConfig` and written from one.

A key's default is the value that transformers takes when the key is absent.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ...networks.config import Activation, Biased, GPTConfig
from ..options import Options, whole_number

ACTIVATIONS: dict[str, Activation] = {  # the first name for each activation is the one written
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
}
_MAX_SINUSOIDS = 1 << 27  # they are computed, so no stored weight bounds their size


class NotOurs(Exception):
    """Our network does not compute just what these settings or weights describe."""


class Key(Protocol):
    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        """Returns `config` with this key's fields set. The earlier keys' are set already."""

    def write(self, config: GPTConfig) -> Options:
        """Returns the closest settings. Only reading them back shows if they match `config`."""


def require(condition: object) -> None:
    if not condition:
        raise NotOurs


def positive_count(value: Any) -> int:
    if not (count := whole_number(value)):
        raise NotOurs
    return count


def positive_number(value: Any) -> float:
    require(type(value) in (int, float) and 0 < value < 1e30)
    return float(value)


def is_on(settings: Options, name: str, default: bool) -> bool:
    value = settings.get(name, default)
    require(isinstance(value, bool))
    return bool(value)


def _with(config: GPTConfig, changes: Mapping[str, Any]) -> GPTConfig:
    return replace(config, **changes)


@dataclass(frozen=True)
class Size:
    """A required size. transformers also takes it from its `aliases`, which must agree."""

    size: str
    name: str
    aliases: tuple[str, ...] = ()
    default: int | None = None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        given = [settings[name] for name in (self.name, *self.aliases) if name in settings]
        [value, *others] = map(positive_count, given or [self.default])
        require(all(other == value for other in others))
        return _with(config, {self.size: value})

    def write(self, config: GPTConfig) -> Options:
        return {self.name: getattr(config, self.size)}


@dataclass(frozen=True)
class Copy:
    """A size that transformers ignores, and that other tools need."""

    size: str
    name: str

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        return config

    def write(self, config: GPTConfig) -> Options:
        return {self.name: getattr(config, self.size)}


@dataclass(frozen=True)
class InnerWidth:
    """The MLP's width: the value of the key `name` if it is set, else 4 times the model's width."""

    name: str | None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        given = settings.get(self.name) if self.name else None
        return replace(config, inner=4 * config.width if given is None else positive_count(given))

    def write(self, config: GPTConfig) -> Options:
        return {self.name: config.inner} if self.name else {}


@dataclass(frozen=True)
class KeyValueHeads:
    default: int | None = None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        groups = positive_count(settings.get("num_key_value_heads", self.default) or config.heads)
        require(config.heads % groups == 0)
        return replace(config, query_groups=groups)

    def write(self, config: GPTConfig) -> Options:
        return {"num_key_value_heads": config.kv_heads}


@dataclass(frozen=True)
class HeadSize:
    default: int | None = None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        size = settings.get("head_dim", self.default) or config.width // config.heads
        return replace(config, channels_per_head=positive_count(size))

    def write(self, config: GPTConfig) -> Options:
        return {"head_dim": config.head_size}


@dataclass(frozen=True)
class Epsilon:
    name: str
    default: float = 1e-5

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        eps = settings.get(self.name, self.default)
        require(type(eps) in (int, float) and 0 <= eps < 1)
        return replace(config, eps=float(eps))

    def write(self, config: GPTConfig) -> Options:
        return {self.name: config.eps}


@dataclass(frozen=True)
class ActivationName:
    name: str
    default: str

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        theirs = settings.get(self.name, self.default)
        require(isinstance(theirs, str) and theirs in ACTIVATIONS)
        return replace(config, activation=ACTIVATIONS[theirs])

    def write(self, config: GPTConfig) -> Options:
        names = (theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)
        return {self.name: next(names)}


@dataclass(frozen=True)
class Switch:
    """Sets some fields when it is `on`, and others when it is `off`."""

    name: str
    default: bool
    on: Mapping[str, Any] = field(default_factory=dict)
    off: Mapping[str, Any] = field(default_factory=dict)

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        return _with(config, self.on if is_on(settings, self.name, self.default) else self.off)

    def write(self, config: GPTConfig) -> Options:
        if self.on:
            return {self.name: _with(config, self.on) == config}
        return {self.name: _with(config, self.off) != config}


@dataclass(frozen=True)
class Biases:
    """One switch for the biases of all these parts."""

    name: str
    parts: tuple[Biased, ...]
    default: bool = False

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        added = self.parts if is_on(settings, self.name, self.default) else ()
        return replace(config, biases=config.biases.difference(self.parts).union(added))

    def write(self, config: GPTConfig) -> Options:
        return {self.name: any(map(config.has_bias, self.parts))}


@dataclass(frozen=True)
class Only:
    """A key that must be absent or have one of `values`, which include its default."""

    name: str
    values: tuple[object, ...] = (False, None)

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        require(self.name not in settings or settings[self.name] in self.values)
        return config

    def write(self, config: GPTConfig) -> Options:
        return {}


@dataclass(frozen=True)
class SoftCap:
    cap: str
    name: str
    default: float | None = None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        value = settings.get(self.name, self.default)
        return _with(config, {self.cap: None if value is None else positive_number(value)})

    def write(self, config: GPTConfig) -> Options:
        return {self.name: getattr(config, self.cap)}


@dataclass(frozen=True)
class EmbeddingScale:
    """Embeddings are multiplied by sqrt(width), unless the key `switch` turns that off."""

    switch: str | None = None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        if self.switch and not is_on(settings, self.switch, True):
            return config
        return replace(config, embedding_scale=config.width**0.5)

    def write(self, config: GPTConfig) -> Options:
        return {self.switch: config.embedding_scale != 1} if self.switch else {}


class QueryScalar:
    """Gemma divides the attention scores by the square root of `query_pre_attn_scalar`."""

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        scalar = positive_count(settings.get("query_pre_attn_scalar", 256))
        return replace(config, attention_scale=scalar**-0.5)

    def write(self, config: GPTConfig) -> Options:
        return {"query_pre_attn_scalar": round(config.score_scale**-2)}


class Sinusoids:
    """XGLM zeroes the sinusoids of its padding id, which must lie before the first position."""

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        require(settings.get("pad_token_id") in (None, 0, 1))
        require(config.width >= 4 and config.context * config.width <= _MAX_SINUSOIDS)
        return replace(config, positions="sinusoidal", position_offset=2)

    def write(self, config: GPTConfig) -> Options:
        return {}
