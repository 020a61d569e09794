"""The config of each kind of network: all that is needed to build it, apart from the weights."""

from dataclasses import dataclass, fields
from typing import Literal

from .positions import Rotary

Shapes = dict[str, tuple[int, ...]]
Activation = Literal["gelu_tanh", "gelu", "silu", "relu", "squared_relu"]
Biased = Literal["query_key_value", "dense", "mlp", "norm", "head"]
BLOCK_BIASES: frozenset[Biased] = frozenset({"query_key_value", "dense", "mlp", "norm"})
RECURRENT_CONTEXT = 65536  # such networks have no limit of their own
PLANNED_TOKENS = 4096  # KV caches grow on demand, so memory is planned for this many per row
_SIZES = {"layers", "width", "inner", "heads", "context", "vocab"}


@dataclass(frozen=True)
class Sparsity:
    """DeepSpeed's fixed block-sparse attention.

    A token sees its own window, and one stripe of every earlier window. Head h takes stripe
    h % patterns, counted from the window's end.
    """

    window: int
    stripe: int
    patterns: int
    layers: frozenset[int]


@dataclass(frozen=True)
class SlidingWindow:
    """A token sees the latest `window` tokens, itself included."""

    window: int
    layers: frozenset[int]


@dataclass(frozen=True)
class RotaryOverride:
    """These layers have other RoPE frequencies than the rest, or no RoPE at all."""

    rotary: Rotary | None
    layers: frozenset[int]


@dataclass(frozen=True)
class GPTConfig:
    """A decoder-only transformer. The defaults are GPT-2's block."""

    layers: int
    width: int
    inner: int
    heads: int  # 0 until known
    context: int
    vocab: int  # embedding rows, padding included
    activation: Activation = "gelu_tanh"
    eps: float = 1e-5
    sparsity: Sparsity | SlidingWindow | None = None
    norm: Literal["layer", "rms"] = "layer"
    positions: Literal["learned", "sinusoidal", "alibi"] | Rotary = "learned"
    gated: bool = False  # the first MLP matrix is [activated rows, linear rows]
    query_groups: int | None = None  # key/value heads, if fewer than `heads`
    channels_per_head: int | None = None  # if not width / heads
    biases: frozenset[Biased] = BLOCK_BIASES  # RMSNorm never has one
    embedding_norm: bool = False
    qk_norm: bool = False  # normalises each head's query and key, before RoPE
    parallel_residual: bool = False  # attention and the MLP both read the block's input
    shared_norm: bool = False  # with a parallel residual, they read it through the same norm
    output_norms: bool = False  # normalises attention's and the MLP's outputs, before the residual
    embedding_scale: float = 1.0
    position_offset: int = 0  # rows of the position embedding before the first token's
    rotary_override: RotaryOverride | None = None
    attention_scale: float | None = None  # scales the scores, if not by 1 / sqrt(head size)
    attention_cap: float | None = None  # a soft cap: a score becomes cap * tanh(score / cap)
    logit_cap: float | None = None  # the same for the logits

    @property
    def options(self) -> set[str]:
        """The names of the fields that differ from GPT-2's block."""
        changed = (field for field in fields(self) if getattr(self, field.name) != field.default)
        return {field.name for field in changed} - _SIZES

    @property
    def head_size(self) -> int:
        return self.channels_per_head or self.width // self.heads

    @property
    def kv_heads(self) -> int:
        return self.query_groups or self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.channels_per_head if self.channels_per_head else self.width

    @property
    def qkv_width(self) -> int:
        """The rows of the fused matrix: all queries, then all keys, then all values."""
        return self.query_width + 2 * self.kv_width

    @property
    def kv_width(self) -> int:
        return self.query_groups * self.head_size if self.query_groups else self.query_width

    @property
    def rotary(self) -> Rotary | None:
        return self.positions if isinstance(self.positions, Rotary) else None

    @property
    def rotaries(self) -> list[Rotary]:
        """The distinct RoPE configurations that the layers use."""
        return list(dict.fromkeys(filter(None, map(self.rotary_of, range(self.layers)))))

    @property
    def score_scale(self) -> float:
        return self.attention_scale or self.head_size**-0.5

    @property
    def sliding(self) -> SlidingWindow | None:
        return self.sparsity if isinstance(self.sparsity, SlidingWindow) else None

    @property
    def is_like_gpt2(self) -> bool:
        return self.positions == "learned" and self.has_bias("norm")

    @property
    def values_per_token(self) -> int:
        """The number of values that one token adds to the KV cache."""
        return 2 * self.layers * self.kv_width

    @property
    def cache_values(self) -> int:
        """The number of values that are planned for one row's KV cache."""
        return self.values_per_token * min(self.context, PLANNED_TOKENS)

    def cache_shape(self, rows: int, tokens: int) -> tuple[int, ...]:
        """Returns the KV cache's shape: [layers, 2, rows, key/value heads, tokens, head size]."""
        return (self.layers, 2, rows, self.kv_heads, tokens, self.head_size)

    def rotary_of(self, layer: int) -> Rotary | None:
        override = self.rotary_override
        return override.rotary if override and layer in override.layers else self.rotary

    def sparsity_of(self, layer: int) -> Sparsity | SlidingWindow | None:
        return self.sparsity if self.sparsity and layer in self.sparsity.layers else None

    def pattern_of(self, layer: int) -> tuple[int, int, int]:
        """Returns the layer's window, stripe and patterns for the kernels, each 0 if unused."""
        sparsity = self.sparsity_of(layer)
        if isinstance(sparsity, Sparsity):
            return sparsity.window, sparsity.stripe, sparsity.patterns
        return sparsity.window if sparsity else 0, 0, 0

    def has_bias(self, part: Biased) -> bool:
        return part in self.biases and not (part == "norm" and self.norm == "rms")

    def shapes(self) -> Shapes:
        """Returns each weight's shape by its name in `GPT`, except an untied head's matrix."""
        width, qkv = self.width, self.qkv_width
        shapes: Shapes = {"word_embeddings.weight": (self.vocab, width)}
        if self.positions == "learned":
            shapes["position_embeddings.weight"] = (self.position_offset + self.context, width)
        if self.has_bias("head"):
            shapes["head.linear.bias"] = (self.vocab,)

        def add(name: str, part: Biased, *shape: int) -> None:
            shapes[f"{name}.weight"] = shape
            if self.has_bias(part):
                shapes[f"{name}.bias"] = shape[:1]

        add("transformer.final_layernorm", "norm", width)
        if self.embedding_norm:
            add("embedding_layernorm", "norm", width)
        for layer in range(self.layers):
            at = f"transformer.layers.{layer}"
            add(f"{at}.input_layernorm", "norm", width)
            add(f"{at}.attention.query_key_value", "query_key_value", qkv, width)
            add(f"{at}.attention.dense", "dense", width, self.query_width)
            if not self.shared_norm:
                add(f"{at}.post_attention_layernorm", "norm", width)
            add(f"{at}.mlp.dense_h_to_4h", "mlp", (1 + self.gated) * self.inner, width)
            add(f"{at}.mlp.dense_4h_to_h", "mlp", width, self.inner)
            if self.qk_norm:
                add(f"{at}.attention.q_layernorm", "norm", self.head_size)
                add(f"{at}.attention.k_layernorm", "norm", self.head_size)
            if self.output_norms:
                add(f"{at}.attention_output_layernorm", "norm", width)
                add(f"{at}.mlp_output_layernorm", "norm", width)
        return shapes


