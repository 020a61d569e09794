"""Settings of Megatron Core's model, which Megatron-LM and NeMo both store under Core's names."""

from dataclasses import replace

from mpu_compat.messages import Message

from ...errors import Unsupported
from ...networks.positions import LinearScaling, Llama3Scaling
from ..options import Options, number
from .recipe import Recipe, Refusals, refuse

_OFF, _EXPERTS = (False,), Message("a mixture of experts")
_REFUSED: Refusals = {
    "num_experts": ((0, 1, [1]), _EXPERTS),
    "num_moe_experts": ((0, 1), _EXPERTS),
    "mtp_num_layers": ((0,), Message("multi-token prediction")),
    "multi_latent_attention": (_OFF, Message("multi-latent attention")),
    "experimental_attention_variant": ((), Message("an experimental kind of attention")),
    "is_hybrid_model": (_OFF, Message("Mamba layers")),
    "hybrid_layer_pattern": ((), Message("Mamba layers")),
    "hybrid_override_pattern": ((), Message("Mamba layers")),
    "heterogeneous_layers_config_path": ((), Message("layers that differ from each other")),
    "heterogeneous_layers_config_encoded_json": ((), Message("layers that differ from each other")),
    "spec": ((), Message("a layer specification of its own")),
    "apply_residual_connection_post_layernorm": (_OFF, Message("residuals taken after LayerNorm")),
    "qk_l2_norm": (_OFF, Message("L2-normalised queries and keys")),
    "attention_output_gate": (_OFF, Message("gated attention")),
    "softmax_type": (("vanilla",), Message("a softmax with an offset")),
    "softmax_scale": ((), Message("another scale of attention scores")),
    "no_rope_freq": ((0,), Message("layers without positions")),
    "rope_type": (("rope",), Message("another kind of rotary positions")),
    "quick_geglu": (_OFF, Message("quick GeGLU")),
    "glu_linear_offset": ((0,), Message("an offset in the gated MLP")),
    "activation_func_clamp_value": ((), Message("a clamped activation")),
    "use_mup": (_OFF, Message("maximal update parametrisation")),
}


def with_core_settings(recipe: Recipe, options: Options) -> Recipe:
    refuse(options, _REFUSED)
    recipe = replace(
        recipe,
        qk_norm=bool(options.get("qk_layernorm")),
        rotary_interleaved=bool(options.get("rotary_interleaved")),
    )
    if options.get("layernorm_zero_centered_gamma"):
        recipe = replace(recipe, norms_less_one="all")
    if options.get("use_te_activation_func") and recipe.activation == "gelu":
        recipe = replace(recipe, activation="gelu_tanh")
    return _with_window(recipe, options)


def _with_window(recipe: Recipe, options: Options) -> Recipe:
    match options.get("window_size"):
        case None | [-1, _]:
            return recipe
        case [int(before), 0 | -1] if 0 <= before < 1 << 31:
            recipe = replace(recipe, window=before + 1)
        case _:
            raise Unsupported("attention that looks ahead (window_size)")
    match options.get("window_attn_skip_freq"):
        case None:
            return recipe
        case int(every) if every > 0:
            return replace(recipe, slides=lambda layer: (layer + 1) % every != 0)
        case list(is_sliding) if len(is_sliding) == recipe.layers:
            return replace(recipe, slides=lambda layer: bool(is_sliding[layer]))
    raise Unsupported("a pattern of sliding windows that is not understood (window_attn_skip_freq)")


def with_scaling(recipe: Recipe, interpolation: float, llama3: Options | None) -> Recipe:
    """Adds RoPE scaling. `llama3` holds the settings of Llama 3's scaling, or None if it is off."""
    if recipe.positions != "rotary":
        return recipe
    interpolated = interpolation not in (0, 1)
    if llama3 is None:
        return replace(
            recipe, rotary_scaling=LinearScaling(interpolation) if interpolated else None
        )
    scaling = Llama3Scaling(
        number(llama3, "scale_factor", default=8),
        int(number(llama3, "old_context_len", default=8192)),
        number(llama3, "low_freq_factor", default=1),
        number(llama3, "high_freq_factor", default=4),
    )
    if interpolated or not scaling.factor or scaling.few_turns >= scaling.many_turns:
        raise Unsupported("two scalings of rotary positions at once, or a malformed one")
    return replace(recipe, rotary_scaling=scaling)
