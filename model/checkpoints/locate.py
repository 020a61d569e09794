"""From whatever the user pointed at to the files of one checkpoint. Names only find files here;
what a file is gets decided from its contents."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from mpu_compat.files.stored import Region

from .. import report
from ..errors import ModelError
from ..paths import as_path
from . import hub
from .options import Options, read_json, read_text
from .record import some

TRACKERS = ("latest_checkpointed_iteration.txt", "latest")
_RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d\d)(?:(?:_pp_rank)?_(\d{3}))?")
_RANK_FILE = re.compile(r"mp_rank_(\d\d)()_model_states\.pt")
_ITERATION = re.compile(r"(?:iter_|global_step)?([0-9]{1,18})|release")
_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".nemo")
_PREFERRED = ("model_optim_rng.pt", "model_rng.pt", "model_weights.ckpt", "checkpoint_best.pt")


@dataclass
class Source:
    folder: Path  # where the search for configs and a tokenizer begins
    stages: list[list[Region]]  # by pipeline stage, then tensor rank
    split_by_name: bool = False  # one stage whose files each hold other weights, not slices
    settings: Options = field(default_factory=dict)  # config.json, or NeMo's YAML
    bundled: Path | None = None  # tokenizer files unpacked from an archive

    def nearby(self) -> list[Path]:
        """This folder and those above it, nearest first."""
        return [self.folder, *self.folder.parents[:4]]


def resolve(text: str | os.PathLike[str], weights: bool, vocabulary: bool) -> Path:
    """An existing local path, downloading first if `text` names a hub repository."""
    path = as_path(text)
    if os.path.exists(path):
        return Path(os.path.abspath(path))  # not resolved: the hub's cache is made of links
    if isinstance(text, str) and text[0] != "." and hub.is_repository_name(path.as_posix()):
        return hub.fetch(path.as_posix(), weights, vocabulary)
    raise ModelError(f"There is no file or folder {path}. Check the path.")


def locate(path: Path) -> Source:
    if path.is_file() and (path.name in TRACKERS or path.suffix in (".json", ".yaml")):
        path = path.parent
    file = path if path.is_file() else _main_file(path)
    if part := re.fullmatch(r"(.*)-\d+-of-\d+(\.\w+)", file.name):
        index = file.with_name(f"{part[1]}{part[2]}.index.json")
        file = _existing(index)
    config = file.with_name("config.json")
    settings = read_json(config) if config.is_file() else {}
    if file.name.endswith(".index.json"):
        parts = [Region.whole(_existing(file.with_name(n))) for n in hub.shard_names(file)]
        return Source(file.parent, [parts], True, settings)

    if _RANK_FOLDER.fullmatch(file.parent.name):
        folders = [p for p in file.parent.parent.iterdir() if _RANK_FOLDER.fullmatch(p.name)]
        shards = {p.name: Region.whole(_existing(p / file.name)) for p in folders if p.is_dir()}
    elif _RANK_FILE.fullmatch(file.name):
        shards = {
            p.name: Region.whole(p) for p in file.parent.iterdir() if _RANK_FILE.fullmatch(p.name)
        }
    else:
        return Source(file.parent, [[Region.whole(file)]], False, settings)
    return Source(file.parent, arrange(shards), False, settings)


def is_rank_folder(name: str) -> bool:
    return _RANK_FOLDER.fullmatch(name) is not None


def arrange(shards: dict[str, Region]) -> list[list[Region]]:
    """Order shards by the stage and rank in their names."""
    places = {}
    for name, region in shards.items():
        found = _RANK_FOLDER.fullmatch(name) or _RANK_FILE.fullmatch(name)
        assert found
        places[int(found[2] or 0), int(found[1])] = region
    stages, ranks = (1 + max(numbers) for numbers in zip(*places))
    for stage in range(stages):
        for rank in range(ranks):
            if (stage, rank) not in places:
                raise missing_shard(next(iter(shards.values())), rank, stage)
    return [[places[stage, rank] for rank in range(ranks)] for stage in range(stages)]


def missing_shard(present: Region, rank: int, stage: int) -> ModelError:
    def renumber(found: re.Match[str]) -> str:
        return f"{found[1]}{rank:02}" + (f"{found[2]}{stage:03}" if found[2] else "")

    pattern = r"([mt]p_rank_)\d\d(?:((?:_pp_rank)?_)\d{3})?(?!.*[mt]p_rank_\d)"
    name = re.sub(pattern, renumber, present.name)
    if name == present.name:
        name = f"rank {rank} of stage {stage}, to go with {name}"
    return ModelError(
        f"A shard is missing: {name}. The checkpoint was saved in several parts; "
        "copy all of them, keeping their names and folders."
    )


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ModelError(f"A part of the checkpoint is missing: {path}. Download or copy it too.")
    return path


def _main_file(top: Path) -> Path:
    folder = top
    for _ in range(6):
        entries = sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__")))
        files = {p.name: p for p in entries if p.is_file()}
        folders = [p for p in entries if p.is_dir()]
        if name := next((n for n in (*hub.WEIGHT_FILES, *_PREFERRED) if n in files), None):
            return files[name]
        if shard := next((p for n, p in files.items() if _RANK_FILE.fullmatch(n)), None):
            return shard
        inner = next((p for p in folders if is_rank_folder(p.name)), None)
        inner = inner or _iteration(files, folders)
        if inner is None:
            weights = [n for n in files if n.endswith(_ENDINGS) and n != "training_args.bin"]
            if len(weights) == 1 or any("-of-" in name for name in weights):
                return files[weights[0]]
            if weights:
                raise ModelError(f"{folder} holds several checkpoints ({some(weights)}). Give one.")
            if len(folders) != 1 or "config.json" in files:
                break
            inner = folders[0]
        folder = inner
    raise ModelError(
        f"There are no weights in {folder}. Give the folder that holds model_optim_rng.pt, "
        "model.safetensors or pytorch_model.bin, or the checkpoint file itself."
    )


def _iteration(files: dict[str, Path], folders: list[Path]) -> Path | None:
    def number(name: str) -> float | None:
        found = _ITERATION.fullmatch(name)
        return None if found is None else int(found[1]) if found[1] else float("inf")

    saved = {n: p for p in folders if (n := number(p.name)) is not None}
    tracker = next((files[name] for name in TRACKERS if name in files), None)
    if tracker and tracker.stat().st_size:
        named = read_text(tracker).strip()
        wanted = saved.get(n) if (n := number(named.lower())) is not None else None
        wanted = wanted or next((p for p in folders if p.name == named), None)
        if wanted is None:
            here = some(p.name for p in saved.values()) or "none"
            raise ModelError(
                f"{tracker} names the iteration {named[:40]!r}, whose folder is missing. "
                f"Copy it, or give another iteration's folder (here: {here})."
            )
        return wanted
    if len(saved) > 1:
        report.notice(f"No tracker file names an iteration; using {saved[max(saved)].name}.")
    return saved[max(saved)] if saved else None
