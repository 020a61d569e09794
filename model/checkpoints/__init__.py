"""Opens checkpoints of every layout, detecting the layout from the files' contents."""

import os
from dataclasses import replace

from mpu_compat.files import tensorflow
from mpu_compat.files.containers import Container, open_container
from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError, Unsupported, some
from ..load_options import check_adapter_strength
from ..networks.config import TransformersConfig
from . import (
    adapters,
    bases,
    causal,
    distributed,
    fairseq,
    families,
    gpt2,
    identity,
    megatron,
    own_form,
    rearranged,
    rwkv,
    state,
)
from .choosing import ADAPTER_FILES
from .generation_settings import with_generation_settings
from .locate import Source, locate, resolve
from .nemo import with_nemo_parts
from .options import Options, as_options, find_options, read_json
from .record import Checkpoint, Tensors

Name = str | os.PathLike[str]


def find(
    name: Name, vocabulary: bool = True, base: Name | None = None, adapter_strength: float = 1
) -> Source:
    """Returns a checkpoint's files. For an adapter, returns its base's, with `adapter` set.

    At a strength of 0 it returns the base alone, so the adapter's added tokens are left out too.
    """
    check_adapter_strength(adapter_strength)
    source = locate(resolve(name, weights=True, vocabulary=vocabulary))
    if source.stages[0][0].path.name not in ADAPTER_FILES:
        if base is not None:
            report.notice(
                Message("{} is not a LoRA adapter, so --base is not used.", os.fspath(name))
            )
        if adapter_strength != 1:
            report.notice(
                Message(
                    "{} is not a LoRA adapter, so --adapter-strength is not used.", os.fspath(name)
                )
            )
        if (source.folder / "adapter_config.json").is_file() and not source.is_gguf:
            report.notice(
                "The adapter that adapter_config.json describes is not applied. For that, give "
                "the folder, with adapter_model.safetensors in it."
            )
        return with_nemo_parts(source)
    adapters.check_settings(source.settings)
    found = with_nemo_parts(locate(bases.find_base(source, base, vocabulary), adapters=False))
    if adapter_strength:
        found.adapter = replace(source, settings=adapters.scaled(source.settings, adapter_strength))
    if adapter_strength != 1:
        report.notice(Message("The adapter is applied at a strength of {:g}.", adapter_strength))
    if source.archive and found.folder.is_relative_to(source.archive[1]):
        found.archive, found.scratch = source.archive, found.scratch + source.scratch
    return found


def open_files(source: Source) -> list[list[Container]]:
    if source.is_gguf:
        from . import gguf

        return [[gguf.open_file(region) for region in source.stages[0]]]
    if source.is_distributed:
        return [[distributed.open_distributed(source)]]
    if tensorflow.is_index(source.stages[0][0]):
        return [[tensorflow.open_index(source.stages[0][0])]]
    return [[open_container(region) for region in stage] for stage in source.stages]


def interpret(source: Source, files: list[list[Container]]) -> Checkpoint:
    if source.is_gguf:
        from . import gguf

        checkpoint, settings = gguf.read([file.value for file in files[0]]), {}
    else:
        settings = state.module_settings(files[0][0].value)
        settings = settings if "model_type" in settings else source.settings | settings
        checkpoint = _read(source, files, settings)
    folders = [] if source.is_gguf else [source.folder]
    if source.adapter:
        checkpoint = adapted(checkpoint, source.adapter, bases.note(source.adapter, source))
        folders.insert(0, source.adapter.folder)
    return with_generation_settings(
        checkpoint, settings if "model_type" in settings else {}, folders
    )


