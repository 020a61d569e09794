"""Picks the checkpoint's main file in a folder, on disk, on the hub or in an archive."""

import re
from contextlib import suppress
from pathlib import PurePath

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError, Unsupported, some
from ..files.scratch import as_packed
from . import gguf_files
from .trees import Listing, Tree

TRACKERS = ("latest_checkpointed_iteration.txt", "latest")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DISTRIBUTED_INDEX = ".metadata"
RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d\d)(?:(?:_pp_rank)?_(\d{3}))?")
RANK_FILE = re.compile(r"mp_rank_(\d\d)()_model_states\.pt")
LAYER_FILE = re.compile(r"layer_([0-9]{2,5})(?:-model_(\d\d))?-model_states\.pt")
TRAINING_STATE = re.compile(  # optimizer state and other files that look like weight files
    r"(optimizer|optim|scheduler|scaler|rng_state|random_states|distrib_optim|training_args)"
    r"(_\d+)?\.\w+|.*optim_states\.pt|(bf16_)?zero_.*|(train|val)\.bin|meta\.pkl|common\.pt"
)
_PREFERRED = ("model_optim_rng.pt", "model_rng.pt", "model_weights.ckpt", "checkpoint_best.pt")
_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".nemo", ".index")
_ITERATION = re.compile(r"(?:iter_|global_step)?([0-9]{1,18})|release")
_TRAINER_STEP = re.compile(r"(?:checkpoint|ckpt|step|epoch)[-_]?([0-9]{1,18})")
_MAX_DEPTH, _MAX_SEARCHED = 8, 100


class NoWeights(ModelError):
    def __init__(self, folder: PurePath) -> None:
        super().__init__(
            Message(
                "There are no weights in {}. Give the folder that contains model_optim_rng.pt, "
                "model.safetensors, pytorch_model.bin or a GGUF file, or the checkpoint file "
                "itself.",
                folder,
            )
        )


class SeveralCheckpoints(ModelError):
    def __init__(self, folder: PurePath, names: list[str]) -> None:
        super().__init__(
            Message(
                "{} contains several checkpoints ({}). Give one, as in {}",
                folder,
                some(names, 40),
                folder / max(names),
            )
        )


def stands_for_folder(name: str) -> bool:
    """Whether naming this file means its folder, because it does not identify the weight files."""
    return name in (*TRACKERS, "checkpoint", "common.pt") or name.endswith(
        (".json", ".yaml", ".distcp")
    )


def main_file(tree: Tree, folder: PurePath, adapters: bool = True) -> PurePath:
    """Returns the main file of the checkpoint in or below `folder`. It determines the others.

    A GGUF file is taken only if there is nothing else, since it is usually a rounded copy.
    """
    try:
        return _main_file(tree, folder, adapters)
    except NoWeights:
        if not (models := _gguf_models(tree, folder)):
            raise
    if chosen := gguf_files.sensible_one(models):
        return chosen
    raise SeveralCheckpoints(folder, [model.relative_to(folder).as_posix() for model in models])


def _gguf_models(tree: Tree, top: PurePath) -> list[PurePath]:
    """Looks in the subfolders too, since repositories keep each split quantisation in one."""
    folders = [top, *(top / name for name in _visible(tree, top)[1][:_MAX_SEARCHED])]
    files: list[PurePath] = []
    for folder in folders:
        with suppress(OSError):
            files += [folder / name for name in _visible(tree, folder)[0]]
    return gguf_files.models_among(files)


def _main_file(tree: Tree, folder: PurePath, adapters: bool) -> PurePath:
    for _ in range(_MAX_DEPTH):
        files, folders = _visible(tree, folder)
        if name := _standard_file(folder, files, adapters):
            return folder / name
        inner = next(filter(RANK_FOLDER.fullmatch, folders), None)
        inner = inner or _iteration(tree, folder, files, folders)
        if not inner and (name := _loose_file(tree, folder, files)):
            return folder / name
        inner = inner or _trainer_step(tree, folder, folders)
        if not inner and "config.json" not in files:
            inner = _only_model_folder(tree, folder, folders)
            if inner and not _holds_weights(tree, folder / inner):  # such as a folder of logs
                with suppress(NoWeights):
                    return folder / _unusual_file(tree, folder, files)
        if not inner:
            return folder / _unusual_file(tree, folder, files)
        folder /= inner
    raise NoWeights(folder)


def main_file_at(listing: Listing, name: str, adapters: bool) -> PurePath:
    """Returns the main file, given `name`: that file, its folder or another of its parts."""
    place = listing.place(name)
    if name not in listing.names:
        return main_file(listing, place, adapters)
    return main_file(listing, place.parent, adapters) if stands_for_folder(place.name) else place


def _visible(tree: Tree, folder: PurePath) -> tuple[list[str], list[str]]:
    files, folders = tree.entries(folder)
    return (
        [name for name in files if name == DISTRIBUTED_INDEX or not name.startswith(".")],
        [name for name in folders if not name.startswith((".", "__"))],
    )


def _standard_file(folder: PurePath, files: list[str], adapters: bool) -> str | None:
    names = (*(ADAPTER_FILES if adapters else ()), *WEIGHT_FILES, *_PREFERRED)
    if name := next((name for name in names if name in files), None):
        return name
    if any(name.endswith(".distcp") for name in files):
        return DISTRIBUTED_INDEX
    if "common.pt" in files and "metadata.json" in files:
        return "metadata.json"  # of a distributed checkpoint in another format, or with no shards
    if any(re.fullmatch(r"(bf16_)?zero_.*_model_states\.pt", name) for name in files):
        raise Unsupported(
            Message(
                "DeepSpeed ZeRO stage 3, whose weights are in its optimizer's shards ({})", folder
            ),
            Message("Run the zero_to_fp32.py that was saved with it, and give what that writes."),
        )
    shards = [*filter(RANK_FILE.fullmatch, files), *filter(LAYER_FILE.fullmatch, files)]
    return shards[0] if shards else None


