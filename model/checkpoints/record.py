"""What every reader produces: one config, and weights that are read only when asked for."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpu_compat.files.stored import StoredTensor, aligned_empty
from mpu_compat.messages import Message

from ..errors import ModelError, Unsupported
from ..networks.config import Config, ConvConfig, GPTConfig, Shapes
from ..networks.formats import INT8, WeightFormat

HEAD = "head.linear.weight"  # in all our networks, unless it is tied to the word table


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    stored: StoredTensor | None = None  # if it is a file's tensor, unchanged
    transpose: "Weight | None" = None  # if it was made from its transpose

    @classmethod
    def of(cls, tensor: StoredTensor) -> "Weight":
        return cls(tensor.shape, tensor.dtype, tensor.read, tensor)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Weight":
        return cls(shape, dtype, lambda: torch.zeros(shape, dtype=dtype))

    @classmethod
    def in_memory(cls, tensor: Tensor) -> "Weight":
        """Read as it then is, wherever it lies."""
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor.detach().to("cpu", copy=True))

    def is_alias_of(self, other: "Weight") -> bool:
        """As tied weights are in a torch file. Nothing is read."""
        if self.stored is None or other.stored is None:
            return self is other
        return self.stored.same_data(other.stored)

    def computed(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Arithmetic, whose result stays in float32: the stored type would round it."""

        def read() -> Tensor:
            return aligned_empty(self.shape, torch.float32).copy_(change(self.read().float()))

        return Weight(self.shape, torch.float32, read)

    def then(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> "Weight":
        """A rearrangement: `change` returns a view, which is copied out in order."""

        def read() -> Tensor:
            view = change(self.read())
            return aligned_empty(tuple(view.shape), view.dtype).copy_(view).view(shape)

        return Weight(shape, self.dtype, read)

    def transposed(self) -> "Weight":
        return self.transpose or replace(self.then(Tensor.t, self.shape[::-1]), transpose=self)

    def split(self, sizes: list[int]) -> list["Weight"]:
        """Runs of rows: the reverse of `stacked`."""
        return [
            self.then(partial(torch.narrow, dim=0, start=start, length=n), (n, *self.shape[1:]))
            for start, n in zip(accumulate(sizes, initial=0), sizes)
        ]

    def with_heads_sorted(self, heads: int) -> "Weight":
        """Rows of [heads, 3, size] become all queries, all keys, all values."""
        return self.then(lambda rows: rows.unflatten(0, (heads, 3, -1)).transpose(0, 1), self.shape)

    def with_heads_together(self, heads: int) -> "Weight":
        """The reverse of `with_heads_sorted`."""
        return self.then(lambda rows: rows.unflatten(0, (3, heads, -1)).transpose(0, 1), self.shape)

    @classmethod
    def stacked(cls, parts: list["Weight"]) -> "Weight":
        """The parts' rows, one after the other."""
        if any(not part.shape or part.shape[1:] != parts[0].shape[1:] for part in parts):
            shapes = " and ".join(str(list(part.shape)) for part in parts[:3])
            raise ModelError(
                Message("Parts of one weight have the shapes {}: the file is damaged.", shapes)
            )
        rows = [part.shape[0] for part in parts]
        shape = (sum(rows), *parts[0].shape[1:])
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))

        def read() -> Tensor:
            whole = aligned_empty(shape, dtype)
            for target, part in zip(whole.split(rows), parts):
                target.copy_(part.read())
            return whole

        return cls(shape, dtype, read)


Tensors = dict[str, Weight]
StandardForm = tuple[dict[str, Any], Tensors]  # config.json, and transformers' weights


def no_standard_form(feature: str) -> NoReturn:
    raise ModelError(
        Message(
            "transformers has no {}, so this model has no Hugging Face form. Use it with "
            "`generate` or the server instead.",
            feature,
        )
    )


@dataclass(frozen=True)
class TextHints:
    """What a checkpoint says about its tokenizer."""

    megatron: bool = False
    model_type: str | None = None  # transformers' name for it, which implies a tokenizer
    dictionary_start: int | None = None  # if it has a fairseq dictionary, the id that begins a text
    claimed_end_ids: tuple[int, ...] = ()  # in its config, which is often another model's
    end_ids: tuple[int, ...] = ()  # named on purpose
    needs_start_token: bool = False  # before a prompt, though the tokenizer's files do not say so
    file: str | None = None  # where its trainer keeps the tokenizer, from a folder above
    from_training_text: bool = False  # its trainer may have numbered a text's characters
    hub_id: str | None = None  # the tokenizer that its trainer took from the hub
    tuned_from: str = ""  # the model that its config was first read from, which proves nothing


