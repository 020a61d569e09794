"""Finds the llama.cpp architecture that computes one of our networks, and lays its weights out.

A network fits an architecture if writing its keys and reading them back gives the same network.
Scales and fixed positions that llama.cpp has no key for are folded into the weights.
"""

import math
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from mpu_compat.messages import Message

from ... import report
from ...errors import ModelError
from ...networks.config import GPTConfig
from ...networks.positions import Llama3Scaling, sinusoids
from ..families import traits
from ..families.family import comparable, in_their_parts, with_rope_layout
from ..options import Options
from ..record import EMBEDDING, HEAD, Checkpoint, Tensors, Weight
from . import names
from .architectures import ARCHITECTURES, Architecture
from .rope import divisors_of
from .settings import read_config, written_keys

_POSITIONS = "position_embeddings.weight"


@dataclass(frozen=True)
class Fitted:
    architecture: Architecture
    config: GPTConfig  # as llama.cpp will compute it
    keys: Options
    weights: Tensors  # under our names, and laid out for `config`

    def parts(self, name: str) -> dict[str, Weight]:
        """Returns the file's tensors that make up one of the weights."""
        naming = names.naming_of(self.architecture, self.architecture.fused_qkv)
        return in_their_parts(name, self.weights[name], naming, self.config)

    @property
    def rope_divisors(self) -> Tensor | None:
        return _divisors(self.architecture, self.config)


def fit(checkpoint: Checkpoint) -> Fitted:
    """Raises if llama.cpp has no such network, and gives a notice for each small difference."""
    if not isinstance(ours := checkpoint.config, GPTConfig):
        _refuse(checkpoint.layout)
    weights = _with_learned_positions(ours, checkpoint.weights)
    if HEAD in weights and weights[HEAD].is_alias_of(weights[EMBEDDING]):
        del weights[HEAD]
    wanted = replace(ours, position_offset=0)
    if ours.positions == "sinusoidal":
        wanted = replace(wanted, positions="learned")
    if ours.activation == "gelu":
        wanted = replace(wanted, activation="gelu_tanh")
    if (
        (override := ours.rotary_override)
        and override.rotary
        and len(override.layers) == ours.layers
    ):
        wanted = replace(wanted, positions=override.rotary, rotary_override=None)
    configs = [wanted]
    if ours.sliding:  # a text that fits the window is computed alike without it
        configs.append(replace(wanted, sparsity=None, context=ours.sliding.window))

    family = checkpoint.text.model_type
    for config in configs:
        for architecture in sorted(ARCHITECTURES, key=lambda one: one.model_type != (family or "")):
            if theirs := _as_computed(architecture, config, tied=HEAD not in weights):
                _tell_of_differences(ours, theirs)
                keys = written_keys(architecture, config)
                return Fitted(
                    architecture, theirs, keys, _laid_out(weights, config, theirs, architecture)
                )
    _refuse(", ".join(_traits(ours)))


def _traits(config: GPTConfig) -> list[str]:
    biases = [f"{part} bias" for part in sorted(config.biases) if config.has_bias(part)]
    return [*traits(config), f"{config.activation} activation", *biases * (len(biases) != 4)]


def _refuse(what: str) -> NoReturn:
    raise ModelError(
        Message(
            "Solotron knows no llama.cpp architecture that computes this network ({}), so it "
            "cannot be written as GGUF. Use it with Solotron, or convert it to a folder.",
            what,
        )
    )


def _tell_of_differences(ours: GPTConfig, theirs: GPTConfig) -> None:
    if ours.activation != theirs.activation:
        report.notice(
            "llama.cpp computes GELU by its tanh approximation, and this model by the exact "
            "formula. The logits will differ very slightly."
        )
    if ours.context != theirs.context:
        report.notice(
            Message(
                "llama.cpp has no sliding window for this kind of model. So the file has a context "
                "of {:,} tokens, and not {:,}, within which it computes the same.",
                theirs.context,
                ours.context,
            )
        )


