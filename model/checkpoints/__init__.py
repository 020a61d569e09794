"""Checkpoints of every layout, told apart by their contents."""

import os
import re
from typing import Any

from mpu_compat.files.containers import Container, open_container
from mpu_compat.files.stored import StoredTensor
from mpu_compat.files.unpickle import Foreign

from ..errors import ModelError, Unsupported
from . import causal, fairseq, families, gpt2, megatron, rwkv
from .locate import Source, locate, resolve
from .nemo import with_nemo_parts
from .options import as_options, find_options
from .record import Checkpoint, Tensors, some

_STATE_KEYS = ("model", "module", "state_dict", "model_state_dict")
_MAX_ENTRIES = 200_000


def find(name: str | os.PathLike[str], vocabulary: bool = True) -> Source:
    return with_nemo_parts(locate(resolve(name, weights=True, vocabulary=vocabulary)))


def open_files(source: Source) -> list[list[Container]]:
    return [[open_container(region) for region in stage] for stage in source.stages]


def _tensors(value: Any) -> Tensors:
    """The network's tensors by dotted name. Optimizer state lies under other keys."""
    if isinstance(value, Foreign) and not value.items:
        raise Unsupported(f"a pickled {value.name} object in place of a state dict")
    root = as_options(value)
    if "model0" in root:
        raise Unsupported("an interleaved pipeline schedule")
    state = next((root[key] for key in _STATE_KEYS if isinstance(root.get(key), dict)), root)
    tensors, pending = {}, [("", state)]
    for prefix, node in pending:
        if isinstance(node, StoredTensor):
            tensors[prefix.removesuffix(".")] = node
        elif len(pending) > _MAX_ENTRIES or len(prefix) > 1000:
            raise ModelError(f"The checkpoint is past the limit of {_MAX_ENTRIES:,} entries.")
        else:
            entries = as_options(node).items()
            pending += [(f"{prefix}{k[:1000]}.", v) for k, v in entries if k != "_extra_state"]
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", name): t for name, t in tensors.items()}


def interpret(source: Source, files: list[list[Container]]) -> Checkpoint:
    roots = [as_options(file.value) for stage in files for file in stage]
    stages = [[_tensors(file.value) for file in stage] for stage in files]
    if source.split_by_name:
        stages = [[{name: tensor for part in stages[0] for name, tensor in part.items()}]]
    root, tensors, settings = roots[0], stages[0][0], source.settings
    where = source.stages[0][0].name
    if not tensors:
        raise ModelError(f"{where} holds no model weights. Give the checkpoint's main file.")
    if len({i for other in roots if type(i := other.get("iteration")) is int}) > 1:
        raise ModelError(f"The shards beside {where} are of different iterations. Copy them again.")

    bare = not any(key in root for key in _STATE_KEYS)  # as transformers saves weights
    described = bare and "model_type" in settings and not rwkv.recognises(tensors)
    if described and (settings["model_type"] != "gpt2" or gpt2.unusual_setting(settings)):
        checkpoint = causal.read(settings, tensors)
        return families.on_our_network(checkpoint, settings) or checkpoint
    if megatron.recognises(tensors):
        return megatron.read(source, root, stages)
    if gpt2.recognises(tensors):
        stored = find_options(root.get("hyper_parameters", root), "n_head", "num_attention_heads")
        holder = "Lightning" if "pytorch-lightning_version" in root else "Hugging Face"
        return gpt2.read(f"{holder} GPT-2", stored or settings, tensors)
    if rwkv.recognises(tensors):
        return rwkv.read(tensors)
    if fairseq.recognises(tensors):
        return fairseq.read(root, tensors)
    raise ModelError(
        f"{where} holds a network that is not supported, with weights named {some(tensors)}. "
        "If it is a Hugging Face model, put its config.json beside it."
    )
