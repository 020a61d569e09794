"""Our network as the Hugging Face family that computes the same, for `convert` and adapters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...networks.config import ALL_BIASES, Biased, GPTConfig, SlidingWindow, Sparsity
from ...networks.positions import LinearScaling, Llama3Scaling, Rotary
from ..options import Options
from ..record import HEAD, Checkpoint, StandardForm, Tensors, Weight, no_standard_form
from . import names as their_names
from .names import ACTIVATIONS, Naming

# What sets a block apart from GPT-2's, in the words of the message that refuses one.
_ROTARY, _PARTLY, _SCALED = "rotary positions", "a part of each head turned", "scaled rotation"
_ALIBI, _RMS, _GATED = "ALiBi", "RMSNorm", "a gated MLP"
_GROUPS, _HEAD_SIZE = "grouped queries", "heads that do not add up to the width"
_TABLE_NORM, _QK_NORM = "a norm after the word table", "norms on queries and keys"
_PARALLEL, _SLIDING, _SPARSE = "a parallel residual", "a sliding window", "block-sparse attention"
_ATTENTION: frozenset[Biased] = frozenset({"query_key_value", "dense"})


def _traits(config: GPTConfig) -> list[str]:
    rotary = config.rotary
    traits = {
        _ROTARY: rotary,
        _PARTLY: rotary and rotary.channels < config.head_size,
        _SCALED: rotary and rotary.scaling,
        _ALIBI: config.positions == "alibi",
        _RMS: config.norm == "rms",
        _GATED: config.gated,
        _GROUPS: config.kv_width < config.query_width,
        _HEAD_SIZE: config.query_width != config.width,
        _TABLE_NORM: config.embedding_norm,
        _QK_NORM: config.qk_norm,
        _PARALLEL: config.parallel_residual,
        _SLIDING: isinstance(config.sparsity, SlidingWindow),
        _SPARSE: isinstance(config.sparsity, Sparsity),
    }
    return [name for name, present in traits.items() if present]


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    naming: Naming
    settings: Callable[[GPTConfig], Options]
    needs: tuple[str, ...]
    allows: tuple[str, ...] = ()
    biases: frozenset[Biased] = frozenset()  # it always has these; zeros stand in for ours
    optional_biases: tuple[frozenset[Biased], ...] = ()  # each set whole or not at all
    also: Callable[[GPTConfig], bool] = lambda config: True
    qkv_by_head: bool = False
    transposed: bool = False
    norms_less_one: bool = False

    def with_its_biases(self, config: GPTConfig) -> GPTConfig | None:
        """None if it cannot express `config`."""
        ours = {part for part in ALL_BIASES if config.has_bias(part)}
        biases = self.biases.union(*(group for group in self.optional_biases if group & ours))
        fits = {*self.needs} <= {*_traits(config)} <= {*self.needs, *self.allows}
        return (
            replace(config, biases=biases)
            if fits and ours <= biases and self.also(config)
            else None
        )


def _activation(config: GPTConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation)


def _gpt2(config: GPTConfig) -> Options:
    return {
        "n_positions": config.context,
        "n_ctx": config.context,  # llama.cpp's converter needs it
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.inner,
        "activation_function": _activation(config),
        "layer_norm_epsilon": config.eps,
    }


def _bloom(config: GPTConfig) -> Options:
    return {
        "hidden_size": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "layer_norm_epsilon": config.eps,
        "max_position_embeddings": config.context,
    }


def _rotating(config: GPTConfig, eps_key: str = "rms_norm_eps", **more: object) -> Options:
    """In the spelling that transformers 4 reads too. A family ignores the keys that it lacks."""
    rotary = config.rotary
    assert rotary
    share = rotary.channels / config.head_size
    if int(share * config.head_size) < rotary.channels:
        share = math.nextafter(share, 1)
    return {
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.inner,
        "max_position_embeddings": config.context,
        "hidden_act": _activation(config),
        eps_key: config.eps,
        "rope_theta": rotary.base,
        "rope_scaling": _scaling(rotary),
        "partial_rotary_factor": share,
        "attention_bias": config.has_bias("dense"),
        "mlp_bias": config.has_bias("mlp"),
        "pad_token_id": None,
    } | more


def _scaling(rotary: Rotary) -> Options | None:
    match rotary.scaling:
        case None:
            return None
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, trained, few, many):
            limits = {"low_freq_factor": few, "high_freq_factor": many}
            context = {"original_max_position_embeddings": trained}
            return {"rope_type": "llama3", "factor": factor} | limits | context
    no_standard_form("form of this rotary scaling")


def _neox(config: GPTConfig) -> Options:
    settings = _rotating(config, "layer_norm_eps", use_parallel_residual=config.parallel_residual)
    settings["rotary_pct"] = settings.pop("partial_rotary_factor")
    settings["rotary_emb_base"] = settings.pop("rope_theta")
    del settings["head_dim"], settings["num_key_value_heads"]
    return settings


def _stablelm(config: GPTConfig) -> Options:
    return _rotating(config, "layer_norm_eps", use_qkv_bias=config.has_bias("query_key_value"))


def _windowed(config: GPTConfig) -> Options:
    """For the families in which every layer slides, or none."""
    return _rotating(config, sliding_window=config.sparsity and config.sparsity.window)


def _all_layers_alike(config: GPTConfig) -> bool:
    return not config.sparsity or len(config.sparsity.layers) == config.layers


def _qwen(config: GPTConfig) -> Options:
    layers = map(config.sparsity_of, range(config.layers))
    kinds = ["sliding_attention" if sliding else "full_attention" for sliding in layers]
    return _windowed(config) | {"use_sliding_window": bool(config.sparsity), "layer_types": kinds}


_LLAMA_LIKE, _ANY_HEADS = (_ROTARY, _RMS, _GATED), (_GROUPS, _HEAD_SIZE, _SCALED)
_EITHER = (_ATTENTION, frozenset[Biased]({"mlp"}))
_QKV, _NORM = frozenset[Biased]({"query_key_value"}), frozenset[Biased]({"norm"})
# fmt: off
FAMILIES = (  # the first that fits is written
    Family("gpt2", "GPT2LMHeadModel", their_names.GPT2, _gpt2, (),
           biases=ALL_BIASES, transposed=True),
    Family("gpt_bigcode", "GPTBigCodeForCausalLM", their_names.GPT2, _gpt2, (_GROUPS,),
           biases=ALL_BIASES, also=lambda config: config.kv_heads == 1),
    Family("bloom", "BloomForCausalLM", their_names.BLOOM, _bloom, (_ALIBI, _TABLE_NORM),
           biases=ALL_BIASES, qkv_by_head=True,
           also=lambda config: config.activation == "gelu_tanh"
           and config.inner == 4 * config.width),
    Family("llama", "LlamaForCausalLM", their_names.LLAMA, _rotating, _LLAMA_LIKE, _ANY_HEADS,
           optional_biases=_EITHER),
    Family("mistral", "MistralForCausalLM", their_names.LLAMA, _windowed, _LLAMA_LIKE,
           (*_ANY_HEADS, _SLIDING), also=_all_layers_alike),
    Family("qwen2", "Qwen2ForCausalLM", their_names.LLAMA, _qwen, _LLAMA_LIKE,
           (*_ANY_HEADS, _SLIDING), biases=_QKV),
    Family("qwen3", "Qwen3ForCausalLM", their_names.LLAMA, _qwen, (*_LLAMA_LIKE, _QK_NORM),
           (*_ANY_HEADS, _SLIDING), optional_biases=(_ATTENTION,)),
    Family("phi3", "Phi3ForCausalLM", their_names.PHI3, _windowed, _LLAMA_LIKE,
           (_PARTLY, _GROUPS, _SLIDING), also=_all_layers_alike),
    Family("arcee", "ArceeForCausalLM", their_names.UNGATED_LLAMA, _rotating, (_ROTARY, _RMS),
           _ANY_HEADS, optional_biases=_EITHER),
    Family("nemotron", "NemotronForCausalLM", their_names.UNGATED_LLAMA,
           partial(_rotating, eps_key="norm_eps"), (_ROTARY,), (*_ANY_HEADS, _PARTLY),
           biases=_NORM, optional_biases=_EITHER, norms_less_one=True,
           also=lambda config: config.activation == "squared_relu"
           or (config.kv_width, config.query_width) != (config.width, config.width)),
    Family("gpt_neox", "GPTNeoXForCausalLM", their_names.NEOX, _neox, (_ROTARY,),
           (_PARTLY, _SCALED, _PARALLEL), biases=ALL_BIASES, qkv_by_head=True),
    Family("persimmon", "PersimmonForCausalLM", their_names.PERSIMMON,
           partial(_rotating, eps_key="layer_norm_eps"), (_ROTARY, _QK_NORM), (_PARTLY, _SCALED),
           biases=ALL_BIASES, qkv_by_head=True),
    Family("stablelm", "StableLmForCausalLM", their_names.LLAMA, _stablelm, (_ROTARY, _GATED),
           (_PARTLY, _SCALED, _GROUPS), biases=_NORM, optional_biases=(_QKV,)),
)
# fmt: on


def standard_form(checkpoint: Checkpoint) -> StandardForm:
    config = checkpoint.config
    assert isinstance(config, GPTConfig)
    for family in FAMILIES:
        if theirs := family.with_its_biases(config):
            settings = {
                "model_type": family.model_type,
                "architectures": [family.architecture],
                "vocab_size": config.vocab,
                "tie_word_embeddings": HEAD not in checkpoint.weights,
            }
            return settings | family.settings(theirs), _weights(checkpoint, theirs, family)
    no_standard_form(f"family with just this block ({', '.join(_traits(config))})")


def _weights(checkpoint: Checkpoint, config: GPTConfig, family: Family) -> Tensors:
    zeros = {n: Weight.zeros(shape, checkpoint.dtype) for n, shape in config.shapes().items()}
    return as_theirs(zeros | checkpoint.weights, config, family)


def family_of(settings: Options) -> Family:
    """Of a standard form's `config.json`."""
    return next(family for family in FAMILIES if family.model_type == settings["model_type"])


