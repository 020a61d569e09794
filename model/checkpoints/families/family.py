"""Reads and writes the config and the weights of one Hugging Face model family."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...networks.config import GPTConfig, RotaryOverride
from ..options import Options, as_options
from ..record import EMBEDDING, HEAD, Tensors, Weight
from .keys import Key, NotOurs, Size, is_on, require
from .names import Naming, their_names

_MAX_LAYERS = 10_000
# transformers' shared code acts on these keys in any family, so a config may set one only if its
# family handles that key.
_SHARED_KEYS = """
    sliding_window layer_types attention_chunk_size per_layer_config num_kv_shared_layers
    text_config add_cross_attention
""".split()  # noqa: SIM905
# Older files store attention masks and position buffers, which we compute instead.
_BUFFERS = re.compile(r"\.(inv_freq|embed_positions\.weights|(attn|attention)\.(masked_)?bias)$")
_VOCABULARY = Size("vocab", "vocab_size")


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    naming: Naming
    block: GPTConfig  # the starting config, with the options that are fixed for this family
    keys: tuple[Key, ...]  # in the order in which they are read
    tied: bool = False  # the default of `tie_word_embeddings`

    # How the family's files store the weights.
    qkv_by_head: bool = False  # each head's query, key and value rows lie together
    transposed: bool = False  # a block's matrices are [inputs, outputs]
    norms_less_one: bool = False  # a norm multiplies by 1 + its weight
    # Maps a name's prefix in the files to its prefix in transformers' modules, where they differ.
    in_modules: Mapping[str, str] = field(default_factory=dict)
    # The prefixes of a multimodal wrapper's other networks, such as a vision tower, which are
    # ignored. A wrapper's config keeps the language model's settings in `text_config`.
    other_networks: tuple[str, ...] = ()

    # Whether to export a config that fits as this family, instead of trying the later families.
    is_preferred: Callable[[GPTConfig], bool] = lambda config: True

    def read_config(self, settings: Options) -> GPTConfig:
        """Raises `NotOurs` unless our network computes just what transformers would."""
        if self.other_networks:
            settings = as_options(settings.get("text_config"))
        config = self.block
        for key in (_VOCABULARY, *self.keys):
            config = key.read(settings, config)
            require(config.layers <= _MAX_LAYERS)
        require(config.query_width == config.heads * config.head_size)
        require(settings.get("head_dim") in (None, config.head_size))
        require(is_on(settings, "is_causal", True))
        own_keys = self._written_keys(config)
        require(all(name in own_keys or not settings.get(name) for name in _SHARED_KEYS))
        return simplified(config)

    def write_config(self, config: GPTConfig, tied: bool) -> Options:
        settings = self._written_keys(config) | {"tie_word_embeddings": tied, "pad_token_id": None}
        if self.other_networks:
            settings = {"text_config": settings, "tie_word_embeddings": tied}
        return {"model_type": self.model_type, "architectures": [self.architecture]} | settings

    def _written_keys(self, config: GPTConfig) -> Options:
        written = (key.write(config) for key in (_VOCABULARY, *self.keys))
        return {name: value for settings in written for name, value in settings.items()}

    def fitted(self, config: GPTConfig) -> GPTConfig | None:
        """Returns `config` with the biases that this family adds, or None if it does not fit.

        A config fits if writing it and reading it back gives the same network. The added biases are
        zeros, and interleaved RoPE may be converted to the rotate-half layout.
        """
        # A GPT-2's head count may still be unknown.
        wanted = replace(config, heads=config.heads or 1)
        try:
            theirs = self.read_config(self.write_config(wanted, tied=True))
        except NotOurs:
            return None
        if wanted.rotary and theirs.rotary and not theirs.rotary.interleaved:
            wanted = replace(wanted, positions=replace(wanted.rotary, interleaved=False))
        has_our_biases = all(map(theirs.has_bias, filter(config.has_bias, config.biases)))
        if has_our_biases and comparable(theirs) == comparable(wanted):
            return replace(config, biases=theirs.biases)
        return None

    def read_weights(self, stored: Tensors, config: GPTConfig, settings: Options) -> Tensors:
        """Returns the weights under our names. Raises `NotOurs` if one is missing or unknown."""
        named = self.usually_named(stored)
        stored = {n: w for n, w in named.items() if not n.startswith(self.other_networks)}
        [embedding], [head] = (their_names(name, self.naming) for name in (EMBEDDING, HEAD))
        inner = as_options(settings.get("text_config"))
        tied = is_on(inner | settings, "tie_word_embeddings", self.tied)
        if tied and head in stored and embedding not in stored:
            stored[embedding] = stored.pop(head)
        shapes = config.shapes()
        if head in stored or not tied:
            shapes[HEAD] = shapes[EMBEDDING]

        weights = {}
        for name, (rows, *columns) in shapes.items():
            names, parts = their_names(name, self.naming), []
            for theirs, count in zip(names, row_counts(config, rows, len(names))):
                require(theirs in stored)
                part = stored.pop(theirs)
                parts.append(part.transposed() if self._is_transposed(name, part) else part)
                require(parts[-1].shape == (count, *columns))
                require(part.dtype.is_floating_point and part.dtype.itemsize > 1)
            weight = Weight.stacked(parts)
            if self._is_by_head(name, config):
                weight = weight.with_heads_sorted(config.heads)
            if self._is_zero_centred(name):
                weight = weight.computed(lambda gains: gains + 1)
            weights[name] = weight
        require(not stored)
        return weights

    def write_weights(self, ours: Tensors, config: GPTConfig) -> Tensors:
        """Returns the weights with the family's names and layout.

        A matrix may have any number of columns, so this also converts a LoRA's B matrices.
        """
        weights: Tensors = {}
        for name, weight in ours.items():
            if config.rotary and config.rotary.interleaved and not self.block.rotary:
                weight = with_rope_layout(name, weight, config, interleaved=False)
            if self._is_by_head(name, config):
                weight = weight.with_heads_together(config.heads)
            if self._is_transposed(name, weight):
                weight = weight.transposed()
            if self._is_zero_centred(name):
                weight = weight.computed(lambda gains: gains - 1)
            weights |= in_their_parts(name, weight, self.naming, config)
        return weights

    def usually_named(self, stored: Tensors) -> Tensors:
        """Returns a file's weights as `save_pretrained` names them, without old buffers."""
        from_modules = {module: file for file, module in self.in_modules.items()}
        weights = {
            _renamed(n, from_modules): w for n, w in stored.items() if not _BUFFERS.search(n)
        }
        body, _, bare_embedding = their_names(EMBEDDING, self.naming)[0].partition(".")
        if bare_embedding not in weights:
            return weights
        head = f"{self.naming['head.linear']}."  # the backbone was saved without its prefix
        return {n if n.startswith(head) else f"{body}.{n}": w for n, w in weights.items()}

    def module_name(self, name: str) -> str:
        """Returns a stored weight's name among transformers' modules, which an adapter uses."""
        return _renamed(name, self.in_modules)

    def _is_by_head(self, name: str, config: GPTConfig) -> bool:
        return self.qkv_by_head and "query_key_value" in name and config.kv_heads == config.heads

    def _is_transposed(self, name: str, weight: Weight) -> bool:
        return self.transposed and ".layers." in name and len(weight.shape) == 2

    def _is_zero_centred(self, name: str) -> bool:
        return self.norms_less_one and name.endswith("layernorm.weight")


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def simplified(config: GPTConfig) -> GPTConfig:
    """Drops a sliding window that masks nothing, and a RoPE override that changes nothing."""
    if config.sliding and (config.sliding.window >= config.context or not config.sliding.layers):
        config = replace(config, sparsity=None)
    override: RotaryOverride | None = config.rotary_override
    if override and (override.rotary == config.rotary or not override.layers):
        config = replace(config, rotary_override=None)
    return config


