"""Reads a `GPTConfig` from a GGUF file's keys as llama.cpp understands them, and writes them."""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor

from ...networks.config import Biased, GPTConfig, RotaryOverride, SlidingWindow
from ...networks.positions import LinearScaling, Rotary
from ..families.family import simplified
from ..options import Options
from .architectures import Architecture
from .keys import Keys
from .rope import read_rope, rope_keys

_MAX_LAYERS = 512  # as in llama.cpp
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_LOCAL_BASE, _ALIBI = "rope.freq_base_swa", "attention.max_alibi_bias"
_ATTENTION_CAP, _LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"
_ROPE_PATTERN = "attention.rope_pattern"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp knows their attention scale
_BIAS_TENSORS: dict[Biased, tuple[str, ...]] = {
    "query_key_value": ("blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
    "dense": ("blk.0.attn_output.bias",),
    "mlp": ("blk.0.ffn_down.bias",),
    "norm": ("output_norm.bias",),
}


def _epsilon_key(config: GPTConfig) -> str:
    return f"attention.layer_norm_{'rms_' * (config.norm == 'rms')}epsilon"


def read_config(
    architecture: Architecture,
    metadata: Options,
    vocab: int,
    tensors: Collection[str],
    divisors: Tensor | None = None,
) -> GPTConfig:
    """Raises `Unsupported` for a key that would make llama.cpp compute anything else."""
    keys, name = Keys(architecture.name, metadata), architecture.name
    present = (
        b for b in architecture.optional_biases if any(map(tensors.__contains__, _BIAS_TENSORS[b]))
    )
    config = _with_sizes(architecture, keys, vocab)
    config = replace(config, biases=config.biases.union(present))
    if config.rotary:
        rotary = read_rope(architecture, keys, config.head_size, config.context, divisors)
        config = replace(config, positions=rotary)

    if name == "gptneox":
        config = replace(config, parallel_residual=bool(keys.get("use_parallel_residual")))
    if name == "stablelm":
        keys.get("use_parallel_residual", False)  # llama.cpp goes by the tensors instead
        is_parallel = "blk.0.ffn_norm.weight" not in tensors
        config = replace(config, parallel_residual=is_parallel, shared_norm=is_parallel)
    if name == "mpt" and keys.number(_ALIBI, 0) != 8:
        keys.refuse(_ALIBI)
    if name == "smollm3":
        without_rope = frozenset(range(3, config.layers, 4))
        config = replace(config, rotary_override=RotaryOverride(None, without_rope))
        has_rope = [layer not in without_rope for layer in range(config.layers)]
        if keys.get(_ROPE_PATTERN, has_rope) != has_rope:
            keys.refuse(_ROPE_PATTERN)
    if architecture.is_gemma:
        config = _as_gemma(architecture, keys, config)
    keys.refuse_unread()
    return simplified(config)


def _with_sizes(architecture: Architecture, keys: Keys, vocab: int) -> GPTConfig:
    layers, width, heads = map(keys.count, ("block_count", "embedding_length", _HEADS))
    groups, size = keys.count(_KV_HEADS, heads), keys.count(_KEY_SIZE, max(1, width // heads))
    checks = {
        "block_count": layers <= _MAX_LAYERS,
        _KV_HEADS: heads % groups == 0,
        _KEY_SIZE if _KEY_SIZE in keys else _HEADS: architecture.any_head_size
        or heads * size == width,
        _VALUE_SIZE: keys.count(_VALUE_SIZE, size) == size,
    }
    for name, holds in checks.items():
        if not holds:
            keys.refuse(name)
    usual_epsilon = 1e-6 if architecture.name == "gemma3" else None  # Ollama's files may lack it
    return replace(
        architecture.block,
        layers=layers,
        width=width,
        inner=keys.count("feed_forward_length"),
        heads=heads,
        context=keys.count("context_length"),
        vocab=vocab,
        eps=keys.number(_epsilon_key(architecture.block), usual_epsilon),
        query_groups=groups if groups < heads else None,
        channels_per_head=size if heads * size != width else None,
    )


def _as_gemma(architecture: Architecture, keys: Keys, config: GPTConfig) -> GPTConfig:
    assert config.rotary
    is_27b = config.layers == _LAYERS_OF_27B[architecture.name]
    scale = max(1, config.width // config.heads if is_27b else config.head_size) ** -0.5
    config = replace(config, embedding_scale=config.width**0.5, attention_scale=scale)
    layers = _sliding_layers(keys, architecture.window_period, config.layers)
    if architecture.name == "gemma2":
        return replace(
            config,
            sparsity=SlidingWindow(keys.count(_WINDOW, 4096), layers),
            attention_cap=keys.number(_ATTENTION_CAP, 50, above=0),
            logit_cap=keys.number(_LOGIT_CAP, 30, above=0),
        )
    rotary = config.rotary
    assert rotary
    # The files that Ollama makes of the larger models leave their scaling out.
    is_from_ollama = "rope.local.freq_base" in keys or "vision.block_count" in keys
    if is_from_ollama and config.context >= 131_072 and not rotary.scaling:
        config = replace(config, positions=replace(rotary, scaling=LinearScaling(8)))
    base = keys.number(_LOCAL_BASE, keys.number("rope.local.freq_base", 1e4), above=1)
    config = replace(config, logit_cap=keys.number(_LOGIT_CAP, 0) or None)
    if not keys.get(_WINDOW, 0):
        return config
    return replace(
        config,
        sparsity=SlidingWindow(keys.count(_WINDOW), layers),
        rotary_override=RotaryOverride(Rotary(rotary.channels, base), layers),
    )


def _all_but_every(period: int, layers: int) -> frozenset[int]:
    return frozenset(layer for layer in range(layers) if (layer + 1) % period)


def _sliding_layers(keys: Keys, period: int, layers: int) -> frozenset[int]:
    pattern = keys.get(_PATTERN, period)
    if isinstance(pattern, list) and len(pattern) == layers:
        return frozenset(layer for layer, slides in enumerate(pattern) if slides)
    return _all_but_every(keys.count(_PATTERN, period), layers)


def written_keys(architecture: Architecture, config: GPTConfig) -> Options:
    """Returns the closest keys. Only reading them back shows whether they match `config`."""
    keys: Options = {
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": config.inner,
        _HEADS: config.heads,
        _KV_HEADS: config.kv_heads,
        _KEY_SIZE: config.head_size,
        _VALUE_SIZE: config.head_size,
        _epsilon_key(config): float(config.eps),
    }
    if config.rotary:
        keys |= rope_keys(config.rotary)
    if architecture.name == "gptneox":
        keys["use_parallel_residual"] = config.parallel_residual
    if architecture.name == "mpt":
        keys[_ALIBI] = 8.0
    if architecture.is_gemma:
        keys |= _gemma_keys(architecture, config)
    return {f"{architecture.name}.{name}": value for name, value in keys.items()}


def _gemma_keys(architecture: Architecture, config: GPTConfig) -> Options:
    caps = {_ATTENTION_CAP: config.attention_cap, _LOGIT_CAP: config.logit_cap}
    keys: Options = {name: float(cap) for name, cap in caps.items() if cap}
    local = config.sliding or config.rotary_override
    if local or architecture.name == "gemma2":
        keys[_WINDOW] = config.sliding.window if config.sliding else config.context
    if local and local.layers != _all_but_every(architecture.window_period, config.layers):
        keys[_PATTERN] = min(set(range(config.layers + 1)) - local.layers) + 1
    if local and architecture.name == "gemma3" and (rotary := config.rotary_of(min(local.layers))):
        keys[_LOCAL_BASE] = float(rotary.base)
    return keys
