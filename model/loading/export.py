"""Writing a checkpoint as a standard Hugging Face folder."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.own_form import FORMAT_VERSION
from ..checkpoints.record import Checkpoint, StandardForm, Tensors, Weight
from ..checkpoints.writing import write_safetensors
from ..errors import ModelError, reason_of
from ..files import whole_files
from ..files.faults import file_faults
from ..files.whole_files import write_json
from ..networks.formats import FORMATS, cast_if_safe
from ..tokenization.base import Tokenizer
from ..tokenization.standard import name_padding_rows
from .assemble import Name, Opened, open_model
from .side_files import keep_side_files

SHARD_BYTES = 2 << 30


def convert(
    name: Name,
    output: Path,
    tokenizer: Name | None = None,
    num_attention_heads: int | None = None,
    precision: str = "auto",
    base: Name | None = None,
    adapter_strength: float = 1,
) -> Checkpoint:
    """Converts a checkpoint to a Hugging Face folder. A failure leaves no partial `output`."""
    format = FORMATS.get(precision)  # None keeps the stored types
    if format and not format.dtype:
        raise ModelError(
            Message(
                "A standard folder cannot hold {} weights. Use fp32, fp16 or bf16, or write a "
                ".gguf file.",
                precision,
            )
        )
    output = Path(os.path.abspath(output))
    partial = (output if output.is_dir() else output.parent) / f".{output.name}.partial"
    with file_faults():
        _check_free(output, partial)
        opened = open_model(name, tokenizer, num_attention_heads, base, adapter_strength)
        form = opened.checkpoint.standard_form(opened.checkpoint)
        with _staging(partial, output):
            try:
                _write(opened, form, format.dtype if format else None, partial)
            except OSError as error:
                if error.filename:
                    raise
                raise ModelError(
                    Message("Cannot write {}: {}. Check the free space.", output, reason_of(error))
                ) from None
    return opened.checkpoint


def _check_free(output: Path, partial: Path) -> None:
    ours = {partial.name, f"{partial.name}.lock", "lost+found"}  # the last is on any new disk
    if os.path.lexists(output) and (not output.is_dir() or set(os.listdir(output)) - ours):
        raise ModelError(
            Message("{} already exists, and will not be overwritten. Give a new folder.", output)
        )


@contextmanager
def writing_alone(partial: Path, output: Path) -> Iterator[None]:
    """Locks `partial`, under which `output` is written, against other runs."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{partial}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ModelError(Message("Another run is writing {}. Wait for it.", output)) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


@contextmanager
def _staging(partial: Path, output: Path) -> Iterator[None]:
    """Creates the folder `partial`, and moves it to `output` if the block succeeds.

    An empty folder is filled and not replaced, since it may be a link or a mount point.
    """
    with writing_alone(partial, output):
        _check_free(output, partial)  # another run may have finished since
        with suppress(FileNotFoundError):
            shutil.rmtree(partial)  # left by a run that was killed
        partial.mkdir()
        try:
            yield
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        _deliver(partial, output)


def _deliver(partial: Path, output: Path) -> None:
    """Moves `partial` to `output`. If that fails, the finished files are kept in `partial`."""

    def move() -> None:
        if not output.is_dir():
            partial.rename(output)
            return
        for file in sorted(partial.iterdir(), key=lambda file: file.name.startswith("model")):
            file.rename(output / file.name)
        shutil.rmtree(partial, ignore_errors=True)

    try:
        whole_files.retry_while_held(move, whole_files.LAST_WAIT_SECONDS)
    except OSError as error:
        raise ModelError(
            Message(
                "The model is converted, but it cannot be moved into place ({}). OneDrive or "
                "a virus scanner may be holding one of its files. It is kept in {}: move the "
                "files from there to {}.",
                reason_of(error),
                partial,
                output,
            )
        ) from None


def _write(opened: Opened, form: StandardForm, dtype: torch.dtype | None, folder: Path) -> None:
    tokenizer, rows = opened.vocabulary.tokenizer, opened.checkpoint.config.vocab
    settings, weights = form
    write_tokenizer(tokenizer, rows, folder)
    if template := opened.vocabulary.chat_template():
        template.save(folder)
    keep_side_files(opened, folder)
    write_config(settings, tokenizer, dtype, folder)
    if settings["model_type"] == "qwen2" and not opened.checkpoint.text.model_type:
        report.notice(
            "AutoTokenizer splits text by Qwen's rules for any Qwen2 folder. Unless the tokenizer "
            "is Qwen's, load it with PreTrainedTokenizerFast."
        )
    _write_weights(weights, dtype, folder)


def _special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    ends = list(tokenizer.end_ids)
    return {
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }


def write_tokenizer(tokenizer: Tokenizer, rows: int, folder: Path) -> None:
    """Writes the tokenizer, and a `generation_config.json` with the end and padding ids."""
    tokenizer.save(folder)
    if (description := folder / "tokenizer.json").exists():
        name_padding_rows(description, rows)
    padding = sorted(set(range(tokenizer.size, rows)) - set(tokenizer.end_ids))
    generation = _special_ids(tokenizer) | {"suppress_tokens": padding or None}
    write_json(folder / "generation_config.json", generation)


def write_config(
    settings: dict[str, Any], tokenizer: Tokenizer, dtype: torch.dtype | None, folder: Path
) -> None:
    # By default, weights keep their type and transformers computes in float32, as we do.
    computed = str(dtype or torch.float32).removeprefix("torch.")
    ours = {"dtype": computed, "torch_dtype": computed, "solotron_format": FORMAT_VERSION}
    write_json(folder / "config.json", settings | _special_ids(tokenizer) | ours)


def _write_weights(weights: Tensors, dtype: torch.dtype | None, folder: Path) -> None:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, weight in weights.items():
        size = math.prod(weight.shape) * (dtype or weight.dtype).itemsize
        if shards[-1] and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        tensors = {}
        for name in names:
            tensor, places[name] = weights[name].read(), f"{file}.safetensors"
            if dtype and tensor.is_floating_point():
                tensor = cast_if_safe(tensor, dtype)
            tensors[name] = Weight.in_memory(tensor)
            report.progress(report.Stage.WRITING, len(places), len(weights))
        write_safetensors(folder / f"{file}.safetensors", tensors)
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
