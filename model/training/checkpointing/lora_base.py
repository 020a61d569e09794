"""Decides whether a LoRA's result names its base model, or keeps a copy of it."""

import os

from ...checkpoints import hub, ollama_store
from ...checkpoints.choosing import WEIGHT_FILES
from ...checkpoints.locate import Source
from ...checkpoints.options import count
from ...files import run_names
from ...loading.assemble import Opened
from ..learners.learner import Learner
from ..learners.origin import Origin
from ..options import Options


def name_of(opened: Opened, options: Options) -> str | None:
    """Returns a name by which an adapter's base can be loaded later, or None if there is none."""
    # At a strength of 0, the model that was named is an adapter, and not these weights.
    given = (options.model or "") if options.adapter_strength else ""
    return (_name_of_gguf if opened.source.is_gguf else _name_for_peft)(opened, given)


def needs_a_copy(origin: Origin, learner: Learner, options: Options) -> bool:
    """A LoRA that is saved merged needs its base only to resume, so only one that may change."""
    if not origin.opened:
        return False
    if learner.writes_adapter:
        return not name_of(origin.opened, options)
    return options.method == "lora" and _is_a_run(origin.opened.source)


def _is_a_run(source: Source) -> bool:
    """Returns whether `source` is the output of a training run, and so may change on resuming."""
    parts = filter(None, (source, source.adapter))
    return any(run_names.is_a_run(f) for part in parts for f in part.nearby()[:2])


def _name_of_gguf(opened: Opened, given: str) -> str | None:
    """Returns a name by which we can load a GGUF base. A copy for peft would be far larger."""
    source = opened.source
    file = source.stages[0][0].path
    if source.adapter or source.archive or _is_a_run(source):
        return None
    if given.startswith(ollama_store.PREFIX):
        return given
    snapshot = next((folder for folder in file.parents if folder.parent.name == "snapshots"), None)
    reference = None if os.path.exists(given) else hub.parse_id(given)
    if snapshot and reference and not reference.revision:
        return f"{reference.repository}/{file.relative_to(snapshot).as_posix()}"
    return str(file)


def _name_for_peft(opened: Opened, given: str) -> str | None:
    """Returns a name by which peft can load the base model, or None if there is none.

    transformers must load exactly these weights from it, and they must not be liable to change.
    """
    source, checkpoint = opened.source, opened.checkpoint
    files = [name for name in WEIGHT_FILES if (source.folder / name).is_file()]
    if (
        not checkpoint.layout.startswith("Hugging Face")
        or "model_type" not in source.settings
        or not (files and source.stages[0][0].path.name.startswith(files[0].partition(".")[0]))
        or source.adapter
        or source.archive
        or count(source.settings, "n_head") not in (0, checkpoint.config.heads)
        or _is_a_run(source)
    ):
        return None
    stored = {name for file in opened.files[0] for name in file.value}
    wanted = checkpoint.standard_form(checkpoint)[1]
    if not all(name in stored or name.partition(".")[2] in stored for name in wanted):
        return None
    on_hub = not os.path.exists(given) and hub.parse_id(given) and given.count("/") < 2
    at_its_top = source.folder.parent.name == "snapshots"
    return given if on_hub and at_its_top and "@" not in given else str(source.folder)