def as_theirs(ours: Tensors, config: GPTConfig, family: Family) -> Tensors:
    """Under the family's names, with rows in its order. The number of columns does not matter."""
    weights: Tensors = {}
    for name, weight in ours.items():
        if config.rotary and config.rotary.interleaved:
            weight = _with_pairs_apart(name, weight, config, config.rotary.channels)
        if family.qkv_by_head and "query_key_value" in name:
            weight = weight.then(
                lambda rows: rows.unflatten(0, (3, config.heads, -1)).transpose(0, 1), weight.shape
            )
        if family.transposed and ".layers." in name and len(weight.shape) == 2:
            weight = weight.transposed()
        if family.norms_less_one and name.endswith("layernorm.weight"):
            weight = weight.computed(lambda gains: gains - 1)
        names = their_names.of(name, family.naming)
        sizes = their_names.row_counts(config, weight.shape[0], len(names))
        weights |= zip(names, weight.split(sizes) if names[1:] else [weight])
    return weights


def _with_pairs_apart(name: str, weight: Weight, config: GPTConfig, turned: int) -> Weight:
    """Channels that turn together are neighbours here, and half the turned ones apart there.

    Queries and keys are reordered alike, which leaves their products as they were.
    """
    size = config.head_size
    order = torch.tensor([*range(0, turned, 2), *range(1, turned, 2), *range(turned, size)])

    def reordered(rows: Tensor) -> Tensor:
        heads = rows.unflatten(0, (-1, size))
        values = config.heads + config.kv_heads  # where they begin
        return torch.cat([heads[:values, order], heads[values:]])

    affected = any(part in name for part in ("query_key_value", "q_layernorm", "k_layernorm"))
    return weight.then(reordered, weight.shape) if affected else weight
