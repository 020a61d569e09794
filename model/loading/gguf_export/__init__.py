"""Writes a model as one GGUF file, a tensor at a time, with a Modelfile for Ollama beside it."""

import os
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType, GGUFWriter

from mpu_compat.messages import Message

from ... import report
from ...chat.format import ChatFormat
from ...checkpoints.gguf import blocks
from ...checkpoints.gguf.fitting import fit
from ...checkpoints.options import Options
from ...checkpoints.record import Checkpoint
from ...errors import ModelError, reason_of
from ...files import whole_files
from ...files.faults import file_faults
from ..assemble import Name, Opened, open_model
from ..export import writing_alone
from ..placement import second_rounding
from . import modelfile, tensors, vocabulary
from .tensors import Planned

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
    bytes: GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class Written:
    checkpoint: Checkpoint
    precision: str
    modelfile: Path
    command: str  # adds the model to Ollama


def convert(
    name: Name,
    output: Path,
    tokenizer: Name | None = None,
    num_attention_heads: int | None = None,
    precision: str = "auto",
    base: Name | None = None,
    adapter_strength: float = 1,
) -> Written:
    """A failure leaves no partial `output`."""
    output = Path(os.path.abspath(output))
    partial = output.with_name(f".{output.name}.partial")
    with file_faults():
        _check_free(output)
        opened = open_model(name, tokenizer, num_attention_heads, base, adapter_strength)
        if precision == "auto":
            precision = tensors.usual_precision(opened.checkpoint)
        metadata, planned, for_ollama = _prepare(opened, output, precision)
        with writing_alone(partial, output):
            _check_free(output)  # another run may have finished since
            try:
                _write(partial, metadata, planned)
            except BaseException:
                with suppress(OSError):
                    partial.unlink()
                raise
            saved = modelfile.save_beside(output, for_ollama)
            _deliver(partial, output)
    return Written(opened.checkpoint, precision, saved, modelfile.create_command(output, saved))


def _check_free(output: Path) -> None:
    if os.path.lexists(output):
        raise ModelError(
            Message("{} already exists, and will not be overwritten. Give a new name.", output)
        )


def _prepare(
    opened: Opened, output: Path, precision: str
) -> tuple[Options, dict[str, Planned], str]:
    """Returns the file's metadata and tensors, and the Modelfile. No matrix is held yet."""
    checkpoint, found = opened.checkpoint, opened.vocabulary
    fitted, chat = fit(checkpoint), None
    if template := found.chat_template():
        chat = ChatFormat(template, found.tokenizer)
    chosen = vocabulary.describe(found.tokenizer, chat, output.stem)
    if checkpoint.quantised_as and precision == "int4":
        report.notice(second_rounding(checkpoint))
    metadata = {
        "general.architecture": fitted.architecture.name,
        "general.file_type": int(tensors.TYPES[precision][1]),
        "general.quantization_version": GGML_QUANT_VERSION,
    }
    return (
        metadata | fitted.keys | chosen.described.metadata,
        tensors.plan(checkpoint, fitted, chosen.described, precision),
        modelfile.contents(output, fitted.config.context, chosen, chat),
    )


def _write(path: Path, metadata: Options, planned: dict[str, Planned]) -> None:
    sizes = {name: blocks.byte_size(one.weight.shape, one.type) for name, one in planned.items()}
    if (free := shutil.disk_usage(path.parent).free) < sum(sizes.values()):
        raise ModelError(
            Message(
                "The file needs {:.1f} GiB, and the disk of {} has {:.1f} GiB free. Make room, or "
                "give a smaller --precision.",
                sum(sizes.values()) / 2**30,
                path.parent,
                free / 2**30,
            )
        )
    with closing(GGUFWriter(path, metadata.pop("general.architecture"))) as writer:
        for key, value in metadata.items():
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
        for name, one in planned.items():
            writer.add_tensor_info(name, one.weight.shape, np.dtype("f4"), sizes[name], one.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, (name, one) in enumerate(planned.items(), 1):
            writer.write_tensor_data(_bytes_of(name, one))
            report.progress(report.Stage.WRITING, done, len(planned))


def _bytes_of(name: str, planned: Planned) -> Any:
    values = planned.weight.read()
    has_range = planned.type in (GGMLQuantizationType.F32, GGMLQuantizationType.BF16)
    if not has_range and max(-values.min(), values.max()) > torch.finfo(torch.float16).max:
        raise ModelError(
            Message("{} has values that are too large for fp16. Give --precision bf16.", name)
        )
    return blocks.encoded(values, planned.type, planned.importance).numpy()


def _deliver(partial: Path, output: Path) -> None:
    try:
        whole_files.retry_while_held(lambda: partial.rename(output), whole_files.LAST_WAIT_SECONDS)
    except OSError as error:
        raise ModelError(
            Message(
                "The model is converted, but it cannot be moved into place ({}). OneDrive or "
                "a virus scanner may be holding it. Rename {} to {}.",
                reason_of(error),
                partial,
                output.name,
            )
        ) from None