def _read(source: Source, files: list[list[Container]], settings: Options) -> Checkpoint:
    roots = [as_options(file.value) for stage in files for file in stage]
    root, where = roots[0], source.stages[0][0].name
    if files[0][0].kind == "TensorFlow":
        described = [
            f / "hparams.json" for f in source.nearby()[:2] if (f / "hparams.json").exists()
        ]
        sizes = read_json(described[0]) if described else {}
        return gpt2.read("TensorFlow", {}, sizes, gpt2.from_tensorflow(state.tensors_in(root)))
    if len({i for other in roots if type(i := other.get("iteration")) is int}) > 1:
        raise ModelError(
            Message("The shards beside {} are of different iterations. Copy them again.", where)
        )
    stages = [[state.tensors_in(file.value) for file in stage] for stage in files]
    if source.split == "names":
        stages = [[{name: weight for part in stages[0] for name, weight in part.items()}]]
    tensors = stages[0][0]
    if settings.get("model_type") == own_form.MODEL_TYPE:
        return own_form.read(settings, tensors)
    if source.split == "layers" or megatron.wrote(tensors, "model_type" in settings, root):
        return megatron.read(source, root, stages)
    if not tensors:
        raise ModelError(
            Message("{} contains no model weights. Give the checkpoint's main file.", where)
        )
    if any(".lora_" in name for name in tensors):
        raise Unsupported("LoRA weights that are not in an adapter's folder", adapters.MERGE_IT)
    notes: list[str] = []
    tensors = state.without_wrapper(state.without_side_heads(tensors, notes))
    if not (checkpoint := _by_names(root, settings, tensors)):
        raise ModelError(
            Message(
                "{} contains a network that is not supported, with weights named {}. If it is a "
                "Hugging Face model, put its config.json beside it.",
                where,
                some(tensors),
            )
        )
    return replace(checkpoint, notes=notes + checkpoint.notes)


def _by_names(root: Options, settings: Options, tensors: Tensors) -> Checkpoint | None:
    if rwkv.recognises(tensors):
        return rwkv.read(tensors)
    if fairseq.recognises(tensors) and (
        "model_type" not in settings or "optimizer_history" in root
    ):
        return fairseq.read(root, tensors)
    if "model_type" in settings and (
        settings["model_type"] != "gpt2" or gpt2.unusual_setting(settings)
    ):
        settings = families.with_omitted_sizes(settings)
        checkpoint = causal.read(settings, tensors)
        return families.on_our_network(checkpoint, settings) or checkpoint
    if gpt2.recognises(tensors):
        keys = ("n_head", "num_attention_heads")
        stored = find_options(root.get("hyper_parameters", root), *keys)
        holder = "Lightning" if "pytorch-lightning_version" in root else "Hugging Face"
        return gpt2.read(
            holder, root, (find_options(settings, *keys) or settings) | stored, tensors
        )
    return None


def adapted(base: Checkpoint, adapter: Source, note: str) -> Checkpoint:
    """Returns `base` with a LoRA adapter merged in.

    An adapter uses transformers' weight names, so it is merged into the base's standard form, and
    the result is read as a new checkpoint.
    """
    if base.qkv_by_head:
        if not base.config.heads:
            raise ModelError(
                "The base does not store its heads. Convert it, and give that as --base."
            )
        base = base.with_heads(base.config.heads, base.heads_from)
    notes = [*base.notes, note]
    stored = state.tensors_in(open_container(adapter.stages[0][0]).value)
    form = base.standard_form(base)
    changes = state.without_side_heads(stored, notes, form[1])
    if not changes:
        raise ModelError("The adapter's file contains no weights. Give another of its checkpoints.")
    too_deep = adapters.covers_fewer_layers(form[1], adapter.settings, changes)
    if too_deep or identity.is_another_base(adapter.stages[0][0], form[1]):
        notes.append(bases.ANOTHER_BASE)
    if isinstance(base.config, TransformersConfig) or "text_config" in form[0]:
        form, changes = rearranged.as_stored(form, adapter.settings, changes)
    settings, weights = adapters.merged(form, adapter.settings, changes)
    checkpoint = _by_names({}, settings, weights)
    assert checkpoint
    checkpoint = replace(checkpoint, text=base.text, quantised_as=base.quantised_as)
    return replace(checkpoint, layout=f"{base.layout} with LoRA", notes=notes)