@dataclass(frozen=True)
class Checkpoint:
    layout: str
    config: Config
    weights: dict[str, Weight]  # under the names of the network that `config` describes
    standard_form: Callable[["Checkpoint"], StandardForm]  # how transformers would have it
    heads_from: str = Message("stored in the checkpoint")
    heads_open: bool = False  # the count may be given or measured, until `with_heads`
    tensor_shards: int = 1
    pipeline_stages: int = 1
    qkv_by_head: bool = False  # rows are [heads, 3, size], to be sorted once heads are known
    text: TextHints = field(default_factory=TextHints)
    notes: list[str] = field(default_factory=list)

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def dtype(self) -> torch.dtype:
        """The type of most of the weights."""
        counts: Counter[torch.dtype] = Counter()
        for weight in self.weights.values():
            counts[weight.dtype] += math.prod(weight.shape)
        return counts.most_common(1)[0][0]

    def memory(self, format: WeightFormat) -> int:
        """Bytes of weights once loaded. Beside quantised ones, an embedding or head has 16 bits."""
        config, total = self.config, 0
        for name, weight in self.weights.items():
            is_table = config.vocab in weight.shape[:1] or "position_embeddings" in name
            stays_float = format.dtype or is_table or isinstance(config, ConvConfig)
            if len(weight.shape) != 2:
                total += math.prod(weight.shape) * (format.dtype or torch.float32).itemsize
            elif stays_float:
                total += math.prod(weight.shape) * format.float_type(weight.dtype).itemsize
            else:
                total += format.matrix_bytes(*weight.shape)
        if not format.dtype and isinstance(config, GPTConfig) and config.is_like_gpt2:
            total += INT8.matrix_bytes(config.vocab, config.width)  # its head is quantised apart
        return total

    def with_heads(self, heads: int, origin: str) -> "Checkpoint":
        assert isinstance(self.config, GPTConfig)
        weights = dict(self.weights)
        for name, weight in self.weights.items():
            if self.qkv_by_head and "query_key_value" in name:
                weights[name] = weight.with_heads_sorted(heads)
        config = replace(self.config, heads=heads)
        return replace(
            self,
            config=config,
            weights=weights,
            heads_from=origin,
            heads_open=False,
            qkv_by_head=False,
        )


def some(names: Any, most: int = 3) -> str:
    ordered = sorted(names)
    listed = ", ".join(name[:120] for name in ordered[:most])
    return Message("{} and {} more", listed, len(ordered) - most) if ordered[most:] else listed


def refuse_features(names: Any, features: Mapping[str, str], *step: str) -> None:
    """`features` maps a pattern of weight names to what such a weight reveals."""
    for pattern, feature in features.items():
        if any(re.search(pattern, name) for name in names):
            raise Unsupported(feature, *step)


def matrix_shape(weights: Tensors, name: str) -> tuple[int, int]:
    if name not in weights:
        raise ModelError(Message("The checkpoint lacks the weight {}. Give a complete one.", name))
    shape = weights[name].shape
    if len(shape) != 2 or 0 in shape:
        raise ModelError(
            Message("The weight {} has the shape {}: the file is damaged.", name, list(shape))
        )
    return shape[0], shape[1]


def count_layers(names: Any, pattern: str) -> int:
    return len({found[1] for name in names if (found := re.match(pattern, name))})


def unknown_weights(names: Any) -> Unsupported:
    return Unsupported(
        Message("weights that this kind of network does not have ({})", some(names)),
        Message("If they play no part in writing, save the language model without them."),
    )


def check_weights(weights: dict[str, Weight], shapes: Shapes) -> None:
    """Every weight is accounted for, in both directions."""
    if extra := weights.keys() - shapes.keys():
        raise unknown_weights(extra)
    if missing := shapes.keys() - weights.keys():
        if all(name.endswith(".bias") for name in missing) and len(missing) > 1:
            raise Unsupported(Message("layers without biases (it lacks {})", some(missing)))
        raise ModelError(
            Message("The checkpoint lacks the weights {}. Give a complete one.", some(missing))
        )
    for name, weight in weights.items():
        if weight.shape != shapes[name]:
            raise Unsupported(
                Message("a {} of shape {}, not {}", name, list(weight.shape), list(shapes[name]))
            )
        if not weight.dtype.is_floating_point or weight.dtype.itemsize == 1:
            raise Unsupported(Message("quantised weights ({} is {})", name, weight.dtype))
