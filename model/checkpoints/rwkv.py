"""RWKV-4 as RWKV-v4neo saves it, renamed for transformers' implementation."""

import re

from model.checkpoints.record import (
    Checkpoint,
    Tensors,
    Weight,
    check_weights,
    count_layers,
    matrix_shape,
    refuse_features,
)
from model.networks.config import RECURRENT_CONTEXT, Shapes, TransformersConfig, with_biases

_FEATURES = {
    r"att\.(x_r|k_k|r_k)$": "RWKV-7",
    r"time_maa": "RWKV-6",
    r"ln_x|time_faaaa|att\.gate": "RWKV-5",
    r"ffnPre": "RWKV's ffnPre variant",
    r"head_q": "RWKV's head_qk variant",
    r"tiny_": "RWKV's tiny attention",
    r"pos_emb": "RWKV's position embeddings",
    r"att\.qq|ffn\.aa": "an experimental RWKV variant",
}
_RENAMED = {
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
    stored = {n.removeprefix("_forward_module."): Weight.of(t) for n, t in tensors.items()}
    layers = count_layers(stored, r"blocks\.(\d+)\.")
    vocab, width = matrix_shape(stored, "emb.weight")
    attention = matrix_shape(stored, "blocks.0.att.key.weight")[0]
    inner = matrix_shape(stored, "blocks.0.ffn.key.weight")[0]
    check_weights(stored, _shapes(layers, vocab, width, attention, inner))

    def renamed(name: str) -> str:
        parts = [_RENAMED.get(part, part) for part in name.split(".")]
        return ".".join(parts if parts[0] == "head" else ["rwkv", *parts])

    settings = {
        "model_type": "rwkv",
        "architectures": ["RwkvForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "attention_hidden_size": attention,
        "intermediate_size": inner,
        "rescale_every": 0,  # it serves float16 only, and changes the weights in place
        "tie_word_embeddings": False,
    }
    config = TransformersConfig(
        layers, width, 0, RECURRENT_CONTEXT, vocab, 5 * layers * width, settings
    )
    return Checkpoint("RWKV-4", config, {renamed(n): w for n, w in stored.items()}, "it has none")