def _divisors(architecture: Architecture, config: GPTConfig) -> Tensor | None:
    rotary = config.rotary
    if architecture.rope_divisors and rotary and isinstance(rotary.scaling, Llama3Scaling):
        return divisors_of(rotary)
    return None


def _as_computed(architecture: Architecture, wanted: GPTConfig, tied: bool) -> GPTConfig | None:
    """Returns what llama.cpp makes of `wanted` as this architecture, or None if that differs."""
    if architecture.name == "gpt2" and wanted.kv_heads != wanted.heads:
        return None
    if architecture.name == "nemotron" and wanted.query_width != wanted.width:
        return None  # only the newest llama.cpp loads that
    if wanted.sliding and len(wanted.sliding.layers) == wanted.layers:
        return None  # llama.cpp crashes unless some layer has full attention
    tensors = [] if wanted.shared_norm else ["blk.0.ffn_norm.weight"]
    keys = written_keys(architecture, wanted)
    try:
        theirs = read_config(architecture, keys, wanted.vocab, tensors)
    except ModelError:
        return None
    if theirs.rotary and wanted.rotary:
        rotary = theirs.rotary
        if _divisors(architecture, wanted) is not None:
            rotary = replace(rotary, scaling=wanted.rotary.scaling)
        if math.isclose(rotary.gain, wanted.rotary.gain):
            rotary = replace(rotary, gain=wanted.rotary.gain)
        theirs = replace(theirs, positions=rotary)
        wanted = replace(wanted, positions=replace(wanted.rotary, interleaved=rotary.interleaved))
    biases = set(filter(wanted.has_bias, wanted.biases))
    needs_own_head = not tied or wanted.embedding_scale != theirs.embedding_scale
    folded = replace(
        wanted, embedding_scale=theirs.embedding_scale, attention_scale=theirs.score_scale
    )
    if (
        comparable(folded) != comparable(theirs)
        or not biases <= theirs.biases.union(architecture.optional_biases)
        or (needs_own_head and architecture.head == "tied")
    ):
        return None
    return replace(theirs, biases=theirs.biases | biases)


def _with_learned_positions(config: GPTConfig, weights: Tensors) -> Tensors:
    first, shape = config.position_offset, (config.context, config.width)
    if config.positions == "sinusoidal":
        rows = sinusoids(torch.arange(first, first + config.context), config.width)
        return weights | {_POSITIONS: Weight.in_memory(rows)}
    if config.positions == "learned":
        return weights | {_POSITIONS: weights[_POSITIONS].then(lambda rows: rows[first:], shape)}
    return dict(weights)


def _laid_out(
    weights: Tensors, ours: GPTConfig, theirs: GPTConfig, architecture: Architecture
) -> Tensors:
    zeros = {name: Weight.zeros(shape, torch.float32) for name, shape in theirs.shapes().items()}
    weights = zeros | weights
    embedding_scale = ours.embedding_scale / theirs.embedding_scale
    if architecture.head == "required" or embedding_scale != 1:
        weights.setdefault(HEAD, weights[EMBEDDING])
    if embedding_scale != 1:
        weights[EMBEDDING] = _scaled(weights[EMBEDDING], embedding_scale)
    if _POSITIONS in weights:
        shape = (theirs.context, theirs.width)
        weights[_POSITIONS] = weights[_POSITIONS].then(lambda rows: rows[: shape[0]], shape)

    query_scale = ours.score_scale / theirs.score_scale
    for name, weight in weights.items():
        if ours.rotary and theirs.rotary and ours.rotary.interleaved != theirs.rotary.interleaved:
            weight = with_rope_layout(name, weight, ours, theirs.rotary.interleaved)
        if query_scale != 1 and ("q_layernorm" if ours.qk_norm else "query_key_value") in name:
            weight = _scaled(weight, query_scale, ours.query_width)
        weights[name] = weight
    return weights


def _scaled(weight: Weight, factor: float, rows: int | None = None) -> Weight:
    """Multiplies the first `rows` rows, or all of them, by `factor`."""

    def scale(values: Tensor) -> Tensor:
        values = values.clone()
        values[:rows] *= factor
        return values

    return weight.computed(scale)
