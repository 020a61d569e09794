"""Describes a checkpoint without reading its weights."""

import os
from typing import Any

import torch

from mpu_compat.files.containers import Container
from mpu_compat.files.unpickle import is_understood
from mpu_compat.messages import Message

from .. import checkpoints
from ..checkpoints.locate import Source
from ..checkpoints.record import Checkpoint
from ..errors import ModelError
from ..files.faults import file_faults
from ..files.scratch import as_packed
from ..networks.formats import FLOAT_FORMATS, FORMATS
from ..tokenization import Found, find_tokenizer
from . import heads

FORMAT_VERSION = 1


def describe(
    source: Source,
    files: list[list[Container]],
    checkpoint: Checkpoint | None,
    vocabulary: Found | None,
) -> dict[str, Any]:
    imports = sorted({name for stage in files for file in stage for name in file.imports})
    stages = source.stages + (source.adapter.stages if source.adapter else [])
    facts: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "files": [as_packed(region.name) for stage in stages for region in stage],
        "container": files[0][0].kind,
        "imports": [{"name": name, "ignored": not is_understood(name)} for name in imports],
        "problems": [],
    }
    if checkpoint:
        config = checkpoint.config
        unknown = checkpoint.heads_open and not config.heads
        stored = FLOAT_FORMATS.get(checkpoint.dtype)
        choices = ", ".join(map(str, heads.candidates(checkpoint))) if unknown else ""
        facts |= {
            "layout": checkpoint.layout,
            "layers": config.layers,
            "width": config.width,
            "heads": config.heads or None,
            "heads_from": Message("not stored; loading measures it among {}", choices)
            if unknown
            else checkpoint.heads_from,
            "context": config.context,
            "embedding_rows": config.vocab,
            "parameters": checkpoint.parameters,
            "tensor_shards": checkpoint.tensor_shards,
            "pipeline_stages": checkpoint.pipeline_stages,
            "precision": checkpoint.quantised_as
            or (stored.name if stored else str(checkpoint.dtype)),
            "memory": {name: checkpoint.memory(format) for name, format in FORMATS.items()},
            "cache_per_sample": config.cache_values * torch.float32.itemsize,
            "notes": checkpoint.notes,
        }
    if vocabulary:
        facts["tokenizer"] = {
            "name": vocabulary.tokenizer.name,
            "size": vocabulary.tokenizer.size,
            "end_ids": list(vocabulary.tokenizer.end_ids),
            "path": as_packed(str(vocabulary.path)),
        }
    return facts


def inspect(
    name: str | os.PathLike[str],
    tokenizer: str | None = None,
    num_attention_heads: int | None = None,
    base: str | None = None,
) -> dict[str, Any]:
    """Describes as much as it can. An error after the files are opened is listed as a problem."""
    with file_faults():
        source = checkpoints.find(name, vocabulary=tokenizer is None, base=base)
        files = checkpoints.open_files(source)
    checkpoint, vocabulary, problems = None, None, []
    try:
        with file_faults():
            checkpoint = checkpoints.interpret(source, files)
            checkpoint = heads.from_records(checkpoint, num_attention_heads)
            vocabulary = find_tokenizer(source, checkpoint, tokenizer)
    except ModelError as error:
        problems.append(str(error))
    facts = describe(source, files, checkpoint, vocabulary)
    return facts | {"model": os.fspath(name), "problems": problems}