@dataclass(frozen=True)
class RWKVConfig:
    """RWKV-4."""

    layers: int
    width: int
    attention_width: int
    inner: int
    vocab: int
    heads: int = 0  # it has none
    context: int = RECURRENT_CONTEXT

    @property
    def cache_values(self) -> int:
        return self.layers * (2 * self.width + 3 * self.attention_width)


@dataclass(frozen=True)
class ConvConfig:
    """fairseq's `lightconv_lm`."""

    width: int
    inner: int
    heads: int
    context: int
    vocab: int
    kernels: tuple[int, ...]  # filter length, per layer
    dynamic: bool  # each token computes its own filters
    glu: bool
    softmax: bool
    positions: Literal["learned", "sinusoidal", "none"]
    tied: bool
    bands: tuple[tuple[int, int], ...] = ()  # adaptive softmax: each tail's tokens and width

    @property
    def layers(self) -> int:
        return len(self.kernels)

    @property
    def cache_values(self) -> int:
        return sum(self.kernels) * self.width


@dataclass(frozen=True)
class TransformersConfig:
    """Any network that transformers can build."""

    layers: int
    width: int
    heads: int
    context: int
    vocab: int
    cache_values: int


Config = GPTConfig | RWKVConfig | ConvConfig | TransformersConfig


def with_biases(parts: Shapes) -> Shapes:
    return {
        f"{name}.{kind}": shape if kind == "weight" else shape[:1]
        for name, shape in parts.items()
        for kind in ("weight", "bias")
    }
