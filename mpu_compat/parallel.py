"""Ranks, groups and region mappings in a world of one process."""

import torch.nn.functional as F
from torch import Tensor

ONE_PROCESS = (
    "mpu_compat runs one process, so it cannot hold a model that is split into shards. "
    'Use `generate --model CHECKPOINT --prompt "..."`, which merges the shards as it loads.'
)
_initialized = False


def initialize_model_parallel(model_parallel_size_: int = 1) -> None:
    global _initialized
    if model_parallel_size_ != 1:
        raise ValueError(ONE_PROCESS)
    _initialized = True


def model_parallel_is_initialized() -> bool:
    return _initialized


def destroy_model_parallel() -> None:
    global _initialized
    _initialized = False


def _default_group() -> None:
    """None is what torch's collectives take to mean every process."""


def _first_rank() -> int:
    return 0


def _one_process() -> int:
    return 1


def _whole(input_: Tensor) -> Tensor:
    """The only partition of a tensor is the tensor."""
    return input_


get_model_parallel_group = get_data_parallel_group = _default_group
get_model_parallel_rank = get_model_parallel_src_rank = get_data_parallel_rank = _first_rank
get_model_parallel_world_size = get_data_parallel_world_size = _one_process
copy_to_model_parallel_region = reduce_from_model_parallel_region = _whole
scatter_to_model_parallel_region = gather_from_model_parallel_region = _whole


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """The loss at each position: logits [..., vocab] and target [...] give [...]."""
    logits = vocab_parallel_logits.reshape(-1, vocab_parallel_logits.shape[-1])
    return F.cross_entropy(logits, target.reshape(-1), reduction="none").view(target.shape)
