"""GPT-2 under transformers' weight names, in a Hugging Face folder or a trainer's file."""

import re
from typing import Any

from ..errors import ModelError, Unsupported
from ..networks.config import Activation, GPTConfig
from .options import Options, count, epsilon, shown
from .record import (
    HEAD,
    Checkpoint,
    StandardForm,
    Tensors,
    Weight,
    check_weights,
    count_layers,
    matrix_shape,
    no_standard_form,
)

TABLES = {
    "wte": "word_embeddings",
    "wpe": "position_embeddings",
    "ln_f": "transformer.final_layernorm",
}
BLOCK = {
    "ln_1": "input_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "ln_2": "post_attention_layernorm",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}
GELUS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
}
_SWITCHES = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
# Stored masks, and the multiple-choice head of GPT2DoubleHeadsModel, play no part in writing.
_NOT_WEIGHTS = re.compile(r"\.attn\.(masked_)?bias$|multiple_choice_head\.")


def recognises(tensors: Tensors) -> bool:
    return any(name.endswith(("wte.weight", ".attn.c_attn.weight")) for name in tensors)


def unusual_setting(options: Options) -> str | None:
    activation = options.get("activation_function", "gelu_new")
    if not isinstance(activation, str) or activation not in GELUS:
        return f"the activation {shown(activation)}"
    changed = (key for key, usual in _SWITCHES.items() if options.get(key, usual) != usual)
    return next((f"the setting {key}" for key in changed), None)


def names(layers: int) -> dict[str, str]:
    """transformers' name for each part, and ours."""
    return TABLES | {
        f"h.{layer}.{theirs}": f"transformer.layers.{layer}.{ours}"
        for layer in range(layers)
        for theirs, ours in BLOCK.items()
    }


def claimed_end_ids(options: Options) -> tuple[int, ...]:
    value: Any = options.get("eos_token_id")
    return tuple(i for i in (value if isinstance(value, list) else [value]) if type(i) is int)


def read(layout: str, options: Options, tensors: Tensors) -> Checkpoint:
    if feature := unusual_setting(options):
        raise Unsupported(feature)
    prefix = next((n.removesuffix("wte.weight") for n in tensors if n.endswith("wte.weight")), None)
    if prefix is None:
        raise ModelError("The checkpoint lacks the weight wte.weight. Give a complete one.")
    head_name = prefix.removesuffix("transformer.") + "lm_head.weight"
    stored = {n.removeprefix(prefix): t for n, t in tensors.items() if not _NOT_WEIGHTS.search(n)}
    head = stored.pop(head_name.removeprefix(prefix), None)
    if "wpe.weight" not in stored:
        raise Unsupported("no position table (rotary or ALiBi positions)")
    vocab, width = matrix_shape(stored, "wte.weight")
    if matrix_shape(stored, "h.0.attn.c_attn.weight") == (3 * width, width):
        raise Unsupported("GPT-2's names on transposed matrices, as nanoGPT and minGPT save them")

    config = GPTConfig(
        layers=max(count_layers(stored, r"h\.(\d+)\."), min(count(options, "n_layer"), 10_000)),
        width=width,
        inner=matrix_shape(stored, "h.0.mlp.c_fc.weight")[1],
        heads=count(options, "n_head", "num_attention_heads"),
        context=matrix_shape(stored, "wpe.weight")[0],
        vocab=vocab,
        activation=GELUS[options.get("activation_function", "gelu_new")],
        eps=epsilon(options, "layer_norm_epsilon"),
    )
    ours, shapes, weights = names(config.layers), config.shapes(), {}
    for name, tensor in stored.items():
        part, _, kind = name.rpartition(".")
        weight = Weight.of(tensor)
        if part.startswith("h.") and len(tensor.shape) == 2:
            weight = weight.transposed()
        weights[f"{ours.get(part, part)}.{kind}"] = weight
    if head and not head.same_data(stored["wte.weight"]):
        weights[HEAD], shapes[HEAD] = Weight.of(head), (vocab, width)
    elif head is None and options.get("tie_word_embeddings") is False:
        shapes[HEAD] = (vocab, width)
    check_weights(weights, shapes)
    ends = claimed_end_ids(options)
    return Checkpoint(layout, config, weights, standard_form, heads_open=True, end_ids=ends)


def standard_form(checkpoint: Checkpoint) -> StandardForm:
    """For any checkpoint of GPT-2's block."""
    config = checkpoint.config
    assert isinstance(config, GPTConfig)
    if config.sparsity:
        no_standard_form("block-sparse attention")
    theirs = {ours: f"transformer.{name}" for name, ours in names(config.layers).items()}
    weights = {}
    for name, weight in checkpoint.weights.items():
        part, _, kind = name.rpartition(".")
        flipped = ".layers." in part and len(weight.shape) == 2
        weights[f"{theirs.get(part, 'lm_head')}.{kind}"] = (
            weight.transposed() if flipped else weight
        )
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.inner,
        "activation_function": "gelu_new" if config.activation == "gelu_tanh" else "gelu",
        "layer_norm_epsilon": config.eps,
        "tie_word_embeddings": "lm_head.weight" not in weights,
    }
    return settings, weights
