"""Writing a checkpoint as a standard Hugging Face folder."""

import math
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file

from model import report
from model.checkpoints import gpt2
from model.checkpoints.record import Checkpoint, Weight
from model.errors import ModelError, file_faults
from model.loading.assemble import Name, Opened, open_model
from model.loading.building import narrowed
from model.loading.placement import TYPES
from model.networks.config import ConvConfig, GPTConfig
from model.tokenization.base import write_json
from model.tokenization.standard import name_padding_rows

FORMAT_VERSION = 1
SHARD_BYTES = 2 << 30


def convert(
    name: Name,
    output: Path,
    tokenizer: Name | None = None,
    num_attention_heads: int | None = None,
    precision: str = "auto",
) -> Checkpoint:
    """`output` appears whole or not at all: it is written under another name and then renamed."""
    if precision == "int8":
        raise ModelError("A standard folder cannot hold int8 weights. Use fp32, fp16 or bf16.")
    output = Path(os.path.abspath(output))
    with file_faults():
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise ModelError(
                f"{output} exists already, and is never overwritten. Give a new folder."
            )
        opened = open_model(name, tokenizer, num_attention_heads)
        settings, weights = _standard_form(opened.checkpoint)
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_name(f".{output.name}.partial")
        lock = FileLock(f"{partial}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ModelError(f"Another run is writing {output}. Wait for it.") from None
        try:
            shutil.rmtree(partial, ignore_errors=True)  # what a killed run left
            partial.mkdir()
            _write(opened, settings, weights, TYPES.get(precision), partial)
            if output.exists():
                output.rmdir()
            partial.rename(output)
        except SafetensorError as error:
            raise ModelError(f"Cannot write {output}: {error}. Check the free space.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)
    return opened.checkpoint


def _standard_form(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Weight]]:
    config = checkpoint.config
    if isinstance(config, ConvConfig) or (isinstance(config, GPTConfig) and config.sparsity):
        what = "lightconv_lm" if isinstance(config, ConvConfig) else "block-sparse attention"
        raise ModelError(
            f"transformers has no {what}, so this model has no Hugging Face form. "
            "Use it with `generate` or the server instead."
        )
    if not isinstance(config, GPTConfig):
        return config.settings, checkpoint.weights

    theirs = {ours: f"transformer.{name}" for name, ours in gpt2.names(config.layers).items()}
    weights = {}
    for name, weight in checkpoint.weights.items():
        part, _, kind = name.rpartition(".")
        flipped = ".layers." in part and len(weight.shape) == 2
        weights[f"{theirs.get(part, 'lm_head')}.{kind}"] = (
            weight.transposed() if flipped else weight
        )
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.inner,
        "activation_function": "gelu_new" if config.gelu == "tanh" else "gelu",
        "layer_norm_epsilon": config.eps,
        "tie_word_embeddings": "lm_head.weight" not in weights,
    }
    return settings, weights


def _write(
    opened: Opened,
    settings: dict[str, Any],
    weights: dict[str, Weight],
    dtype: torch.dtype | None,
    folder: Path,
) -> None:
    tokenizer = opened.tokenizer
    tokenizer.save(folder)
    name_padding_rows(folder / "tokenizer.json", opened.checkpoint.config.vocab)
    ends = list(tokenizer.end_ids)
    special = {
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }
    # By default, weights keep their type and transformers computes in float32, as we do.
    computed = str(dtype or torch.float32).removeprefix("torch.")
    ours = {"dtype": computed, "torch_dtype": computed, "solotron_format": FORMAT_VERSION}
    write_json(folder / "config.json", settings | special | ours)
    padding = sorted(set(range(tokenizer.size, opened.checkpoint.config.vocab)) - set(ends))
    write_json(folder / "generation_config.json", special | {"suppress_tokens": padding or None})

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
            tensors[name] = (
                narrowed(tensor, dtype) if dtype and tensor.is_floating_point() else tensor
            )
            report.progress("Writing weights", len(places), len(weights))
        save_file(tensors, folder / f"{file}.safetensors", metadata={"format": "pt"})
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
