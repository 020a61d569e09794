"""Finding the model that an adapter was trained on."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError
from ..files import run_names
from ..files.scratch import as_packed
from . import hub, ollama_store
from .choosing import WEIGHT_FILES, NoWeights, main_file
from .locate import Source, resolve
from .options import text_of
from .trees import Disk

OWN_BASE = "base"  # where fine-tuning saves a base model that peft could not load as it was
OWN_BASE_NAME = re.compile(rf"{OWN_BASE}(-[0-9]+)?")  # a number is added if the name was taken
ANOTHER_BASE = Message(
    "This is not the base model that the adapter was trained on, so the text may be nonsense, or "
    "lack what an earlier fine-tune had learned. Give the right one as --base."
)


def find_base(adapter: Source, given: str | os.PathLike[str] | None, vocabulary: bool) -> Path:
    if given is not None:
        return resolve(given, weights=True, vocabulary=vocabulary, adapters=False)
    files = Disk().entries(adapter.folder)[0]
    if "config.json" in files and any(name in files for name in WEIGHT_FILES):
        return adapter.folder
    name = text_of(adapter.settings, "base_model_name_or_path")[:1000]
    # Fine-tuning saves such a base in the run's folder, which may have been moved since.
    if own := OWN_BASE_NAME.fullmatch(re.split(r"[/\\]", name)[-1]):
        for folder in adapter.nearby()[:2]:
            if run_names.is_a_run(folder) and (folder / own[0]).is_dir():
                return folder / own[0]
    if path := _on_disk(name, adapter):
        return path
    if name.startswith(ollama_store.PREFIX):
        return ollama_store.find(name)
    cause = (
        Message("{} is not there", name) if name else Message("is not named in adapter_config.json")
    )
    if reference := hub.parse_id(name):
        revision = text_of(adapter.settings, "revision")
        if re.fullmatch(r"\w[\w-]*([./][\w-]+)*", revision):
            reference = replace(reference, revision=revision)
        try:
            return hub.fetch(reference, True, vocabulary, adapters=False)
        except ModelError as error:
            cause = Message("{} could not be opened ({})", name, error)
    raise ModelError(
        Message(
            "{} is an adapter, and its base model {}. Give that model's path or hub id as --base.",
            adapter.folder,
            cause,
        )
    )


def _on_disk(name: str, adapter: Source) -> Path | None:
    """Returns the local path of the base model that an adapter names, if there is one.

    A relative path starts from the trainer's working directory, which is usually above the adapter.
    """
    name = name.replace("\\", "/")
    # On a UNC path, Windows would send credentials to the named host.
    if not name or name.startswith("//"):
        return None
    for start in (*adapter.nearby(), Path.cwd()):
        path = Path(os.path.normpath(start / os.path.expanduser(name)))
        with suppress(NoWeights, OSError, ValueError), report.held_back():
            if path.is_file() or main_file(Disk(), path, adapters=False):
                return path
    return None


def note(adapter: Source, base: Source) -> str:
    where = Message("the weights beside it") if base.place == adapter.folder else base.place
    return as_packed(Message("Merging the LoRA adapter in {} into {}.", adapter.folder, where))
