"""The `args` that Megatron-LM stores, and BigScience's and Microsoft's forks of it."""

from dataclasses import replace
from typing import Literal

from mpu_compat.files.unpickle import Foreign
from mpu_compat.messages import Message

from ...errors import Unsupported
from ...networks.config import Activation
from ..options import Options, count, epsilon, number, text_of
from ..record import TextHints
from .core import with_core_settings, with_scaling
from .recipe import Recipe, Refusals, meaning, refuse

# How the weights are named: as in 2019 (flat), under `language_model` (nested), in DeepSpeed's
# layer files (piped), or as in Megatron Core.
Era = Literal["flat", "nested", "piped", "core"]
Positions = Literal["learned", "rotary", "alibi"]

_REFUSED: Refusals = {
    "parallel_attn": ((False,), Message("attention in parallel with the MLP")),
    "attention_head_type": (("multihead",), Message("BigCode's multi-query attention")),
    "enable_mup": ((False,), Message("maximal update parametrisation")),
    "num_experts_switch": ((0, 1), Message("a mixture of experts")),
    "retro_add_retriever": ((False,), Message("Retro's retriever")),
}
_POSITIONS: dict[str, Positions] = {
    "learned_absolute": "learned",
    "absolute": "learned",
    "rope": "rotary",
    "rotary": "rotary",
    "alibi": "alibi",
}
_BIGSCIENCE_POSITIONS = {1: "rotary", 2: "absolute", 3: "alibi"}  # a pickled enum's values
_GLUS: dict[str, Activation] = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_NORMS: dict[str, Literal["layer", "rms"]] = {"layernorm": "layer", "rmsnorm": "rms"}
_SINCE_CORE_019 = ("tensor_parallel_num_weight_shards", "mtp_detach_heads", "freeze_all_layers")


def recipe(root: Options, args: Options, era: Era, names: list[str]) -> Recipe:
    """`args` is empty for ruGPT, and for checkpoints that were saved without their arguments."""
    refuse(args, _REFUSED)
    later_names = any(".self_attention." in name for name in names)
    version = _version(root, era != "flat" and (later_names or "bias_gelu_fusion" in args))
    layout = {"flat": "ruGPT (Megatron-LM of 2019)", "core": "Megatron Core"}.get(
        era, f"Megatron-LM, version {version}"
    )
    grouped = args.get("group_query_attention")
    untied = args.get("untie_embeddings_and_output_weights")
    found = Recipe(
        layout=f"DeepSpeed, {layout}" if "module" in root else layout,
        layers=count(args, "num_layers"),
        heads=count(args, "num_attention_heads"),
        groups=count(args, "num_query_groups" if grouped else "num_key_value_heads"),
        head_size=count(args, "kv_channels"),
        context=count(args, "max_position_embeddings", "seq_length"),
        tensor_shards=count(args, "tensor_model_parallel_size") or 1,
        stages=count(args, "pipeline_model_parallel_size") or 1,
        activation="gelu_tanh",
        norm=meaning(args, "normalization", "layernorm", _NORMS),
        eps=epsilon(args, "layernorm_epsilon", "norm_epsilon"),
        all_biases=args.get("add_bias_linear") is not False,
        tied=None if untied is None else not untied,
        positions=_positions(args),
        rotary_share=number(args, "rotary_percent", default=1),
        rotary_base=number(args, "rotary_base", "rope_theta", default=10_000),
        may_be_sparse=era == "flat",
        qkv_order=("by kind", "by channel", "by group", "by group")[version],
        text=_text(args),
    )
    if era != "flat":
        found = _with_activation(found, args, era, later_names)
    if args.get("apply_layernorm_1p") and (era == "core" or found.norm == "layer"):
        # Microsoft's pipeline builds its last norm without the setting.
        found = replace(found, norms_less_one="all but the last" if era == "piped" else "all")
    return _with_scaling(with_core_settings(found, args), args, era)


def _version(root: Options, looks_late: bool) -> int:
    version = root.get("checkpoint_version")
    if version is None:  # without a version, signs of later code imply the later QKV order
        return 2 if looks_late else 0
    if not isinstance(version, int | float) or version not in (0, 1, 2, 3):
        raise Unsupported("a checkpoint version past 3")
    return int(version)


def _positions(args: Options) -> Positions:
    if args.get("use_rotary_position_embeddings"):
        return "rotary"
    key = "position_embedding_type"
    if isinstance(member := args.get(key), Foreign) and member.args:
        value = member.args[-1]  # its number, or under some Pythons its name
        args = args | {key: _BIGSCIENCE_POSITIONS.get(value, "?") if type(value) is int else value}
    positions = meaning(args, key, "absolute", _POSITIONS)
    if positions == "learned" and args.get("add_position_embedding") is False:
        raise Unsupported("no positions at all (add_position_embedding is False)")
    return positions


def _with_activation(found: Recipe, args: Options, era: Era, later_names: bool) -> Recipe:
    if args.get("glu_activation"):  # BigScience's
        activation = meaning(args, "glu_activation", "", _GLUS)
        return replace(found, activation=activation, gated=True, gate_second=True)
    if args.get("openai_gelu") and era != "core":  # Core ignores it; earlier, it took precedence
        return found
    if args.get("swiglu"):
        return replace(found, activation="silu", gated=True)
    if args.get("squared_relu"):
        return replace(found, activation="squared_relu")
    if args:
        return found if args.get("bias_gelu_fusion") else replace(found, activation="gelu")
    note = (  # fused tanh GELU was already the default when `self_attention` was named
        Message(
            "The checkpoint does not say which GELU it used; taking the default of its time, "
            "the {} form. The other would move logits only slightly.",
            "tanh" if later_names else "exact",
        )
    )
    return replace(found, activation="gelu_tanh" if later_names else "gelu", notes=(note,))


def _with_scaling(found: Recipe, args: Options, era: Era) -> Recipe:
    key = "rotary_seq_len_interpolation_factor"
    interpolation = number(args, key, default=1)
    if era == "core" and interpolation != 1 and not args.keys() & _SINCE_CORE_019:
        note = Message(
            "{} is not applied: before 0.19, Megatron Core's training ignored it too.", key
        )
        found, interpolation = replace(found, notes=(*found.notes, note)), 1
    if not args.get("use_rope_scaling"):
        return with_scaling(found, interpolation, None)
    if (factor := number(args, "rope_scaling_factor", default=8)) != 8:
        raise Unsupported(
            Message(
                "a rope_scaling_factor of {:g}, although Megatron-LM always trains with 8, so the "
                "trained value is unknown",
                factor,
            )
        )
    return with_scaling(found, interpolation, {})


def _text(args: Options) -> TextHints:
    kind = text_of(args, "tokenizer_type")
    on_hub = kind in ("HuggingFaceTokenizer", "PretrainedFromHF", "HFTokenizer")
    return TextHints(
        megatron=True,
        needs_start_token=kind in ("Llama2Tokenizer", "Llama3Tokenizer", "MistralTokenizer"),
        hub_id=text_of(args, "tokenizer_model", "tokenizer_name_or_path") if on_hub else None,
    )
