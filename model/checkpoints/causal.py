"""Reads a Hugging Face causal language model as a checkpoint for transformers to build."""

import re

from mpu_compat.messages import Message

from ..errors import GIVE_A_WRITER, ModelError, Unsupported
from ..networks.config import PLANNED_TOKENS, RECURRENT_CONTEXT, TransformersConfig
from .options import Options, count, shown, text_settings
from .record import Checkpoint, Tensors, TextHints

_GENERATIVE_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_WITH_SIDE_HEAD = re.compile(r"(For(Sequence|Token)Classification|(ForCausalLM)?WithValueHead\w*)$")
_RECURRENT = ("rwkv", "mamba", "mamba2", "falcon_mamba")


def read(settings: Options, tensors: Tensors) -> Checkpoint:
    kind, classes = settings["model_type"], settings.get("architectures") or []
    if not isinstance(kind, str) or not isinstance(classes, list):
        raise ModelError("config.json has a malformed model_type or architectures. Fix it.")
    if settings.get("is_encoder_decoder"):
        raise Unsupported(Message("an encoder and a decoder ({})", shown(kind)), GIVE_A_WRITER)
    if "bert" in kind and not settings.get("is_decoder"):
        raise Unsupported(Message("a BERT encoder ({})", shown(kind)), GIVE_A_WRITER)
    has_head = any(name.startswith(("lm_head.", "embed_out.")) for name in tensors)
    if has_head or settings.get("tie_word_embeddings") is not False:
        classes = [_WITH_SIDE_HEAD.sub("ForCausalLM", str(name)[:200]) for name in classes]
    if classes and not any(str(name)[:200].endswith(_GENERATIVE_CLASSES) for name in classes):
        feature = Message("a network that does not continue text ({})", shown(classes[0]))
        raise Unsupported(feature, GIVE_A_WRITER)
    if settings.get("quantization_config"):
        raise Unsupported(
            "quantised weights", Message("Give the unquantised model, with --precision int8.")
        )

    text = text_settings(settings)
    layers = count(text, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    width = count(text, "hidden_size", "n_embd", "d_model", "n_embed")
    heads = count(text, "num_attention_heads", "n_head", "num_heads", "attention_heads")
    context = count(text, "max_position_embeddings", "n_positions", "max_seq_len") or 2048
    head_size = count(text, "head_dim") or width // (heads or 1)
    kv_width = head_size * (count(text, "num_key_value_heads") or heads or 1)
    cache_values = 2 * layers * min(context, PLANNED_TOKENS) * kv_width
    if kind in _RECURRENT:
        context, cache_values = RECURRENT_CONTEXT, 64 * layers * width
    vocab = count(text, "vocab_size")
    if not vocab:
        raise ModelError("config.json gives no vocab_size. Download it again.")
    # These keys can name code on the hub, which is never run.
    inert = {
        key: value
        for key, value in settings.items()
        if not key.startswith("_") and "implementation" not in key and key != "auto_map"
    } | ({"architectures": classes} if classes else {})
    return Checkpoint(
        f"Hugging Face {kind}",
        TransformersConfig(layers, width, heads, context, vocab, cache_values),
        tensors,
        lambda _: (inert, tensors),
        text=TextHints(model_type=kind),
    )
