"""How much memory a loaded model takes beside its KV caches, from the shapes alone."""

from dataclasses import replace

import torch

from ..backends import Limits
from ..checkpoints.record import Checkpoint
from ..checkpoints.skeleton import skeleton_of
from ..networks.config import PLANNED_TOKENS, Config, GPTConfig, Sparsity, TransformersConfig
from ..networks.formats import INT8, WeightFormat
from .calibration import quantises_head

# For one step's activations and logits, the buffers of the kernels, and what libraries keep.
WORKSPACE = {"cpu": 128 << 20, "cuda": 512 << 20}
_STEP_BYTES = 224 << 20  # the part of a GPU's workspace that one step may use
_LOGIT_COPIES = 4  # the number of logit-sized tensors that scoring holds at once
_MIN_STEP = 16  # tokens
_FLOAT = 4


def weight_bytes(checkpoint: Checkpoint, format: WeightFormat, arithmetic: torch.dtype) -> int:
    if isinstance(checkpoint.config, TransformersConfig) and format.dtype != arithmetic:
        from ..networks.foreign import bytes_in_format

        settings = checkpoint.standard_form(checkpoint)[0]
        # Only the network's layers show which weights can keep `format`. Experts' weights cannot.
        if (network := skeleton_of(settings)) is not None:
            return bytes_in_format(network, format, checkpoint.dtype, arithmetic)
    return checkpoint.memory(format)


def head_copy_bytes(config: Config, format: WeightFormat, device: torch.device) -> int:
    """Returns the size of an int8 head that `Checkpoint.memory` does not count."""
    is_counted = isinstance(config, GPTConfig) and config.is_like_gpt2
    if format.dtype or is_counted or not quantises_head(config, device):
        return 0
    return INT8.matrix_bytes(config.vocab, config.width)


def fitting_steps(config: Config, limits: Limits, spare: float) -> Limits:
    """Returns `limits` with steps that are small enough for the GPU's workspace.

    `spare` is the VRAM that is left beside the weights, the workspace and the KV caches.
    """
    room = _STEP_BYTES + spare / 2
    chunk = max(_MIN_STEP, int(room / _prefill_bytes(config)) // _MIN_STEP * _MIN_STEP)
    logits = max(_MIN_STEP, int(room / (_LOGIT_COPIES * _FLOAT * config.vocab)))
    return replace(limits, chunk=min(limits.chunk, chunk), logits=min(limits.logits, logits))


def _prefill_bytes(config: Config) -> int:
    """Estimates the activation bytes per prefill token while one layer is computed."""
    span = min(config.context, PLANNED_TOKENS)
    if isinstance(config, GPTConfig):
        inner = (1 + config.gated) * config.inner
        for_each_head = config.positions == "alibi" or isinstance(config.sparsity, Sparsity)
        for_each_head |= bool(config.attention_cap)  # a soft cap materialises every score
        masks = 4 * config.heads if for_each_head else 2 * config.heads // config.kv_heads
        return _FLOAT * (8 * config.width + 3 * inner + masks * span)
    if isinstance(config, TransformersConfig):  # some keep every head's attention scores
        return _FLOAT * (32 * config.width + 3 * config.heads * span)
    return _FLOAT * 32 * config.width
