"""Putting a model together: checkpoint, tokenizer, placement and backend."""

import importlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from model import checkpoints, report
from model.backends import Backend
from model.backends.cuda.graphs import Graphed
from model.backends.eager import Eager
from model.backends.rowwise import RowByRow
from model.checkpoints.locate import Source
from model.checkpoints.record import Checkpoint
from model.engine import Model
from model.errors import ModelError, file_faults
from model.generation.scheduler import is_out_of_memory
from model.loading import heads, placement
from model.loading.building import build_gpt, narrowed
from model.loading.inspection import describe
from model.loading.placement import Plan
from model.networks.config import ConvConfig, GPTConfig
from model.networks.lightconv import LightConv
from model.tokenization import find_tokenizer
from model.tokenization.base import Tokenizer
from mpu_compat.files.containers import Container

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Opened:
    source: Source  # holds an archive's scratch folder for as long as weights may be read
    files: list[list[Container]]
    checkpoint: Checkpoint
    tokenizer: Tokenizer


def open_model(name: Name, tokenizer: Name | None, num_attention_heads: int | None) -> Opened:
    if not isinstance(name, str | os.PathLike):
        raise ModelError("Give the model as a path or a Hugging Face hub id.")
    with file_faults():
        source = checkpoints.find(name, vocabulary=tokenizer is None)
        files = checkpoints.open_files(source)
        checkpoint = checkpoints.interpret(source, files)
        vocabulary = find_tokenizer(source, checkpoint, tokenizer)
        checkpoint = heads.settle(checkpoint, num_attention_heads)
    for note in checkpoint.notes:
        report.notice(note)
    return Opened(source, files, checkpoint, vocabulary)


def prepare(
    name: Name, tokenizer: Name | None, num_attention_heads: int | None, device: str, precision: str
) -> Callable[[], Model]:
    """Do all that can fail early, and return the step that takes the memory."""
    placement.check_choices(str(device), precision)
    opened = open_model(name, tokenizer, num_attention_heads)

    def finish() -> Model:
        checkpoint, gpu = opened.checkpoint, placement.find_gpu(str(device))
        plan = placement.plan(checkpoint, gpu, precision)
        try:
            with file_faults():
                backend = make_backend(checkpoint, plan)
                if backend.name == Eager.name and isinstance(checkpoint.config, GPTConfig):
                    wide = placement.plan(checkpoint, None, precision, kernels=False)
                    if (
                        wide.storage.itemsize > plan.storage.itemsize
                    ):  # or each step would cast them
                        plan, backend = (
                            wide,
                            Eager(build_gpt(checkpoint, wide), wide.arithmetic, wide.max_rows),
                        )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                "Memory ran out while loading the model. Close other programs, "
                "or use --precision int8 or --device cpu."
            ) from None
        facts = describe(opened.source, opened.files, checkpoint, opened.tokenizer)
        running = {"device": str(plan.device), "precision": placement.NAMES[plan.storage]}
        facts |= {"model": os.fspath(name), "running": running | {"backend": backend.name}}
        return Model(backend, opened.tokenizer, checkpoint.config.vocab, facts)

    return finish


def _kernels(quiet: bool = False) -> Any:
    """The CPU kernels' module, which compiles them on its first import, or None."""
    try:
        return importlib.import_module("model.backends.cpu.backend")
    except Exception as error:
        if not quiet:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            report.notice(f"The fast CPU path cannot load ({cause}). Using plain torch, slower.")
        return None


def make_backend(checkpoint: Checkpoint, plan: Plan) -> Backend:
    config = checkpoint.config
    if isinstance(config, ConvConfig):
        if plan.storage == torch.int8:
            report.notice("This kind of model has no int8 form; its weights take 16 bits.")
        dtype = torch.float16 if plan.storage == torch.int8 else plan.storage
        weights = {
            n: narrowed(w.read(), dtype).to(plan.device) for n, w in checkpoint.weights.items()
        }
        return RowByRow(LightConv(config, weights, plan.arithmetic), config.context, plan.max_rows)

    fast = plan.device.type == "cpu" and plan.arithmetic == torch.float32
    if not isinstance(config, GPTConfig):
        from model.backends.transformers import TransformersReader

        reader = TransformersReader(checkpoint, plan, _kernels() if fast else None)
        return RowByRow(reader, config.context, plan.max_rows)

    if fast:  # importing them takes as long as reading small weights does
        threading.Thread(target=_kernels, args=(True,), daemon=True).start()
    network = build_gpt(checkpoint, plan)
    if fast and (kernels := _kernels()):
        backend: Backend = kernels.Kernels(network, plan.max_rows)
        return backend
    return (Graphed if plan.device.type == "cuda" else Eager)(
        network, plan.arithmetic, plan.max_rows
    )