def is_weight_name(name: str) -> bool:
    return name.endswith((*_ENDINGS, ".distcp")) and not TRAINING_STATE.fullmatch(name)


def _loose_file(tree: Tree, folder: PurePath, files: list[str]) -> str | None:
    weights = [name for name in files if is_weight_name(name) and name not in ADAPTER_FILES]
    if len(weights) > 1 and all(name.endswith(".index") for name in weights):
        return _tensorflow_index(tree, folder, files, weights)
    if len(weights) > 1 and not any("-of-" in name for name in weights):
        raise SeveralCheckpoints(folder, weights)
    return next((name for name in weights if "-of-" in name or len(weights) == 1), None)


def _tensorflow_index(tree: Tree, folder: PurePath, files: list[str], indexes: list[str]) -> str:
    """Returns the index that the file `checkpoint` names, or else that of the latest step.

    That file often holds a path on another machine, so only the last component is used.
    """
    tracker = tree.text(folder / "checkpoint") if "checkpoint" in files else ""
    named = re.search(r'(?m)^model_checkpoint_path: *"(?:.*[/\\])?([^"]*)"', tracker)
    if named and f"{named[1]}.index" in indexes:
        return f"{named[1]}.index"
    steps = {int(m[1]): m[0] for n in indexes if (m := re.fullmatch(r".*-(\d{1,18})\.index", n))}
    if len(steps) < len(indexes):
        raise SeveralCheckpoints(folder, indexes)
    report.notice(Message("Using {}, the latest of {} saved steps.", steps[max(steps)], len(steps)))
    return steps[max(steps)]


def _iteration(tree: Tree, folder: PurePath, files: list[str], folders: list[str]) -> str | None:
    def number(name: str) -> float | None:
        found = _ITERATION.fullmatch(name)
        return None if found is None else int(found[1]) if found[1] else float("inf")

    saved = {n: name for name in folders if (n := number(name)) is not None}
    tracker = next((folder / name for name in TRACKERS if name in files), None)
    if tracker and (named := tree.text(tracker).strip()):
        wanted = saved.get(n) if (n := number(named.lower())) is not None else None
        if wanted is None and named not in folders:
            raise ModelError(
                Message(
                    "{} names the iteration {}, whose folder is missing. Copy it, or give "
                    "another iteration's folder (here: {}).",
                    tracker,
                    repr(named[:40]),
                    some(saved.values()) or "none",
                )
            )
        return wanted or named
    if len(saved) > 1:
        report.notice(Message("No tracker file names an iteration; using {}.", saved[max(saved)]))
    return saved[max(saved)] if saved else None


def _trainer_step(tree: Tree, folder: PurePath, folders: list[str]) -> str | None:
    saved = {int(m[1]): m[0] for name in folders if (m := _TRAINER_STEP.fullmatch(name))}
    steps = [saved[number] for number in sorted(saved, reverse=True)]
    # transformers writes this file last, so a checkpoint without it is incomplete.
    whole = [name for name in steps if "trainer_state.json" in tree.entries(folder / name)[0]]
    latest = next((name for name in whole or steps if _holds_weights(tree, folder / name)), None)
    if latest:
        but = "" if latest == steps[0] else Message(" that is complete ({} is not)", steps[0])
        report.notice(
            Message("Using {}, the latest checkpoint in {}{}.", latest, as_packed(str(folder)), but)
        )
    return latest


def _only_model_folder(tree: Tree, folder: PurePath, folders: list[str]) -> str | None:
    if len(folders) > 1:
        folders = [n for n in folders[:_MAX_SEARCHED] if _holds_weights(tree, folder / n)]
    if len(folders) == 2:
        bases = {_base_named_in(tree, folder / name) for name in folders}
        folders = [name for name in folders if name not in bases] or folders
    if len(folders) > 1:
        raise SeveralCheckpoints(folder, folders)
    return folders[0] if folders else None


def _base_named_in(tree: Tree, folder: PurePath) -> str | None:
    """Returns the folder name of the base model, or None if `folder` holds no adapter."""
    if "adapter_config.json" not in tree.entries(folder)[0]:
        return None
    pattern = r'"base_model_name_or_path": *"(?:[^"]*[/\\])?([^"/\\]+)[/\\]*"'
    found = re.search(pattern, tree.text(folder / "adapter_config.json"))
    return found[1] if found else None


def _holds_weights(tree: Tree, top: PurePath) -> bool:
    pending = [top]
    for folder in pending:
        with suppress(OSError):
            files, folders = _visible(tree, folder)
            if any(map(is_weight_name, files)):
                return True
            pending += [folder / name for name in folders[: max(0, _MAX_SEARCHED - len(pending))]]
    return False


def _unusual_file(tree: Tree, folder: PurePath, files: list[str]) -> str:
    """Returns the only weight file with an unusual extension, or else the only zip archive."""
    files = [name for name in files[:_MAX_SEARCHED] if not TRAINING_STATE.fullmatch(name)]
    found = [n for n in files if n not in ADAPTER_FILES and tree.holds_tensors(folder / n)]
    found = found or [name for name in files if name.lower().endswith(".zip")]
    if len(found) > 1:
        raise SeveralCheckpoints(folder, found)
    if not found:
        raise NoWeights(folder)
    return found[0]
