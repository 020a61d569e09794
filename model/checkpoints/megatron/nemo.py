"""NeMo's settings: `model_config.yaml`, with or without Core, and NeMo 2's `model.yaml`."""

import re
from dataclasses import replace
from typing import Literal

from mpu_compat.messages import Message

from ...errors import Unsupported
from ...networks.config import Activation
from ..options import Options, as_options, count, epsilon, number, text_of
from ..record import TextHints
from .core import with_core_settings, with_scaling
from .recipe import Recipe, Refusals, meaning, refuse

_REFUSED: Refusals = {
    "transformer_block_type": (("pre_ln",), Message("another placing of LayerNorm")),
    "attention_type": (("multihead",), Message("multi-query attention")),
    "normalize_attention_scores": ((True,), Message("unscaled attention scores")),
    "headscale": ((False,), Message("a learned scale for each head")),
    "apply_embedding_scaling": ((False,), Message("a scaled embedding")),
    "parallel_attention": ((False,), Message("Falcon's block")),
    "new_decoder_architecture": ((False,), Message("Falcon's block")),
}
_CORE_REFUSED: Refusals = {
    "name": (("", "megatron_gpt", "te_gpt", "modelopt"), Message("another block"))
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "openai-gelu": "gelu_tanh",
    "squared-relu": "squared_relu",
    "geglu": "gelu",
    "swiglu": "silu",
    "reglu": "relu",
}
_ACTIVATIONS |= {f"fast-{glu}": _ACTIVATIONS[glu] for glu in ("geglu", "swiglu", "reglu")}
_FUNCTIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "openai_gelu": "gelu_tanh",
    "silu": "silu",
    "relu": "relu",
    "squared_relu": "squared_relu",
}
_NORMS: dict[str, Literal["layer", "rms"]] = {"rmsnorm": "rms"}
_NORMS |= dict.fromkeys(("layernorm", "layernorm1p", "low_precision_layernorm"), "layer")
_POSITIONS: dict[str, Literal["learned", "rotary"]] = {
    "learned_absolute": "learned",
    "rope": "rotary",
}
# NeMo 2's other classes change the network in code, where no setting shows it.
_PLAIN_CLASSES = re.compile(
    r"nemo\.collections\.llm\.gpt\.model\."
    r"(base|llama|mistral|nemotron|qwen2|qwen3|starcoder|starcoder2)\.(?!Llama4)\w+"
)


def recipe(config: Options, core: bool) -> Recipe:
    refuse(config, _REFUSED | (_CORE_REFUSED if core else {}))
    activation = meaning(config, "activation", "gelu", _ACTIVATIONS)
    fused = config.get("bias_activation_fusion", config.get("bias_gelu_fusion", True))
    found = replace(
        _shared(config, "NeMo with Megatron Core" if core else "NeMo"),
        activation=_fused(activation, fused or config.get("openai_gelu")),
        gated=text_of(config, "activation").endswith("glu"),
        all_biases=config.get("bias") is not False,
        qkv_order="by kind" if config.get("megatron_legacy") and not core else "by group",
        text=_text(as_options(config.get("tokenizer"))),
    )
    if config.get("normalization") == "layernorm1p":
        found = replace(found, norms_less_one="all")
    llama3 = config if config.get("scale_positional_embedding") else None
    return with_scaling(found, number(config, "seq_len_interpolation_factor", default=1), llama3)


def second_recipe(model: Options) -> Recipe:
    config = as_options(model.get("config"))
    for name in (text_of(model, "_target_"), text_of(config, "_target_")):
        if not _PLAIN_CLASSES.fullmatch(name):
            raise Unsupported(Message("the NeMo class {}", name.rpartition(".")[2][:60]))
    function = text_of(as_options(config.get("activation_func")), "_target_").rpartition(".")[2]
    activation = meaning({"activation_func": function}, "activation_func", "not stored", _FUNCTIONS)
    found = replace(
        _shared(config, "NeMo 2"),
        activation=_fused(activation, config.get("bias_activation_fusion")),
        gated=bool(config.get("gated_linear_unit")),
        all_biases=config.get("add_bias_linear") is not False,
    )
    llama3 = config if "scale_factor" in config else None
    return with_scaling(found, number(config, "seq_len_interpolation_factor", default=1), llama3)


def _shared(config: Options, layout: str) -> Recipe:
    lengths = ("max_position_embeddings", "encoder_seq_length", "seq_length")
    found = Recipe(
        layout=layout,
        layers=count(config, "num_layers"),
        heads=count(config, "num_attention_heads"),
        groups=count(config, "num_query_groups"),
        head_size=count(config, "kv_channels"),
        context=max(count(config, key) for key in lengths),
        tensor_shards=count(config, "tensor_model_parallel_size") or 1,
        stages=count(config, "pipeline_model_parallel_size") or 1,
        activation="gelu",
        norm=meaning(config, "normalization", "layernorm", _NORMS),
        eps=epsilon(config, "layernorm_epsilon"),
        tied=config.get("share_embeddings_and_output_weights") is not False,
        positions=meaning(config, "position_embedding_type", "learned_absolute", _POSITIONS),
        rotary_share=number(config, "rotary_percentage", "rotary_percent", default=1),
        rotary_base=number(config, "rotary_base", default=10_000),
        text=TextHints(megatron=True),
    )
    return with_core_settings(found, config)


def _fused(activation: Activation, fused: object) -> Activation:
    return "gelu_tanh" if fused and activation == "gelu" else activation


def _text(tokenizer: Options) -> TextHints:
    on_hub = tokenizer.get("library") == "huggingface"
    return TextHints(megatron=True, hub_id=text_of(tokenizer, "type") if on_hub else None)
