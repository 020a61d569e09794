"""Merges PEFT's LoRA adapters into the base model. Each weight is merged when it is read."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

import regex
import torch
from torch import Tensor

from mpu_compat.messages import Message

from ..errors import ModelError, Unsupported, some
from .options import Options, as_options, number, shown, text_settings, with_text_settings
from .record import StandardForm, Tensors, Weight

MERGE_IT = Message(
    "Merge it into its base with peft's merge_and_unload(), and give the saved model."
)
_HEADS = ("lm_head", "embed_out", "head")
_HEAD = re.compile(rf"(language_model\.)?({'|'.join(_HEADS)})\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(wte|embed_tokens|embed_in|word_embeddings|embeddings)\.weight")
_STORED_TRANSPOSED = ("gpt2", "openai-gpt", "imagegpt")  # their layers are Conv1D: [in, out]
# Other initialisations, such as PiSSA, change the base weights.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
_VARIANT = re.compile(r"use_.*|.*_config|alora_.*|layer_replication")
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "loftq_config", "runtime_config")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.token_adapter)?\."
    r"(?:(?P<part>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector"
    r"|trainable_tokens_delta|modules_to_save|original_module|base_layer)(?:\.default)?\.?)?"
    r"(?P<kind>weight|bias|)"
)


@dataclass(frozen=True)
class _Module:
    """The adapter's weights for one module, under keys like `lora_A.weight` or just `weight`."""

    name: str
    parts: Tensors
    saved_whole: bool  # it is in `modules_to_save`: a trained copy, which is never tied

    def replacement(self, kind: str, trained: bool) -> Weight | None:
        plain = [kind] if trained == self.saved_whole else []
        keys = ["modules_to_save"] if trained else ["original_module", "base_layer"]
        found = map(self.parts.get, [*(f"{key}.{kind}" for key in keys), *plain])
        return next(filter(None, found), None)


def check_settings(config: Options) -> None:
    if not config:
        raise ModelError("The adapter lacks its adapter_config.json. Put that beside it.")
    if config.get("peft_type", "LORA") != "LORA":
        raise Unsupported(
            Message("a PEFT adapter of the type {}", shown(config["peft_type"])), MERGE_IT
        )
    if (start := config.get("init_lora_weights")) not in _PLAIN_INITS:
        raise Unsupported(
            Message(
                "a LoRA that began by changing its base (init_lora_weights is {})", shown(start)
            ),
            MERGE_IT,
        )
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and key not in _HARMLESS:
            raise Unsupported(Message("the LoRA variant {}", key[:60]), MERGE_IT)


def scaled(config: Options, strength: float) -> Options:
    """Returns an adapter's settings with the scale of every LoRA multiplied by `strength`."""
    if strength == 1:
        return config
    patterns = as_options(config.get("alpha_pattern"))
    return config | {
        "lora_alpha": strength * number(config, "lora_alpha", default=8),
        "alpha_pattern": {key: strength * number(patterns, key, default=8) for key in patterns},
    }


def merged(base: StandardForm, config: Options, adapter: Tensors) -> StandardForm:
    """Returns the base with the adapter merged in.

    The result matches what peft computes with the adapter loaded but unmerged, so an adapter that
    changes only the embedding or only the head unties the two.
    """
    settings, weights = dict(base[0]), dict(base[1])
    rows = text_settings(settings).get("vocab_size")
    vocab_sized = [n for n, w in weights.items() if len(w.shape) == 2 and w.shape[0] == rows]
    others = (name for name in vocab_sized if not _HEAD.fullmatch(name))
    embedding = next(filter(_EMBEDDING.fullmatch, weights), None) or next(others, "")
    head = next(filter(_HEAD.fullmatch, weights), "")
    tied = (text_settings(settings) | settings).get("tie_word_embeddings", not head) and embedding
    if tied:
        weights.pop(head, None)
    head = head or "lm_head.weight"
    modules = {_target(m.name, weights, head): m for m in _modules(config, adapter)}

    def replace_weights(trained: bool) -> None:
        for path, module in modules.items():
            for kind in ("weight", "bias"):
                if weight := module.replacement(kind, trained):
                    name = f"{path}.{kind}"
                    weights[embedding if tied and name == head and not trained else name] = weight

    replace_weights(trained=False)  # such as an embedding that was resized for added tokens
    for path, module in modules.items():
        if "trainable_tokens_delta" in module.parts and f"{path}.weight" in weights:
            weights[f"{path}.weight"] = _with_rows(weights[f"{path}.weight"], module, config)
    if tied:
        weights[head] = weights[embedding]
    replace_weights(trained=True)
    for path, module in modules.items():
        if any(key.startswith("lora_") for key in module.parts):
            transposed = settings["model_type"] in _STORED_TRANSPOSED and f"{path}.weight" != head
            _add_lora(weights, path, module, config, transposed)

    resizable = (embedding, head, head.replace(".weight", ".bias"))
    for name, weight in weights.items():
        if name in base[1] and name not in resizable and weight.shape != base[1][name].shape:
            misfit(name)
    if tied and weights[head] is weights[embedding]:
        del weights[head]
    if embedding:
        settings = with_text_settings(settings, tie_word_embeddings=head not in weights)
        settings["tie_word_embeddings"] = head not in weights
        if weights[embedding].shape[:1] != base[1][embedding].shape[:1]:
            settings = with_text_settings(settings, vocab_size=weights[embedding].shape[0])
    return settings, weights


def module_of(key: str) -> str:
    """Returns the name of the module that an adapter's weight belongs to, or "" if unknown."""
    found = _KEY.fullmatch(key)
    return found["module"] if found else ""


