"""Putting a model together: checkpoint, tokenizer, placement and backend."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from mpu_compat.files.containers import Container
from mpu_compat.messages import Message

from .. import checkpoints, report
from ..backends import Backend, is_out_of_memory
from ..checkpoints.locate import Source
from ..checkpoints.record import Checkpoint
from ..engine import Model
from ..errors import GpuLost, ModelError
from ..files.faults import file_faults
from ..tokenization import Found, find_tokenizer
from . import heads, placement
from .backend_choice import make_backend
from .inspection import describe

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Opened:
    source: Source  # holds an archive's scratch folder for as long as weights may be read
    files: list[list[Container]]
    checkpoint: Checkpoint
    vocabulary: Found


def open_model(
    name: Name,
    tokenizer: Name | None,
    num_attention_heads: int | None,
    base: Name | None = None,
    adapter_strength: float = 1,
) -> Opened:
    if not isinstance(name, str | os.PathLike):
        raise ModelError("Give the model as a path or a Hugging Face hub id.")
    with file_faults():
        source = checkpoints.find(name, tokenizer is None, base, adapter_strength)
        files = checkpoints.open_files(source)
        checkpoint = checkpoints.interpret(source, files)
        vocabulary = find_tokenizer(source, checkpoint, tokenizer)
        checkpoint = heads.settle(checkpoint, num_attention_heads)
    for note in checkpoint.notes:
        report.notice(note)
    return Opened(source, files, checkpoint, vocabulary)


def prepare(
    name: Name,
    tokenizer: Name | None,
    num_attention_heads: int | None,
    device: str,
    precision: str,
    base: Name | None = None,
    backend: str = "auto",
    adapter_strength: float = 1,
) -> Callable[[], Model]:
    """Runs the checks that can fail early, and returns a function that loads the weights."""
    placement.check_choices(str(device), precision, backend)
    opened = open_model(name, tokenizer, num_attention_heads, base, adapter_strength)
    return lambda: load_opened(opened, name, str(device), precision, backend)


def load_opened(
    opened: Opened, name: Name, device: str, precision: str, backend: str = "auto"
) -> Model:
    checkpoint = opened.checkpoint
    try:
        with file_faults():
            runner, plan = _place(checkpoint, device, precision, backend)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            "Memory ran out while loading the model. Close other programs, "
            "or use --precision int8 or int4, or --device cpu."
        ) from None
    facts = describe(opened.source, opened.files, checkpoint, opened.vocabulary)
    running = {"device": str(plan.device), "precision": plan.format.name}
    facts |= {"model": os.fspath(name), "running": running | {"backend": runner.name}}
    facts["memory"].setdefault(plan.format.name, checkpoint.memory(plan.format))
    found = opened.vocabulary
    loaded = Model(runner, found.tokenizer, checkpoint.config.vocab, facts, found.chat_template())
    with file_faults():
        loaded.files_digest = checkpoints.identity.digest_of_files(opened.source, found.path)
    return loaded


def _place(
    checkpoint: Checkpoint, device: str, precision: str, backend: str
) -> tuple[Backend, placement.Plan]:
    try:
        return make_backend(checkpoint, placement.find_gpu(device), precision, backend)
    except GpuLost as error:
        if device != "auto" or backend != "auto":
            raise
        report.notice(Message("Running on the CPU. {}", error))
    return make_backend(checkpoint, None, precision, backend)
