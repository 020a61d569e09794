"""One record for each kind of network: all that is needed to build it, apart from the weights."""

from dataclasses import dataclass, field
from typing import Any, Literal

Shapes = dict[str, tuple[int, ...]]
RECURRENT_CONTEXT = 65536  # such networks have no limit of their own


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
class GPTConfig:
    layers: int
    width: int
    inner: int
    heads: int  # 0 until known
    context: int
    vocab: int  # embedding rows, padding included
    gelu: Literal["tanh", "none"] = "tanh"  # torch's names: "none" is the exact form
    eps: float = 1e-5
    sparsity: Sparsity | None = None

    @property
    def cache_values(self) -> int:
        """How many numbers one row's cache holds when it is full."""
        return 2 * self.layers * self.context * self.width

    def shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {
            "word_embeddings.weight": (self.vocab, width),
            "position_embeddings.weight": (self.context, width),
        }
        parts: Shapes = {"transformer.final_layernorm": (width,)}
        for layer in range(self.layers):
            for name, shape in {
                "input_layernorm": (width,),
                "attention.query_key_value": (3 * width, width),
                "attention.dense": (width, width),
                "post_attention_layernorm": (width,),
                "mlp.dense_h_to_4h": (self.inner, width),
                "mlp.dense_4h_to_h": (width, self.inner),
            }.items():
                parts[f"transformer.layers.{layer}.{name}"] = shape
        return shapes | with_biases(parts)


@dataclass(frozen=True)
class ConvConfig:
    """fairseq's `lightconv_lm`."""

    width: int
    heads: int
    context: int
    vocab: int
    kernels: tuple[int, ...]  # filter length, per layer
    glu: bool
    softmax: bool
    sinusoidal: bool
    start: int  # the id that begins every text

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
    settings: dict[str, Any] = field(repr=False)  # the contents of config.json


Config = GPTConfig | ConvConfig | TransformersConfig


def with_biases(parts: Shapes) -> Shapes:
    return {
        f"{name}.{kind}": shape if kind == "weight" else shape[:1]
        for name, shape in parts.items()
        for kind in ("weight", "bias")
    }
