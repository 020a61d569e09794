"""Reads GGUF, the format of llama.cpp and Ollama, as a checkpoint of our own network.

A file is read as llama.cpp computes it. Importing this package imports the `gguf` library, so the
rest of the code imports it only when it has such a file.
"""

from collections import Counter
from functools import partial

import torch

from mpu_compat.files.containers import Container
from mpu_compat.files.stored import Region, missing_part
from mpu_compat.messages import Message

from ...errors import GIVE_A_WRITER, Unsupported
from ...errors import ModelError as ModelError
from ...networks.config import GPTConfig
from ..checks import check_shape, lacks_weight, unknown_weights
from ..families import standard_form
from ..families.family import row_counts
from ..families.names import their_names
from ..gguf_files import adapter_refusal
from ..options import Options, shown
from ..record import HEAD, Checkpoint, Tensors, TextHints
from . import blocks, names
from .architectures import BY_NAME, Architecture
from .header import FileTensor, Header, read_header
from .settings import read_config


def open_file(region: Region) -> Container:
    return Container("GGUF", read_header(region), frozenset())


def read(headers: list[Header]) -> Checkpoint:
    """`headers` are those of one file, or of the parts of a split one."""
    metadata = headers[0].metadata
    architecture, tensors = _architecture_of(metadata), _tensors_of(headers)
    if (embedding := tensors.get(names.EMBEDDING)) is None:
        raise lacks_weight(names.EMBEDDING)
    divisors = None
    if architecture.rope_divisors and names.ROPE_DIVISORS in tensors:
        divisors = blocks.weight_of([tensors.pop(names.ROPE_DIVISORS)]).read().float()
    if any(name.startswith("rope_factors_") for name in tensors):
        raise Unsupported("LongRoPE scaling")
    config = read_config(architecture, metadata, embedding.shape[0], tensors, divisors)
    return Checkpoint(
        f"GGUF {architecture.name}",
        config,
        _weights_of(architecture, config, dict(tensors)),
        partial(standard_form, preferred=architecture.model_type),
        text=TextHints(model_type=architecture.model_type, embedded=metadata),
        quantised_as=_quantised_types(tensors),
    )


def _architecture_of(metadata: Options) -> Architecture:
    name = metadata.get("general.architecture")
    if metadata.get("general.type") == "adapter":
        raise adapter_refusal()
    if name == "clip":
        raise Unsupported("a vision projector (mmproj)", GIVE_A_WRITER)
    if not isinstance(name, str) or name not in BY_NAME:
        raise Unsupported(Message("the GGUF architecture {}", shown(name)))
    return BY_NAME[name]


def _tensors_of(headers: list[Header]) -> dict[str, FileTensor]:
    if (parts := headers[0].metadata.get("split.count") or 1) != len(headers):
        raise missing_part(
            Message("the rest of its {} files, named like model-00001-of-00002.gguf", shown(parts))
        )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(names.VISION)}


def _weights_of(
    architecture: Architecture, config: GPTConfig, stored: dict[str, FileTensor]
) -> Tensors:
    naming = names.naming_of(architecture, fused_qkv="blk.0.attn_qkv.weight" in stored)
    shapes, weights = config.shapes(), {}
    if architecture.head == "required" or (names.OUTPUT in stored and architecture.head != "tied"):
        shapes[HEAD] = (config.vocab, config.width)
    for name, (rows, *columns) in shapes.items():
        theirs, parts = their_names(name, naming), []
        for one, count in zip(theirs, row_counts(config, rows, len(theirs))):
            if (part := stored.pop(one, None)) is None:
                raise lacks_weight(one)
            check_shape(one, part.shape, (count, *columns))
            parts.append(part)
        weights[name] = blocks.weight_of(parts)
    if stored:
        raise unknown_weights(stored)
    return weights


def _quantised_types(tensors: dict[str, FileTensor]) -> str:
    """Names the quantised types, the commonest first. The result is empty if there are none."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.type not in blocks.FLOAT_TYPES:
            counts[tensor.type.name] += torch.Size(tensor.shape).numel()
    return ", ".join(name for name, _ in counts.most_common())
