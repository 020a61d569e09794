"""Single-process stand-ins for Megatron-LM's `mpu` and `fp16` packages.

Importing this package patches nothing and does not import torch; `install()` makes old scripts
find the stand-ins under their old names.
"""

import importlib
from typing import Any

_EXPORTS = {
    "fp16": ["FP16_Module"],
    "layer_norm": ["LayerNorm"],
    "layers": [
        "ColumnParallelLinear",
        "ParallelEmbedding",
        "RowParallelLinear",
        "VocabParallelEmbedding",
    ],
    "parallel": [
        "copy_to_model_parallel_region",
        "destroy_model_parallel",
        "gather_from_model_parallel_region",
        "get_data_parallel_group",
        "get_data_parallel_rank",
        "get_data_parallel_world_size",
        "get_model_parallel_group",
        "get_model_parallel_rank",
        "get_model_parallel_src_rank",
        "get_model_parallel_world_size",
        "initialize_model_parallel",
        "model_parallel_is_initialized",
        "reduce_from_model_parallel_region",
        "scatter_to_model_parallel_region",
        "vocab_parallel_cross_entropy",
    ],
    "rng": ["checkpoint", "get_cuda_rng_tracker", "model_parallel_cuda_manual_seed"],
    "standins": ["install"],
    "transformer": [
        "GPT2ParallelMLP",
        "GPT2ParallelSelfAttention",
        "GPT2ParallelTransformer",
        "GPT2ParallelTransformerLayer",
        "GPT3ParallelTransformer",
    ],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "yttm":
        return importlib.import_module(f"{__name__}.yttm")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "yttm"]
