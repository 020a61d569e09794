"""Any other Hugging Face model, as transformers would build it."""

from ..errors import ModelError, Unsupported
from ..networks.config import PLANNED_TOKENS, RECURRENT_CONTEXT, TransformersConfig
from .gpt2 import claimed_end_ids
from .options import Options, as_options, count, shown
from .record import Checkpoint, Tensors, Weight

_WRITERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_RECURRENT = ("rwkv", "mamba", "mamba2", "falcon_mamba")


def read(settings: Options, tensors: Tensors) -> Checkpoint:
    kind, classes = settings["model_type"], settings.get("architectures") or []
    if not isinstance(kind, str) or not isinstance(classes, list):
        raise ModelError("config.json has a malformed model_type or architectures. Mend it.")
    if settings.get("is_encoder_decoder"):
        raise Unsupported(f"an encoder and a decoder ({shown(kind)})")
    if "bert" in kind and not settings.get("is_decoder"):
        raise Unsupported(f"a BERT encoder ({shown(kind)})")
    if classes and not any(str(name).endswith(_WRITERS) for name in classes):
        raise Unsupported(f"a network that does not continue text ({shown(classes[0])})")
    if settings.get("quantization_config"):
        raise Unsupported("quantised weights")

    text = as_options(settings.get("text_config")) or settings
    layers = count(text, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    width = count(text, "hidden_size", "n_embd", "d_model", "n_embed")
    heads = count(text, "num_attention_heads", "n_head", "num_heads", "attention_heads")
    context = count(text, "max_position_embeddings", "n_positions", "max_seq_len") or 2048
    kept = width * (count(text, "num_key_value_heads") or heads) // heads if heads else width
    cache_values = 2 * layers * min(context, PLANNED_TOKENS) * kept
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
    }
    weights = {name: Weight.of(tensor) for name, tensor in tensors.items()}
    return Checkpoint(
        f"Hugging Face {kind}",
        TransformersConfig(layers, width, heads, context, vocab, cache_values),
        weights,
        lambda _: (inert, weights),
        auto_tokenizer=True,
        end_ids=claimed_end_ids(text),
    )