def comparable(config: GPTConfig) -> GPTConfig:
    """Normalises a config, so that two of the same network compare equal, ignoring biases."""
    return replace(
        simplified(config),
        query_groups=config.kv_heads,
        channels_per_head=config.head_size,
        attention_scale=config.score_scale,
        biases=frozenset(),
    )


def in_their_parts(name: str, weight: Weight, naming: Naming, config: GPTConfig) -> Tensors:
    """Splits one of our weights into the tensors that a file with this naming stores."""
    names = their_names(name, naming)
    return dict(zip(names, weight.split(row_counts(config, weight.shape[0], len(names)))))


def row_counts(config: GPTConfig, rows: int, parts: int) -> list[int]:
    """Returns how many of a weight's rows each part has. Three parts are Q, K and V."""
    if parts == 3:
        return [config.query_width, config.kv_width, config.kv_width]
    return [rows // parts] * parts


def with_rope_layout(name: str, weight: Weight, config: GPTConfig, interleaved: bool) -> Weight:
    """Permutes each head's channels from interleaved RoPE to the rotate-half layout, or back.

    Queries and keys are permuted alike, so the attention scores do not change.
    """
    assert config.rotary
    size, rotated = config.head_size, config.rotary.channels
    order = torch.tensor([*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, size)])
    order = order.argsort() if interleaved else order

    def reordered(rows: Tensor) -> Tensor:
        heads = rows.unflatten(0, (-1, size))
        values = config.heads + config.kv_heads  # the index of the first value head
        return torch.cat([heads[:values, order], heads[values:]])

    affected = any(part in name for part in ("query_key_value", "q_layernorm", "k_layernorm"))
    return weight.then(reordered, weight.shape) if affected else weight
