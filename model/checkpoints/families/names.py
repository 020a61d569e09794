"""What transformers' families call the parts of our network, and its activations."""

import re

from ...networks.config import Activation, GPTConfig

# Each of our parts, and theirs that are stacked to make it. "layers" stands before a block's parts.
Naming = dict[str, tuple[str, ...]]

GPT2: Naming = {
    "word_embeddings": ("transformer.wte",),
    "position_embeddings": ("transformer.wpe",),
    "transformer.final_layernorm": ("transformer.ln_f",),
    "head.linear": ("lm_head",),
    "layers": ("transformer.h",),
    "input_layernorm": ("ln_1",),
    "attention.query_key_value": ("attn.c_attn",),
    "attention.dense": ("attn.c_proj",),
    "post_attention_layernorm": ("ln_2",),
    "mlp.dense_h_to_4h": ("mlp.c_fc",),
    "mlp.dense_4h_to_h": ("mlp.c_proj",),
}
LLAMA: Naming = {
    "word_embeddings": ("model.embed_tokens",),
    "transformer.final_layernorm": ("model.norm",),
    "head.linear": ("lm_head",),
    "layers": ("model.layers",),
    "attention.query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.q_layernorm": ("self_attn.q_norm",),
    "attention.k_layernorm": ("self_attn.k_norm",),
    "attention.dense": ("self_attn.o_proj",),
    "mlp.dense_h_to_4h": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.dense_4h_to_h": ("mlp.down_proj",),
}
UNGATED_LLAMA: Naming = LLAMA | {"mlp.dense_h_to_4h": ("mlp.up_proj",)}
PHI3: Naming = LLAMA | {
    "attention.query_key_value": ("self_attn.qkv_proj",),
    "mlp.dense_h_to_4h": ("mlp.gate_up_proj",),
}
NEOX: Naming = {  # parts that are not listed have Megatron's names, as ours do
    "word_embeddings": ("gpt_neox.embed_in",),
    "transformer.final_layernorm": ("gpt_neox.final_layer_norm",),
    "head.linear": ("embed_out",),
    "layers": ("gpt_neox.layers",),
}
BLOOM: Naming = {
    "word_embeddings": ("transformer.word_embeddings",),
    "embedding_layernorm": ("transformer.word_embeddings_layernorm",),
    "transformer.final_layernorm": ("transformer.ln_f",),
    "head.linear": ("lm_head",),
    "layers": ("transformer.h",),
    "attention.query_key_value": ("self_attention.query_key_value",),
    "attention.dense": ("self_attention.dense",),
}
PERSIMMON: Naming = {
    "word_embeddings": ("model.embed_tokens",),
    "transformer.final_layernorm": ("model.final_layernorm",),
    "head.linear": ("lm_head",),
    "layers": ("model.layers",),
} | {
    f"attention.{part}": (f"self_attn.{part}",)
    for part in ("query_key_value", "dense", "q_layernorm", "k_layernorm")
}

ACTIVATIONS: dict[str, Activation] = {  # the first name of each is the one that we write
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
}


def of(name: str, naming: Naming) -> list[str]:
    """Their names for one of our weights."""
    part, _, kind = name.rpartition(".")
    if not (found := re.fullmatch(r"transformer\.layers\.(\d+)\.(.*)", part)):
        return [f"{theirs}.{kind}" for theirs in naming[part]]
    layer = f"{naming['layers'][0]}.{found[1]}"
    return [f"{layer}.{theirs}.{kind}" for theirs in naming.get(found[2], (found[2],))]


def row_counts(config: GPTConfig, rows: int, parts: int) -> list[int]:
    """How a weight's rows are shared among its parts. Three are queries, keys and values."""
    if parts == 3:
        return [config.query_width, config.kv_width, config.kv_width]
    return [rows // parts] * parts
