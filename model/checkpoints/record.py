"""What every checkpoint reader returns: a config, and weights that are read lazily."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor

from mpu_compat.files.stored import StoredTensor, aligned_empty
from mpu_compat.messages import Message

from ..errors import ModelError
from ..networks.config import Config, ConvConfig, GPTConfig
from ..networks.formats import INT4, INT4_OR_INT8, INT8, WeightFormat
from ..networks.quantised import Levels

EMBEDDING = "word_embeddings.weight"
HEAD = "head.linear.weight"  # in all our networks, unless it is tied to the embedding


@dataclass(frozen=True)
class FourBit:
    """The rows of a matrix that its file stores with levels that our int4 can keep."""

    read: Callable[[], Iterator[Levels]]
    is_whole: bool  # these are all of its rows


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    stored: StoredTensor | None = None  # if it is a file's tensor, unchanged
    transpose: "Weight | None" = None  # if it was made from its transpose
    four_bit: FourBit | None = None

    @classmethod
    def of(cls, tensor: StoredTensor) -> "Weight":
        return cls(tensor.shape, tensor.dtype, tensor.read, tensor)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Weight":
        return cls(shape, dtype, lambda: torch.zeros(shape, dtype=dtype))

    @classmethod
    def in_memory(cls, tensor: Tensor) -> "Weight":
        """Wraps a live tensor on any device. Each read copies its current values to the CPU."""
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor.detach().to("cpu", copy=True))

    def format_in(self, model_format: WeightFormat) -> WeightFormat:
        """Returns the format that this matrix has in a model that is loaded in `model_format`."""
        if model_format != INT4_OR_INT8:
            return model_format
        return INT4 if self.four_bit and self.four_bit.is_whole else INT8

    def is_alias_of(self, other: "Weight") -> bool:
        """Whether both share their storage, as tied weights in a torch file do. No data is read."""
        if self.stored is None or other.stored is None:
            return self is other
        return self.stored.same_data(other.stored)

    def computed(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Applies `change` lazily in float32, and keeps that type so as not to round the result."""

        def read() -> Tensor:
            return aligned_empty(self.shape, torch.float32).copy_(change(self.read().float()))

        return Weight(self.shape, torch.float32, read)

    def then(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> "Weight":
        """Rearranges the values lazily: `change`'s result is copied and viewed as `shape`."""

        def read() -> Tensor:
            view = change(self.read())
            return aligned_empty(tuple(view.shape), view.dtype).copy_(view).view(shape)

        return Weight(shape, self.dtype, read)

    def transposed(self) -> "Weight":
        return self.transpose or replace(self.then(Tensor.t, self.shape[::-1]), transpose=self)

    def split(self, sizes: list[int]) -> list["Weight"]:
        """Splits the rows into parts of the given sizes. This is the inverse of `stacked`."""
        if len(sizes) == 1:
            return [self]
        return [
            self.then(partial(torch.narrow, dim=0, start=start, length=n), (n, *self.shape[1:]))
            for start, n in zip(accumulate(sizes, initial=0), sizes)
        ]

    def with_heads_sorted(self, heads: int) -> "Weight":
        """Reorders QKV rows from [heads, 3, size] to all queries, all keys, then all values."""
        return self.then(lambda rows: rows.unflatten(0, (heads, 3, -1)).transpose(0, 1), self.shape)

    def with_heads_together(self, heads: int) -> "Weight":
        """The reverse of `with_heads_sorted`."""
        return self.then(lambda rows: rows.unflatten(0, (3, heads, -1)).transpose(0, 1), self.shape)

    @classmethod
    def stacked(cls, parts: list["Weight"]) -> "Weight":
        """Concatenates the parts' rows lazily."""
        if len(parts) == 1:
            return parts[0]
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
    model_type: str | None = None  # the `model_type` in transformers, which implies a tokenizer
    dictionary_start: int | None = None  # the start token's id, if it uses a fairseq dictionary
    claimed_end_ids: tuple[int, ...] = ()  # from its config, and often inherited from a base model
    end_ids: tuple[int, ...] = ()  # those that were set on purpose
    needs_start_token: bool = False  # even though the tokenizer's files do not say so
    file: str | None = None  # the trainer's path for the tokenizer, relative to a parent folder
    from_training_text: bool = False  # the vocabulary may be the training text's characters
    hub_id: str | None = None  # the tokenizer that its trainer took from the hub
    tuned_from: str = ""  # the config's `_name_or_path`, which is only a hint
    # A GGUF file's metadata, which holds its tokenizer and its chat template.
    embedded: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Checkpoint:
    layout: str
    config: Config
    weights: dict[str, Weight]  # under the names of the network that `config` describes
    standard_form: Callable[["Checkpoint"], StandardForm]  # converts to transformers' format
    heads_from: str = Message("stored in the checkpoint")
    heads_open: bool = False  # the head count may be given or measured, until `with_heads`
    tensor_shards: int = 1
    pipeline_stages: int = 1
    qkv_by_head: bool = False  # rows are [heads, 3, size], to be sorted once heads are known
    text: TextHints = field(default_factory=TextHints)
    notes: list[str] = field(default_factory=list)
    quantised_as: str = ""  # the types of a quantised GGUF file, whose weights are read as float32

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that holds the most parameters."""
        counts: Counter[torch.dtype] = Counter()
        for weight in self.weights.values():
            counts[weight.dtype] += math.prod(weight.shape)
        return counts.most_common(1)[0][0]

    def memory(self, format: WeightFormat) -> int:
        """Returns the bytes of the loaded weights.

        In a quantised model the embedding and the head are counted at 16 bits.
        """
        config, total = self.config, 0
        for name, weight in self.weights.items():
            is_embedding_or_head = config.vocab in weight.shape[:1] or "position_embeddings" in name
            stays_float = format.dtype or is_embedding_or_head or isinstance(config, ConvConfig)
            if len(weight.shape) != 2:
                total += math.prod(weight.shape) * (format.dtype or torch.float32).itemsize
            elif stays_float:
                total += math.prod(weight.shape) * format.float_type(weight.dtype).itemsize
            else:
                total += weight.format_in(format).matrix_bytes(*weight.shape)
        if not format.dtype and isinstance(config, GPTConfig) and config.is_like_gpt2:
            total += INT8.matrix_bytes(config.vocab, config.width)  # the head's int8 copy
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
