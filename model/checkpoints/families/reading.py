"""Llama, Mistral, Qwen2, Qwen3 and GPT-NeoX folders on our own network.

Only where it expresses their config exactly. In any doubt the folder is left to transformers,
which then also words whatever is wrong with it.
"""

import re
from dataclasses import replace
from typing import Any

from ...errors import ModelError, Unsupported
from ...networks.config import ALL_BIASES, Biased, GPTConfig, Shapes, SlidingWindow
from ..options import Options, count, epsilon
from ..record import HEAD, Checkpoint, Weight, check_weights
from . import names as their_names
from .names import ACTIVATIONS
from .rope import read_rotary

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt_neox")
_MAX_LAYERS = 10_000
_UNEXPRESSED = ("attention_chunk_size", "per_layer_config", "text_config", "num_kv_shared_layers")
_NOT_WEIGHTS = re.compile(r"\.(rotary_emb\.inv_freq|attention\.(masked_)?bias)$")


def on_our_network(checkpoint: Checkpoint, settings: Options) -> Checkpoint | None:
    """`checkpoint` is the folder as transformers would build it."""
    if settings["model_type"] not in _FAMILIES:
        return None
    try:
        config = _config(settings)
        weights = _weights(checkpoint.weights, config, settings)
    except ModelError:
        return None
    return replace(checkpoint, config=config, weights=weights)


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported("what only transformers can build")


def _switch(settings: Options, key: str, default: bool) -> bool:
    value = settings.get(key, default)
    _require(isinstance(value, bool))
    return bool(value)


def _config(settings: Options) -> GPTConfig:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    layers, width, inner, heads = sizes = [count(settings, key) for key in keys]
    context, vocab = count(settings, "max_position_embeddings"), count(settings, "vocab_size")
    _require(all(sizes) and context and layers <= _MAX_LAYERS and width >= heads)
    _require(_switch(settings, "is_causal", True) and not any(map(settings.get, _UNEXPRESSED)))
    neox = settings["model_type"] == "gpt_neox"
    activation = settings.get("hidden_act", "gelu" if neox else "silu")
    _require(isinstance(activation, str) and activation in ACTIVATIONS)
    config = GPTConfig(layers, width, inner, heads, context, vocab, ACTIVATIONS[activation])
    config = _neox_block(config, settings) if neox else _llama_block(config, settings)
    return replace(
        config,
        positions=read_rotary(settings, config.head_size, context),
        sparsity=_sliding_window(settings, layers, context),
    )


def _neox_block(config: GPTConfig, settings: Options) -> GPTConfig:
    _require(config.width % config.heads == 0 and not settings.get("head_dim"))
    attention_bias = _switch(settings, "attention_bias", True)
    return replace(
        config,
        eps=epsilon(settings, "layer_norm_eps"),
        biases=ALL_BIASES if attention_bias else ALL_BIASES - {"query_key_value", "dense"},
        parallel_residual=_switch(settings, "use_parallel_residual", True),
    )


def _llama_block(config: GPTConfig, settings: Options) -> GPTConfig:
    """A size that is left to its family's default shows as a weight of another shape."""
    kind = settings["model_type"]
    groups = count(settings, "num_key_value_heads") or config.heads
    _require(config.heads % groups == 0)
    biases: set[Biased] = {"query_key_value"} if kind == "qwen2" else set()
    if kind in ("llama", "qwen3") and _switch(settings, "attention_bias", False):
        biases |= {"query_key_value", "dense"}
    if kind == "llama" and _switch(settings, "mlp_bias", False):
        biases.add("mlp")
    return replace(
        config,
        eps=epsilon({"rms_norm_eps": 1e-6} | settings, "rms_norm_eps"),
        norm="rms",
        gated=True,
        query_groups=groups,
        channels_per_head=count(settings, "head_dim") or (128 if kind == "qwen3" else None),
        biases=frozenset(biases),
        qk_norm=kind == "qwen3",
    )


def _sliding_window(settings: Options, layers: int, context: int) -> SlidingWindow | None:
    kind, types = settings["model_type"], settings.get("layer_types")
    window: Any = settings.get("sliding_window", None if kind in ("llama", "gpt_neox") else 4096)
    sliding = set(range(layers))
    if kind in ("qwen2", "qwen3"):
        window = window if _switch(settings, "use_sliding_window", False) else None
        if types is None:
            first = settings.get("max_window_layers", 28)
            _require(type(first) is int)
            sliding = {layer for layer in sliding if layer >= first}
        else:
            known = ("full_attention", "sliding_attention") if window else ("full_attention",)
            _require(isinstance(types, list) and len(types) == layers)
            _require(all(name in known for name in types))
            sliding = {layer for layer in sliding if types[layer] == "sliding_attention"}
    else:
        _require(types is None and (window is None or kind == "mistral"))
    _require(window is None or (type(window) is int and window > 0))
    return SlidingWindow(window, frozenset(sliding)) if window and window < context else None


def _weights(stored: dict[str, Weight], config: GPTConfig, settings: Options) -> dict[str, Weight]:
    neox = settings["model_type"] == "gpt_neox"
    stored = {name: weight for name, weight in stored.items() if not _NOT_WEIGHTS.search(name)}
    shapes = config.shapes()
    naming = their_names.NEOX if neox else their_names.LLAMA
    sources = {name: their_names.of(name, naming) for name in shapes}
    head = "embed_out.weight" if neox and "embed_out.weight" in stored else "lm_head.weight"
    tied = _switch(settings, "tie_word_embeddings", False)
    [table] = sources["word_embeddings.weight"]
    if tied and head in stored and table not in stored:
        stored[table] = stored.pop(head)
    if head in stored or not tied:
        shapes[HEAD], sources[HEAD] = (config.vocab, config.width), [head]

    expected: Shapes = {}
    for name, (rows, *rest) in shapes.items():
        sizes = their_names.row_counts(config, rows, len(sources[name]))
        expected |= {theirs: (size, *rest) for theirs, size in zip(sources[name], sizes)}
    check_weights(stored, expected)

    weights = {}
    for name, names in sources.items():
        weight = Weight.stacked([stored[n] for n in names]) if names[1:] else stored[names[0]]
        by_head = neox and "query_key_value" in name
        weights[name] = weight.with_heads_sorted(config.heads) if by_head else weight
    return weights
