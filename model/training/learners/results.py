"""Writes a trained network in the format that its own family's tools load."""

from pathlib import Path
from typing import Any

import torch

from ...checkpoints import own_form
from ...checkpoints.families import family_of
from ...checkpoints.options import with_text_settings
from ...checkpoints.record import HEAD, Checkpoint, StandardForm, Weight
from ...checkpoints.writing import write_safetensors
from ...errors import ModelError
from ...files.whole_files import write_json
from ...loading.export import write_config
from ...networks.config import GPTConfig
from ..options import Options
from .learner import Base
from .lora import LoRA
from .origin import Origin

_IN_PEFT = "base_model.model."


def _source_form(checkpoint: Checkpoint) -> StandardForm | None:
    try:
        return checkpoint.standard_form(checkpoint)
    except ModelError:
        return None


def takes_adapter(checkpoint: Checkpoint) -> bool:
    """Returns whether a LoRA can be saved as a peft adapter. If not, it has to be merged."""
    return isinstance(checkpoint.config, GPTConfig) and _source_form(checkpoint) is not None


def write_model(folder: Path, origin: Origin, tuned: Checkpoint) -> None:
    if origin.fairseq:
        _save_with_torch(folder / "model.pt", origin.fairseq.holding(tuned.weights))
    elif isinstance(tuned.config, GPTConfig):
        source = _source_form(origin.checkpoint)
        settings, weights = _as_family(tuned, source) if source else own_form.form_of(tuned)
        write_config(settings, origin.tokenizer, None, folder)
        write_safetensors(folder / "model.safetensors", weights)
    else:
        names = {name: "head.weight" if name == HEAD else name for name in tuned.weights}
        tensors = {names[name]: weight.read() for name, weight in tuned.weights.items()}
        _save_with_torch(folder / "rwkv.pth", tensors)


def _as_family(tuned: Checkpoint, source: StandardForm) -> StandardForm:
    """Converts trained weights to the source's family and settings.

    The source's placeholder zero biases and its other networks, such as a vision tower, are kept.
    """
    assert isinstance(tuned.config, GPTConfig)
    family, tying = family_of(source[0]), {"tie_word_embeddings": HEAD not in tuned.weights}
    settings = with_text_settings(source[0], vocab_size=tuned.config.vocab, **tying) | tying
    untrained = {
        name: weight
        for name, weight in family.usually_named(source[1]).items()
        if name.endswith(".bias") or name.startswith(family.other_networks)
    }
    return settings, untrained | family.write_weights(tuned.weights, tuned.config)


def write_adapter(
    folder: Path,
    origin: Origin,
    tuned: Checkpoint,
    loras: dict[str, LoRA],
    options: Options,
    base: Base,
) -> None:
    """Writes the LoRAs as a peft adapter.

    Where a family splits one of our matrices, such as QKV, the parts share the same `lora_A`.
    """
    config = tuned.config
    assert isinstance(config, GPTConfig)
    family = family_of(origin.checkpoint.standard_form(origin.checkpoint)[0])
    weights, modules = {}, set()
    for name, lora in loras.items():
        ups = family.write_weights({f"{name}.weight": Weight.in_memory(lora.up)}, config)
        for theirs, up in ups.items():
            module = family.module_name(theirs).removesuffix(".weight")
            modules.add(module.rpartition(".")[2])
            weights[f"{module}.lora_A.weight"] = Weight.in_memory(lora.down)
            weights[f"{module}.lora_B.weight"] = up.transposed() if family.transposed else up
    if origin.has_special_rows:
        ends = {n: w for n, w in tuned.weights.items() if n.startswith(("word_embeddings", "head"))}
        for name, weight in family.write_weights(ends, config).items():
            weights[family.module_name(name)] = weight
    targets: list[str] | str = sorted(modules)
    if family.other_networks:  # their layers have the same short names
        targets = rf".*language_model.*\.({'|'.join(targets)})"
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "r": options.lora_rank,
        "lora_alpha": options.alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "fan_in_fan_out": family.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", settings)
    named = {_IN_PEFT + name: weight for name, weight in weights.items()}
    write_safetensors(folder / "adapter_model.safetensors", named, base.fingerprint)


def _save_with_torch(path: Path, value: Any) -> None:
    with path.open("wb") as file:  # torch's own writer cannot open every path on Windows
        torch.save(value, file)
