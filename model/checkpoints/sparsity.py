"""Block-sparse attention, which the weights do not reveal: it is in the DeepSpeed config."""

import re
from dataclasses import replace
from pathlib import Path

from mpu_compat.messages import Message

from ..errors import ModelError, Unsupported
from ..networks.config import GPTConfig, Sparsity
from .locate import Source
from .options import Options, as_options, count, read_json, read_text, shown
from .parts import MAX_CONFIG_BYTES

_RUGPT3_XL = (24, 2048, 2048, 50264)  # layers, width, context, embedding rows
_RUGPT3_XL_SPARSITY = {
    "block": 16,
    "num_local_blocks": 8,
    "different_layout_per_head": True,
    "num_different_global_patterns": 8,
}


def _configs(source: Source) -> dict[Path, Options]:
    """Returns the `sparse_attention` section of each nearest DeepSpeed config, empty if dense."""
    for folder in source.nearby():
        found = {}
        for path in sorted(folder.glob("*.json")):
            try:
                text = read_text(path) if path.stat().st_size < MAX_CONFIG_BYTES else ""
            except (ModelError, OSError):
                if re.search("deepspeed|ds_config", path.name):
                    raise
                continue
            if re.search(
                '"(sparse_attention|zero_optimization|train_[a-z_]*batch_size\\w*)"', text
            ):
                found[path] = as_options(read_json(path).get("sparse_attention"))
        if found:
            return found
        if folder != source.folder and not re.search(r"\d|release", folder.name):
            break  # past the checkpoint's root, a config may be another model's
    return {}


def find_sparsity(
    source: Source, root: Options, config: GPTConfig, markers: list[str], notes: list[str]
) -> GPTConfig:
    """Returns `config` with the block-sparse pattern, if the model was trained with one.

    `markers` are the names of the layout buffers that later DeepSpeed saves in each sparse layer.
    """
    found = _configs(source)
    if found:
        origin, section = next(iter(found.items()))
        if any(other != section for other in found.values()):
            raise ModelError(
                Message(
                    "The DeepSpeed configs in {} disagree on sparse attention. Leave only the "
                    "one that the model was trained with.",
                    origin.parent,
                )
            )
        reason = Message("as {} says", origin.name)
    elif section := as_options(as_options(root.get("ds_config")).get("sparse_attention")):
        reason = Message("as the checkpoint's DeepSpeed config says")
    elif (
        "module" in root
        and (config.layers, config.width, config.context, config.vocab) == _RUGPT3_XL
    ):
        section = _RUGPT3_XL_SPARSITY
        reason = Message("as published for ruGPT-3 XL, since no DeepSpeed config lies beside it")
    else:
        section = {}
    if not section or section.get("mode") == "dense":
        if markers:
            raise ModelError(
                Message(
                    "This checkpoint was trained with sparse attention. Put its DeepSpeed "
                    "config (deepspeed_config.json) in {}.",
                    source.folder,
                )
            )
        return config

    if section.get("mode", "fixed") != "fixed":
        raise Unsupported(Message("sparse attention in the mode {}", shown(section["mode"])))
    if section.get("horizontal_global_attention"):
        raise Unsupported("sparse attention with horizontal global blocks")
    block = count(section, "block") or 16
    window = block * (count(section, "num_local_blocks") or 4)
    stripe = block * (count(section, "num_global_blocks") or 1)
    per_head = section.get("different_layout_per_head")
    patterns = (count(section, "num_different_global_patterns") or 1) if per_head else 1
    if window % stripe or patterns * stripe > window or window > 1 << 30:
        raise Unsupported("sparse attention whose global blocks do not fit its window")

    every = range(config.layers)
    modes = {"alternating": every[::2], "all": every, "top_bottom": every[: config.layers // 2]}
    mode = section.get("sparse_mode", "alternating")  # a launch option, so it is rarely stored
    if not isinstance(mode, str) or mode not in modes:
        raise ModelError(
            Message("sparse_mode cannot be {}. Use one of {}.", shown(mode), ", ".join(modes))
        )
    marked = {int(layer[1]) for name in markers if (layer := re.search(r"\.(\d+)\.", name))}
    layers = frozenset(marked or modes[mode])
    which = Message("the marked layers") if marked else Message("layers: {}", mode)
    notes.append(Message("Using block-sparse attention ({}), {}.", which, reason))
    return replace(config, sparsity=Sparsity(window, stripe, patterns, layers))