def covers_fewer_layers(base: Tensors, config: Options, adapter: Tensors) -> bool:
    """Whether the base has a layer after the adapter's last that `target_modules` also matches."""
    targets = config.get("target_modules")
    chosen = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    if chosen or not isinstance(targets, list) or re.search(r"\d\.", str(targets)):
        return False
    adapted = {module_of(key) for key in adapter if ".lora_A." in key}
    numbered = filter(None, (re.fullmatch(r"(.*?\.)(\d{1,9})(\..+)", name) for name in adapted))
    layers = [(int(found[2]), found) for found in numbered]
    last = max((number for number, _ in layers), default=0)
    following = [f".{found[1]}{last + 1}{found[3]}.weight" for n, found in layers if n == last]
    return any(name.endswith(f".{own}") for name in following for own in base)


def _modules(config: Options, adapter: Tensors) -> list[_Module]:
    parts: dict[str, Tensors] = defaultdict(dict)
    for name, weight in adapter.items():
        if not (found := _KEY.fullmatch(name)):
            raise Unsupported(
                Message("an adapter weight of an unknown kind ({})", name[:120]), MERGE_IT
            )
        parts[found["module"]][".".join(filter(None, found.group("part", "kind")))] = weight
    listed = config.get("modules_to_save")
    whole = tuple(str(name)[:200] for name in listed) if isinstance(listed, list) else ()
    return [_Module(name, own, name.endswith(whole)) for name, own in parts.items()]


def _target(module: str, weights: Tensors, head: str) -> str:
    """Returns the base's name for a module. Either name may lack a prefix such as `model.`."""
    if module in _HEADS:
        return head.removesuffix(".weight")
    name = f".{module}.weight"
    if name[1:] in weights:
        return module
    found = [own for own in weights if name.endswith(f".{own}") or own.endswith(name)]
    if len(found) != 1:
        misfit(module)
    return found[0].removesuffix(".weight")


def misfit(name: str) -> NoReturn:
    raise ModelError(
        Message(
            "The adapter's {} does not fit its base model. Give the model that it was trained "
            "on, using --base.",
            name[:120],
        )
    )


def _with_rows(embedding: Weight, module: _Module, config: Options) -> Weight:
    """Returns the embedding with the rows in `trainable_token_indices` replaced by trained ones."""
    listed, rows = config.get("trainable_token_indices"), module.parts["trainable_tokens_delta"]
    by_module = (ids for key, ids in as_options(listed).items() if module.name.endswith(key))
    ids = listed if isinstance(listed, list) else next(by_module, None)
    if (
        not isinstance(ids, list)
        or not all(type(i) is int and 0 <= i < embedding.shape[0] for i in ids)
        or rows.shape != (len(ids), *embedding.shape[1:])
    ):
        misfit(module.name)
    return embedding.computed(
        lambda all: all.index_copy_(0, torch.tensor(ids), rows.read().float())
    )


def _add_lora(
    weights: Tensors, path: str, module: _Module, config: Options, transposed: bool
) -> None:
    parts, name = module.parts, f"{path}.weight"
    embedding = "lora_embedding_A" in parts
    keys = (
        ("lora_embedding_A", "lora_embedding_B")
        if embedding
        else ("lora_A.weight", "lora_B.weight")
    )
    if missing := [f"{module.name}.{key}" for key in keys if key not in parts]:
        raise ModelError(Message("The adapter lacks {}. Give a complete one.", some(missing)))
    down, up = (parts[key] for key in keys)  # [rank, in] and [out, rank]
    magnitudes = parts.get("lora_magnitude_vector") or parts.get("lora_magnitude_vector.weight")
    if bool(magnitudes) != bool(config.get("use_dora")):
        raise ModelError(
            Message("use_dora and the weights of {} disagree. Fix the config.", module.name)
        )
    flipped = transposed or embedding
    base = (
        weights[name].transposed() if flipped and len(weights[name].shape) == 2 else weights[name]
    )
    rank = down.shape[0] if down.shape else 0
    if (
        len(base.shape) != 2
        or not rank
        or (down.shape, up.shape) != ((rank, base.shape[1]), (base.shape[0], rank))
        or (magnitudes and magnitudes.shape != base.shape[:1])
    ):
        misfit(module.name)
    scale = scale_of(config, module.name, rank)

    def merge(matrix: Tensor) -> Tensor:
        matrix.addmm_(up.read().float(), down.read().float(), alpha=scale)
        if magnitudes:  # DoRA rescales each output's weights to a learned magnitude
            matrix *= (magnitudes.read().float() / matrix.norm(dim=1))[:, None]
        return matrix

    weights[name] = base.computed(merge).transposed() if flipped else base.computed(merge)
    if shift := parts.get("lora_B.bias"):
        bias = weights.get(f"{path}.bias")
        if bias is None or bias.shape != shift.shape or magnitudes:
            raise Unsupported(
                Message("lora_bias on {}, which has no bias to take it", module.name),
                Message("Run it with peft."),
            )
        weights[f"{path}.bias"] = bias.computed(lambda own: own + scale * shift.read().float())


def scale_of(config: Options, module: str, rank: int) -> float:
    return _alpha(config, module) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _alpha(config: Options, module: str) -> float:
    patterns = as_options(config.get("alpha_pattern"))
    try:
        for pattern in patterns:
            if regex.fullmatch(rf"(.*\.)?({pattern[:1000]})", module, timeout=1):
                return number(patterns, pattern, default=8)
    except (regex.error, TimeoutError, RecursionError):
        raise ModelError("alpha_pattern in adapter_config.json is malformed. Fix it.") from None
    return number(config, "lora_alpha", default=8)
