"""Rotary positions as a Hugging Face config gives them, in its old spelling or its new one."""

import math

from ...errors import Unsupported
from ...networks.positions import LinearScaling, Llama3Scaling, Rotary, YarnScaling
from ..options import Options, shown


def read_rotary(settings: Options, head_size: int, context: int) -> Rotary:
    section = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(section, dict) or any(isinstance(v, dict) for v in section.values()):
        raise Unsupported("rotary settings that differ between layers")
    neox = settings["model_type"] == "gpt_neox"
    base_key, share_key, usual_share = (
        ("rotary_emb_base", "rotary_pct", 0.25)
        if neox
        else ("rope_theta", "partial_rotary_factor", 1)
    )
    base = _number(section, "rope_theta", _number(settings, base_key, 10_000))
    share = _number(section, "partial_rotary_factor", _number(settings, share_key, usual_share))
    channels = int(head_size * share)
    if base <= 1 or channels % 2 or not 0 < channels <= head_size or (share != 1 and not neox):
        raise Unsupported("rotary positions of this shape")

    kind = section.get("rope_type", section.get("type", "default"))
    if kind in ("default", "dynamic"):  # dynamic scaling begins past the context, where we slide
        return Rotary(channels, base)
    if kind == "linear":
        return Rotary(channels, base, scaling=LinearScaling(_number(section, "factor")))
    key = "original_max_position_embeddings"
    trained = int(_number(settings, key, _number(section, key, context)))
    if kind == "llama3":
        few, many = _number(section, "low_freq_factor"), _number(section, "high_freq_factor")
        if few < many:
            scaling = Llama3Scaling(_number(section, "factor"), trained, few, many)
            return Rotary(channels, base, scaling=scaling)
    elif kind == "yarn" and trained:
        return _yarn(section, channels, base, trained, context)
    raise Unsupported(f"the rotary scaling {shown(kind)}")


def _yarn(section: Options, channels: int, base: float, trained: int, context: int) -> Rotary:
    factor = _number(section, "factor", context / trained)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    gain = sharpening(1)
    if section.get("mscale") and section.get("mscale_all_dim"):
        gain = sharpening(_number(section, "mscale")) / sharpening(
            _number(section, "mscale_all_dim")
        )
    few, many = _number(section, "beta_slow", 1), _number(section, "beta_fast", 32)
    scaling = YarnScaling(factor, trained, few, many, bool(section.get("truncate", True)))
    return Rotary(channels, base, scaling=scaling, gain=_number(section, "attention_factor", gain))


def _number(options: Options, key: str, default: float | None = None) -> float:
    value = default if options.get(key) is None else options[key]
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < 1e30:
        raise Unsupported(f"a rotary setting {key} of {shown(value)}")
    return float(value)
