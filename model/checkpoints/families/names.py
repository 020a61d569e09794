"""What each family calls the parts of our network.

A naming maps each of our modules to the family's module, or to several whose rows we concatenate.
Names within a block are relative to the "layers" prefix and the block's number. A module that is
not listed has the same name as ours.
"""

import re

Naming = dict[str, str | tuple[str, ...]]

_QKV, _DENSE = "attention.query_key_value", "attention.dense"
_UP, _DOWN = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"


def _separate_qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{part}_proj" for part in "qkv")


GPT2: Naming = {
    "word_embeddings": "transformer.wte",
    "position_embeddings": "transformer.wpe",
    "transformer.final_layernorm": "transformer.ln_f",
    "head.linear": "lm_head",
    "layers": "transformer.h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    _QKV: "attn.c_attn",
    _DENSE: "attn.c_proj",
    _UP: "mlp.c_fc",
    _DOWN: "mlp.c_proj",
}
GPT_NEO: Naming = GPT2 | {_QKV: _separate_qkv("attn.attention"), _DENSE: "attn.attention.out_proj"}
GPT_J: Naming = GPT2 | {
    _QKV: _separate_qkv("attn"),
    _DENSE: "attn.out_proj",
    _UP: "mlp.fc_in",
    _DOWN: "mlp.fc_out",
}
GPT_NEOX: Naming = {
    "word_embeddings": "gpt_neox.embed_in",
    "transformer.final_layernorm": "gpt_neox.final_layer_norm",
    "head.linear": "embed_out",
    "layers": "gpt_neox.layers",
}
BLOOM: Naming = {
    "word_embeddings": "transformer.word_embeddings",
    "embedding_layernorm": "transformer.word_embeddings_layernorm",
    "transformer.final_layernorm": "transformer.ln_f",
    "head.linear": "lm_head",
    "layers": "transformer.h",
    _QKV: "self_attention.query_key_value",
    _DENSE: "self_attention.dense",
}
XGLM: Naming = {
    "word_embeddings": "model.embed_tokens",
    "transformer.final_layernorm": "model.layer_norm",
    "head.linear": "lm_head",
    "layers": "model.layers",
    "input_layernorm": "self_attn_layer_norm",
    "post_attention_layernorm": "final_layer_norm",
    _QKV: _separate_qkv("self_attn"),
    _DENSE: "self_attn.out_proj",
    _UP: "fc1",
    _DOWN: "fc2",
}
OPT: Naming = XGLM | {
    "word_embeddings": "model.decoder.embed_tokens",
    "position_embeddings": "model.decoder.embed_positions",
    "transformer.final_layernorm": "model.decoder.final_layer_norm",
    "layers": "model.decoder.layers",
}
LLAMA: Naming = {
    "word_embeddings": "model.embed_tokens",
    "transformer.final_layernorm": "model.norm",
    "head.linear": "lm_head",
    "layers": "model.layers",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
    _QKV: _separate_qkv("self_attn"),
    _DENSE: "self_attn.o_proj",
    _UP: ("mlp.gate_proj", "mlp.up_proj"),
    _DOWN: "mlp.down_proj",
}
UNGATED_LLAMA: Naming = LLAMA | {_UP: "mlp.up_proj"}
PHI3: Naming = LLAMA | {_QKV: "self_attn.qkv_proj", _UP: "mlp.gate_up_proj"}
PERSIMMON: Naming = {
    "word_embeddings": "model.embed_tokens",
    "transformer.final_layernorm": "model.final_layernorm",
    "head.linear": "lm_head",
    "layers": "model.layers",
    "attention.q_layernorm": "self_attn.q_layernorm",
    "attention.k_layernorm": "self_attn.k_layernorm",
    _QKV: "self_attn.query_key_value",
    _DENSE: "self_attn.dense",
}
PHI: Naming = PERSIMMON | {_QKV: _separate_qkv("self_attn"), _UP: "mlp.fc1", _DOWN: "mlp.fc2"}
GEMMA: Naming = LLAMA | {
    "attention_output_layernorm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_output_layernorm": "post_feedforward_layernorm",
}
WRAPPED_GEMMA: Naming = GEMMA | {
    part: f"language_model.{GEMMA[part]}"
    for part in ("word_embeddings", "transformer.final_layernorm", "head.linear", "layers")
}


def their_names(name: str, naming: Naming) -> list[str]:
    """Returns the family's names for the tensors that make up one of our weights, in row order."""
    part, _, kind = name.rpartition(".")
    block = ""
    if found := re.fullmatch(r"transformer\.layers\.(\d+)\.(.*)", part):
        block, part = f"{naming['layers']}.{found[1]}.", found[2]
    theirs = naming.get(part, part)
    return [f"{block}{one}.{kind}" for one in ([theirs] if isinstance(theirs, str) else theirs)]
