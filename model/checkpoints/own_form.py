"""A GPT that no Hugging Face family expresses, such as a sparse one, as fine-tuning saves it.

The weights have our names, and `config.json` holds the `GPTConfig`. Its model type is unknown to
transformers, which therefore refuses the folder instead of running another network.
"""

import json
from dataclasses import astuple

from pydantic import TypeAdapter

from ..errors import ModelError
from ..networks.config import GPTConfig
from .checks import check_weights
from .families import standard_form
from .options import Options
from .record import HEAD, Checkpoint, StandardForm, Tensors

MODEL_TYPE = "solotron_gpt"
FORMAT_VERSION = 1  # recorded in every model folder that we write


def form_of(checkpoint: Checkpoint) -> StandardForm:
    assert isinstance(checkpoint.config, GPTConfig)
    network = TypeAdapter(GPTConfig).dump_python(checkpoint.config, mode="json")
    return {"model_type": MODEL_TYPE, "network": network}, checkpoint.weights


def read(settings: Options, tensors: Tensors) -> Checkpoint:
    if settings.get("solotron_format") not in range(1, FORMAT_VERSION + 1):
        raise ModelError("This model was saved by a newer Solotron. Update to open it.")
    try:
        config = TypeAdapter(GPTConfig).validate_json(json.dumps(settings.get("network")))
        if not _is_sound(config, len(tensors)):
            raise ValueError
    except (ValueError, TypeError):
        raise ModelError("The network in config.json is malformed. Copy it again.") from None
    head = {HEAD: (config.vocab, config.width)} if HEAD in tensors else {}
    check_weights(tensors, config.shapes() | head)
    return Checkpoint("Solotron GPT", config, tensors, standard_form)


def _is_sound(config: GPTConfig, weights: int) -> bool:
    """Checks the settings that the weights' shapes do not."""
    pattern = astuple(config.sparsity)[:-1] if config.sparsity else ()
    counts = (config.layers, config.heads, config.kv_heads, config.context, *pattern)
    if not all(0 < count < 1 << 31 for count in counts) or config.layers > weights:
        return False
    factors = (config.embedding_scale, config.attention_scale, config.attention_cap)
    rotated = {rotary.channels for rotary in config.rotaries}
    return (
        config.query_width == config.heads * config.head_size
        and config.heads % config.kv_heads == 0
        and 0 <= config.eps < 1
        and all(factor is None or factor > 0 for factor in (*factors, config.logit_cap))
        and config.position_offset >= 0
        and config.positions != "sinusoidal"  # no stored weight would bound their size
        and config.parallel_residual >= config.shared_norm
        and len(rotated) <= 1
        and all(channels in range(2, config.head_size + 1, 2) for channels in rotated)
        and all(rotary.base > 1 for rotary in config.rotaries)
    )
