"""The keys that say which layers have a sliding window."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...networks.config import GPTConfig, SlidingWindow
from ..options import Options
from .keys import is_on, positive_count, require

FULL, SLIDING = "full_attention", "sliding_attention"
LayerRule = Callable[[Options, GPTConfig, int], bool]


def _with_window(config: GPTConfig, window: object, slides: list[bool]) -> GPTConfig:
    layers = frozenset(layer for layer, sliding in enumerate(slides) if sliding)
    if not layers:
        return config
    return replace(config, sparsity=SlidingWindow(positive_count(window), layers))


def _kinds(config: GPTConfig, sliding: str, full: str) -> list[str]:
    return [sliding if config.sparsity_of(layer) else full for layer in range(config.layers)]


@dataclass(frozen=True)
class OneWindow:
    """Either every layer has the sliding window, or none does."""

    default: int | None = None

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        window = settings.get("sliding_window", self.default)
        return _with_window(config, window, [window is not None] * config.layers)

    def write(self, config: GPTConfig) -> Options:
        return {"sliding_window": config.sliding and config.sliding.window}


@dataclass(frozen=True)
class LayerWindows:
    """`layer_types` lists the sliding-window layers. In configs without it, `rule` decides."""

    rule: LayerRule
    default: int | None = 4096
    switch: str | None = None  # a boolean key that must also be true, if the family has one

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        window = settings.get("sliding_window", self.default)
        if self.switch and not is_on(settings, self.switch, False):
            window = None
        if (kinds := settings.get("layer_types")) is None:
            require(window is not None or self.switch)
            slides = [self.rule(settings, config, layer) for layer in range(config.layers)]
            return config if window is None else _with_window(config, window, slides)
        require(isinstance(kinds, list) and len(kinds) == config.layers)
        require(all(kind in (FULL, SLIDING) for kind in kinds))
        return _with_window(config, window, [kind == SLIDING for kind in kinds])

    def write(self, config: GPTConfig) -> Options:
        unused = None if self.switch else config.context
        settings = {
            "sliding_window": config.sliding.window if config.sliding else unused,
            "layer_types": _kinds(config, SLIDING, FULL),
        }
        return settings | ({self.switch: bool(config.sliding)} if self.switch else {})


def later_layers(settings: Options, config: GPTConfig, layer: int) -> bool:
    first = settings.get("max_window_layers", 28)
    require(type(first) is int)
    return bool(layer >= first)


def even_layers(settings: Options, config: GPTConfig, layer: int) -> bool:
    return layer % 2 == 0


def all_but_every_nth_layer(settings: Options, config: GPTConfig, layer: int) -> bool:
    return (layer + 1) % positive_count(settings.get("sliding_window_pattern", 6)) != 0


def layers_without_rope(settings: Options, config: GPTConfig, layer: int) -> bool:
    return config.rotary_of(layer) is None


class NeoWindows:
    """GPT-Neo lists runs of `global` and `local` layers, each with its number of repeats."""

    def read(self, settings: Options, config: GPTConfig) -> GPTConfig:
        runs = settings.get("attention_types") or [[["global", "local"], 12]]
        require(isinstance(runs, list))
        kinds: list[object] = []
        for run in runs:
            require(isinstance(run, list) and len(run) == 2 and isinstance(run[0], list))
            require(len(kinds) + len(run[0]) * positive_count(run[1]) <= config.layers)
            kinds += run[0] * positive_count(run[1])
        require(len(kinds) == config.layers and settings.get("attention_layers", kinds) == kinds)
        require(all(kind in ("global", "local") for kind in kinds))
        window = settings.get("window_size", 256)
        return _with_window(config, window, [kind == "local" for kind in kinds])

    def write(self, config: GPTConfig) -> Options:
        return {
            "attention_types": [[_kinds(config, "local", "global"), 1]],
            "window_size": config.sliding.window if config.sliding else config.context,
        }
