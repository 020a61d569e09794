"""RoPE's config keys. The spellings of transformers 4 and 5 are read, and that of 4 is written."""

import math
from dataclasses import dataclass, replace

from ...networks.config import GPTConfig, RotaryOverride
from ...networks.positions import LinearScaling, Llama3Scaling, Rotary, Scaling, YarnScaling
from ..options import Options
from .keys import positive_count, positive_number, require
from .windows import FULL, SLIDING

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """`fraction` is the default `partial_rotary_factor`, or None if RoPE covers whole heads."""

    fraction: float | None = None
    base: float = 10_000
    scalable: bool = True
    base_name: str = "rope_theta"
    fraction_name: str = "partial_rotary_factor"

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        section = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        return replace(config, positions=self.rotary(settings, section, config))

    def rotary(self, settings: Options, section: Options, config: GPTConfig) -> Rotary:
        require(isinstance(section, dict) and dict not in map(type, section.values()))
        base = _number(section, "rope_theta", _number(settings, self.base_name, self.base))
        fraction = _number(settings, self.fraction_name, self.fraction or 1)
        fraction = _number(section, "partial_rotary_factor", fraction)
        channels = int(config.head_size * fraction)
        require(base > 1 and channels in range(2, config.head_size + 1, 2))
        require(self.fraction or fraction == 1)
        kind = section.get("rope_type", section.get("type", "default"))
        if kind in ("default", "dynamic"):  # dynamic scaling only acts beyond the context
            return Rotary(channels, base)
        require(self.scalable)
        trained = positive_count(settings.get(_TRAINED) or section.get(_TRAINED, config.context))
        scaling = _scaling(kind, section, trained, config.context)
        gain = _yarn_gain(section, scaling.factor) if kind == "yarn" else 1.0
        return Rotary(channels, base, scaling=scaling, gain=gain)

    def write(self, config: GPTConfig) -> Options:
        if not (rotary := config.rotary):
            return {}
        fraction = rotary.channels / config.head_size
        if int(fraction * config.head_size) < rotary.channels:
            fraction = math.nextafter(fraction, 1)
        return {
            self.base_name: rotary.base,
            self.fraction_name: fraction,
            "rope_scaling": _written_scaling(rotary),
        }


class InterleavedRope:
    """GPT-J's RoPE, which pairs neighbouring channels and has one setting."""

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        channels = positive_count(settings.get("rotary_dim", 64))
        require(channels in range(2, config.head_size + 1, 2))
        return replace(config, positions=Rotary(channels, interleaved=True))

    def write(self, config: GPTConfig) -> Options:
        return {"rotary_dim": config.rotary and config.rotary.channels}


class LayersWithoutRope:
    """SmolLM3's `no_rope_layers`, in which a 1 marks a layer that does have RoPE."""

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        if (has_rope := settings.get("no_rope_layers")) is None:
            interval = positive_count(settings.get("no_rope_layer_interval", 4))
            has_rope = [(layer + 1) % interval for layer in range(config.layers)]
        require(isinstance(has_rope, list) and len(has_rope) >= config.layers)
        layers = frozenset(layer for layer in range(config.layers) if not has_rope[layer])
        return replace(config, rotary_override=RotaryOverride(None, layers))

    def write(self, config: GPTConfig) -> Options:
        layers = range(config.layers)
        return {"no_rope_layers": [int(bool(config.rotary_of(layer))) for layer in layers]}


class RopeByLayerType:
    """Gemma 3's sliding-window layers have their own RoPE. The window's key must be read first."""

    _FULL, _LOCAL = Rope(base=1_000_000), Rope(base_name="rope_local_base_freq")

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        sections = settings.get("rope_parameters") or {}
        require(isinstance(sections, dict) and sections.keys() <= {FULL, SLIDING})
        full, scaling = sections.get(FULL) or {}, settings.get("rope_scaling") or {}
        require(isinstance(full, dict) and isinstance(scaling, dict))
        require("type" not in scaling or "rope_type" in scaling)  # transformers would ignore it
        rotary = self._FULL.rotary(settings, full | scaling, config)
        local = self._LOCAL.rotary(settings, sections.get(SLIDING) or {}, config)
        layers = config.sliding.layers if config.sliding else frozenset()
        return replace(config, positions=rotary, rotary_override=RotaryOverride(local, layers))

    def write(self, config: GPTConfig) -> Options:
        settings, override = self._FULL.write(config), config.rotary_override
        if override and override.rotary:
            kinds = [SLIDING if n in override.layers else FULL for n in range(config.layers)]
            settings |= {"rope_local_base_freq": override.rotary.base, "layer_types": kinds}
        return settings


def _number(options: Options, name: str, default: float | None = None) -> float:
    return positive_number(default if options.get(name) is None else options[name])


def _scaling(kind: object, section: Options, trained: int, context: int) -> Scaling:
    if kind == "linear":
        return LinearScaling(_number(section, "factor"))
    if kind == "llama3":
        low, high = _number(section, "low_freq_factor"), _number(section, "high_freq_factor")
        require(low < high)
        return Llama3Scaling(_number(section, "factor"), trained, low, high)
    require(kind == "yarn")
    slow, fast = _number(section, "beta_slow", 1), _number(section, "beta_fast", 32)
    factor = _number(section, "factor", context / trained)
    return YarnScaling(factor, trained, slow, fast, bool(section.get("truncate", True)))


def _yarn_gain(section: Options, factor: float) -> float:
    def gain_for(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    gain = gain_for(1)
    if section.get("mscale") and section.get("mscale_all_dim"):
        gain = gain_for(_number(section, "mscale")) / gain_for(_number(section, "mscale_all_dim"))
    return _number(section, "attention_factor", gain)


def _written_scaling(rotary: Rotary) -> Options | None:
    match rotary.scaling:
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, trained, low, high):
            limits = {"low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor, _TRAINED: trained} | limits
        case YarnScaling(factor, trained, slow, fast, truncate):
            ramp = {"beta_slow": slow, "beta_fast": fast, "truncate": truncate}
            gain = {"attention_factor": rotary.gain}
            return {"rope_type": "yarn", "factor": factor, _TRAINED: trained} | ramp | gain
    return None
