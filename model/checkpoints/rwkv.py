"""RWKV-4 as RWKV-v4neo saves it."""

import re

from mpu_compat.messages import Message

from ..networks.config import RWKVConfig, Shapes, with_biases
from .checks import check_weights, count_layers, matrix_shape, refuse_features
from .record import HEAD, Checkpoint, StandardForm, Tensors, TextHints
from .state import body_prefix

_FEATURES = {
    r"att\.(x_r|k_k|r_k)$": "RWKV-7",
    r"time_maa": "RWKV-6",
    r"ln_x|time_faaaa|att\.gate": "RWKV-5",
    r"ffnPre": Message("RWKV's ffnPre variant"),
    r"head_q": Message("RWKV's head_qk variant"),
    r"tiny_": Message("RWKV's tiny attention"),
    r"pos_emb": Message("RWKV's position embeddings"),
    r"att\.qq|ffn\.aa": Message("an experimental RWKV variant"),
}
_IN_TRANSFORMERS = {
    "emb": "embeddings",
    "ln0": "pre_ln",
    "att": "attention",
    "ffn": "feed_forward",
    "time_mix_k": "time_mix_key",
    "time_mix_v": "time_mix_value",
    "time_mix_r": "time_mix_receptance",
}


def recognises(tensors: Tensors) -> bool:
    return any(re.search(r"blocks\.\d+\.att\.", name) for name in tensors)


def _shapes(layers: int, vocab: int, width: int, attention: int, inner: int) -> Shapes:
    shapes: Shapes = {"emb.weight": (vocab, width), "head.weight": (vocab, width)}
    norms = ["blocks.0.ln0", "ln_out"]
    for layer in range(layers):
        norms += [f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"]
        block: Shapes = {
            "att.time_decay": (attention,),
            "att.time_first": (attention,),
            "att.output.weight": (width, attention),
            "ffn.key.weight": (inner, width),
            "ffn.receptance.weight": (width, width),
            "ffn.value.weight": (width, inner),
        }
        block |= {f"att.{n}.weight": (attention, width) for n in ("key", "value", "receptance")}
        block |= {f"att.time_mix_{n}": (1, 1, width) for n in "kvr"}
        block |= {f"ffn.time_mix_{n}": (1, 1, width) for n in "kr"}
        shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
    return shapes | with_biases(dict.fromkeys(norms, (width,)))


def read(tensors: Tensors) -> Checkpoint:
    refuse_features(tensors, _FEATURES)
    prefix = body_prefix(tensors)
    stored = {name.removeprefix(prefix): weight for name, weight in tensors.items()}
    layers = count_layers(stored, r"blocks\.(\d+)\.")
    vocab, width = matrix_shape(stored, "emb.weight")
    attention = matrix_shape(stored, "blocks.0.att.key.weight")[0]
    inner = matrix_shape(stored, "blocks.0.ffn.key.weight")[0]
    check_weights(stored, _shapes(layers, vocab, width, attention, inner))
    stored[HEAD] = stored.pop("head.weight")
    config = RWKVConfig(layers, width, attention, inner, vocab)
    text = TextHints(model_type="rwkv")
    return Checkpoint("RWKV-4", config, stored, _standard_form, Message("it has none"), text=text)


def _standard_form(checkpoint: Checkpoint) -> StandardForm:
    def renamed(name: str) -> str:
        parts = [_IN_TRANSFORMERS.get(part, part) for part in name.split(".")]
        return "head.weight" if name == HEAD else ".".join(["rwkv", *parts])

    config = checkpoint.config
    assert isinstance(config, RWKVConfig)
    settings = {
        "model_type": "rwkv",
        "architectures": ["RwkvForCausalLM"],
        "vocab_size": config.vocab,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "attention_hidden_size": config.attention_width,
        "intermediate_size": config.inner,
        "rescale_every": 0,  # only float16 needs it, and it changes the weights in place
        "tie_word_embeddings": False,
    }
    return settings, {renamed(name): weight for name, weight in checkpoint.weights.items()}
