"""The Hugging Face model families that our own network computes, read and written by one table.

A model runs on our network only if that computes exactly what transformers would. Any other is left
to transformers, which also reports what is wrong with a malformed one.
"""

from dataclasses import replace

from mpu_compat.messages import Message

from ...networks.config import GPTConfig, Sparsity
from ..options import Options, as_options
from ..record import HEAD, Checkpoint, StandardForm, Weight, no_standard_form
from .family import Family
from .keys import NotOurs
from .table import BY_MODEL_TYPE, FAMILIES, GEMMA3_SIZES


def family_of(settings: Options) -> Family:
    """Returns the family for the `config.json` of a model that runs on our network."""
    return BY_MODEL_TYPE[settings["model_type"]]


def with_omitted_sizes(settings: Options) -> Options:
    text = as_options(settings.get("text_config"))
    if settings["model_type"] != "gemma3" or not text or "vocab_size" in text:
        return settings
    return settings | {"text_config": GEMMA3_SIZES | text}


def on_our_network(checkpoint: Checkpoint, settings: Options) -> Checkpoint | None:
    """Converts a transformers checkpoint for our GPT, or returns None if that cannot run it."""
    if not (family := BY_MODEL_TYPE.get(settings["model_type"])):
        return None
    try:
        config = family.read_config(settings)
        weights = family.read_weights(checkpoint.weights, config, settings)
    except NotOurs:
        return None
    return replace(checkpoint, config=config, weights=weights)


def standard_form(checkpoint: Checkpoint, preferred: str | None = None) -> StandardForm:
    """Returns a GPT's config and weights as the first family that computes the same network.

    The family whose model type is `preferred` is tried before the others.
    """
    config = checkpoint.config
    assert isinstance(config, GPTConfig)
    for family in sorted(FAMILIES, key=lambda family: family.model_type != preferred):
        if family.is_preferred(config) and (fitted := family.fitted(config)):
            zeros = {
                n: Weight.zeros(shape, checkpoint.dtype) for n, shape in fitted.shapes().items()
            }
            settings = family.write_config(fitted, tied=HEAD not in checkpoint.weights)
            return settings, family.write_weights(zeros | checkpoint.weights, fitted)
    no_standard_form(Message("family with just this block ({})", ", ".join(traits(config))))


def traits(config: GPTConfig) -> list[str]:
    """Returns what sets a block apart from GPT-2's, for the message that refuses it."""
    rotary = config.rotary
    named = {
        "RoPE": rotary,
        "partial RoPE": rotary and rotary.channels < config.head_size,
        "RoPE scaling": rotary and rotary.scaling,
        "ALiBi": config.positions == "alibi",
        "RMSNorm": config.norm == "rms",
        "a gated MLP": config.gated,
        "grouped queries": config.kv_width < config.query_width,
        "heads that do not add up to the width": config.query_width != config.width,
        "a norm after the embedding": config.embedding_norm,
        "norms on queries and keys": config.qk_norm,
        "a parallel residual": config.parallel_residual,
        "one norm for attention and the MLP": config.shared_norm,
        "norms after attention and the MLP": config.output_norms,
        "a scaled embedding": "embedding_scale" in config.options,
        "another attention scale": "attention_scale" in config.options,
        "soft caps": config.attention_cap or config.logit_cap,
        "RoPE that differs by layer": config.rotary_override,
        "a sliding window": config.sliding,
        "block-sparse attention": isinstance(config.sparsity, Sparsity),
    }
    return [name for name, present in named.items() if present]
