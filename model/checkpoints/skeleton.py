"""Builds a transformers network without weights, to learn its layers' names and shapes."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from .options import Options


def skeleton_of(settings: Options) -> Any:
    """Returns the network on the meta device, or None if transformers cannot build it."""
    return _built(json.dumps(settings))


def as_in_files(network: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns some of the network's weights, named and split as `save_pretrained` stores them."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(network, tensors))


@lru_cache(maxsize=1)  # the training planner asks once for each layout that it tries
def _built(config_json: str) -> Any:
    import transformers

    from ..quiet import quiet_transformers

    settings = json.loads(config_json)
    # Errors are ignored here because loading the model reports them.
    with suppress(Exception), quiet_transformers(), torch.device("meta"):
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        return transformers.AutoModelForCausalLM.from_config(config)
    return None
