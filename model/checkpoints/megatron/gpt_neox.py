"""GPT-NeoX's settings, which are in the YAML files that it copies beside its weights."""

from typing import Any, Literal

from mpu_compat.messages import Message

from ...errors import ModelError, Unsupported
from ...networks.config import Activation
from ..locate import Source
from ..options import Options, count, epsilon, number, parse_yaml, read_text, shown
from ..record import TextHints
from .recipe import Recipe, Refusals, meaning, refuse

_REFUSED: Refusals = {
    "moe_num_experts": ((0, 1), Message("a mixture of experts")),
    "num_experts": ((0, 1), Message("a mixture of experts")),
    "use_mup": ((False,), Message("maximal update parametrisation")),
    "mup_rp_embedding_mult": ((1,), Message("a scaled position table")),
    "use_qk_layernorm": ((False,), Message("a norm across all heads' queries and keys")),
    "sliding_window_width": ((), Message("a sliding window that depends on the attention kernel")),
    "opt_pos_emb_offset": ((0,), Message("OPT's offset of positions")),
    "num_unique_layers": ((), Message("layers that share weights")),
    "soft_prompt_tuning": (({}, {"enabled": False}), Message("a soft prompt")),
}
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "geglu": "gelu"}
_ACTIVATIONS |= {"relu": "relu", "reglu": "relu", "silu": "silu", "swish": "silu", "swiglu": "silu"}
_NORMS: dict[str, Literal["layer", "rms"]] = {"layernorm": "layer", "te_layernorm": "layer"}
_NORMS |= {"rmsnorm": "rms", "te_rmsnorm": "rms"}
_POSITIONS: dict[str, Literal["learned", "rotary", "alibi"]] = {
    "learned": "learned",
    "rotary": "rotary",
    "alibi": "alibi",
}
_BIAS_SWITCHES = ("use_bias_in_norms", "use_bias_in_attn_linear", "use_bias_in_mlp")


def recipe(source: Source, args: Options, names: list[str]) -> Recipe:
    config = _configs(source) | {key: value for key, value in args.items() if value is not None}
    refuse(config, _REFUSED)
    _check_attention(config.get("attention_config"))
    positions = meaning(config, "pos_emb", "learned", _POSITIONS)
    if positions == "alibi" and config.get("apply_query_key_layer_scaling"):
        raise Unsupported("ALiBi that grows with the layer (apply_query_key_layer_scaling)")
    norm = meaning(config, "norm", "layernorm", _NORMS)
    activation = meaning(config, "activation", "gelu", _ACTIVATIONS)
    fused_gate = str(config.get("activation")).endswith("glu")
    two_matrices = any(".mlp.w3." in name for name in names)
    if config.get("bias_gelu_fusion") and activation == "gelu" and not fused_gate:
        activation = "gelu_tanh"
    heads, groups = count(config, "num_attention_heads"), count(config, "num_kv_heads")
    parallel = bool(config.get("gpt_j_residual"))
    return Recipe(
        layout="GPT-NeoX",
        layers=count(config, "num_layers"),
        heads=heads,
        groups=groups,
        context=count(config, "max_position_embeddings", "seq_length"),
        stages=count(config, "pipe_parallel_size") or 1,
        activation=activation,
        gated=fused_gate or two_matrices,
        norm=norm,
        eps=number(config, "rms_norm_epsilon", default=1e-8, below=1)
        if norm == "rms"
        else epsilon(config, "layernorm_epsilon"),
        all_biases=not two_matrices and all(config.get(key, True) for key in _BIAS_SWITCHES),
        tied=not config.get("no_weight_tying"),
        parallel_residual=parallel,
        positions=positions,
        rotary_share=number(config, "rotary_pct", default=1),
        rotary_base=number(config, "rotary_emb_base", default=10_000),
        qkv_order="by kind" if 0 < groups != heads else "by group",
        gate_second=fused_gate and not two_matrices,
        one_norm_per_layer=parallel and bool(config.get("gpt_j_tied")),
        ranks_drift=True,
        output_biases_add=parallel,
        text=TextHints(megatron=True),
    )


def _configs(source: Source) -> Options:
    """Merges a run's YAML files into one mapping, with hyphens in keys changed to underscores."""
    for folder in source.nearby()[:2]:
        found: Options = {}
        for path in sorted(folder.glob("configs/*.y*ml"))[:100]:
            for key, value in parse_yaml(read_text(path), str(path)).items():
                if found.setdefault(key.replace("-", "_"), value) != value:
                    raise ModelError(
                        Message(
                            "The configs in {} disagree on {}. Leave only those that the "
                            "model was trained with.",
                            path.parent,
                            key[:60],
                        )
                    )
        if "num_layers" in found:
            return found
    raise ModelError(
        Message(
            "GPT-NeoX keeps its positions, activation and norm out of its weights. Put the "
            ".yml files that it was trained with in {}.",
            source.folder / "configs",
        )
    )


def _check_attention(kinds: Any) -> None:
    """Refuses all but dense attention. `kinds` is nested lists of layer types and repeats."""
    if isinstance(kinds, list):
        for item in kinds:
            _check_attention(item)
    elif isinstance(kinds, str) and kinds not in ("global", "flash", "all"):
        raise Unsupported(Message("layers of the kind {} (attention_config)", shown(kinds)))
