"""Finds the files of one checkpoint, given a path or a hub id.

Names are used only to find files. A file's format is detected from its contents.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mpu_compat.files.stored import Region, missing_part
from mpu_compat.messages import Message

from ..errors import ModelError
from ..files.paths import as_path, unquoted
from ..files.scratch import Scratch
from . import gguf_files, hub, ollama_store, parts, zips
from .choosing import (
    ADAPTER_FILES,
    DISTRIBUTED_INDEX,
    LAYER_FILE,
    RANK_FILE,
    RANK_FOLDER,
    main_file,
    stands_for_folder,
)
from .options import Options, read_json
from .trees import Disk

_FOLDERS_ABOVE = 4


@dataclass
class Source:
    folder: Path  # where the search for configs and a tokenizer begins
    stages: list[list[Region]]  # by pipeline stage or layer, then tensor rank
    # How the weights are split across the files. "layers" means DeepSpeed's layer files, which
    # follow one file with the settings.
    split: Literal["ranks", "names", "layers"] = "ranks"
    settings: Options = field(default_factory=dict)  # config.json, or NeMo's YAML
    bundled: Path | None = None  # the tokenizer's folder, if it is not beside the weights
    members: dict[str, Region] | None = None  # the files beside the first, if they are in a tar
    scratch: list[Scratch] = field(default_factory=list)  # kept while files may be read
    archive: tuple[Path, Path] | None = None  # a zip, and the folder that it is unpacked to
    given: Path | None = None  # the folder that the user pointed at, or into
    adapter: "Source | None" = None  # to be merged into these weights
    is_gguf: bool = False  # then the files that lie beside it are no part of the model

    @property
    def is_distributed(self) -> bool:
        return re.split(r"[/\\]", self.stages[0][0].name)[-1] in (
            DISTRIBUTED_INDEX,
            "metadata.json",
        )

    @property
    def place(self) -> Path:
        """The path that opens this checkpoint again. A GGUF file's folder may hold other models."""
        return self.stages[0][0].path if self.is_gguf else self.folder

    def nearby(self) -> list[Path]:
        """Returns this folder and its parents, nearest first, continuing in a zip's own folder."""
        folders = [self.folder, *self.folder.parents]
        if self.archive:
            file, top = self.archive
            folders = [*folders[: folders.index(top) + 1], *file.parents]
        return folders[: 1 + _FOLDERS_ABOVE]

    def includes(self, folder: Path) -> bool:
        """Whether `folder` lies within the path that the user gave, or is the bundled one."""
        return folder == self.bundled or folder.is_relative_to(self.given or self.folder)

    def beside(self, name: str) -> Region | None:
        if self.members is not None:
            return self.members.get(name)
        return Region.whole(self.folder / name) if (self.folder / name).is_file() else None


def resolve(
    text: str | os.PathLike[str], weights: bool, vocabulary: bool, adapters: bool = True
) -> Path:
    """Returns an existing local path, downloading first if `text` names a hub repository."""
    path = as_path(text)
    for local in (path, f"{path}.index"):  # TensorFlow names a checkpoint without the extension
        if os.path.exists(local):
            # Symlinks are not resolved, since the hub cache is made of them.
            return Path(os.path.abspath(local))
    if weights and zips.around(path):
        return Path(os.path.abspath(path))
    if isinstance(text, str) and unquoted(text).startswith(ollama_store.PREFIX):
        return ollama_store.find(unquoted(text))
    if isinstance(text, str) and (reference := hub.parse(unquoted(text).replace(os.sep, "/"))):
        return hub.fetch(reference, weights, vocabulary, adapters)
    raise ModelError(Message("There is no file or folder {}. Check the path.", path))


def locate(path: Path, adapters: bool = True) -> Source:
    """Finds the files of the checkpoint at `path`. Without `adapters`, adapters are ignored."""
    archive = None if path.exists() else zips.around(path)
    file = archive or _main_file(path, adapters)
    if zips.is_zip(file):
        scratch, inside = Scratch(), path.relative_to(file).as_posix() if archive else "."
        top = scratch.path / file.name
        source = _gather(_main_file(zips.unpack(file, inside, top, adapters), adapters))
        source.scratch, source.archive, source.given = [scratch], (file, top), top
    else:
        source = _gather(file)
        source.given = path if path.is_dir() else path.parent
    return source


def _main_file(path: Path, adapters: bool) -> Path:
    if path.is_file():
        if stands_for_folder(path.name):
            path = path.parent
        elif found := re.fullmatch(r"(.+)\.(meta|data-\d+-of-\d+)", path.name):  # TensorFlow's
            path = existing(path.with_name(f"{found[1]}.index"))
    file = path if path.is_file() else Path(main_file(Disk(), path, adapters))
    if file.name == DISTRIBUTED_INDEX and not file.is_file():
        raise missing_part(Message("{}, a hidden file that copying often leaves behind", file))
    return file


def _gather(file: Path) -> Source:
    folder = file.parent
    if gguf_files.has_gguf_ending(file.name) or gguf_files.is_gguf(file):
        files = [existing(folder / name) for name in gguf_files.parts_of(file.name)]
        is_gguf = any(map(gguf_files.is_gguf, files))  # if not, opening them says what they are
        return Source(folder, [list(map(Region.whole, files))], "names", is_gguf=is_gguf)
    if index := parts.index_of(file.name):
        file = existing(file.with_name(index))
    config = folder / ("adapter_config.json" if file.name in ADAPTER_FILES else "config.json")
    settings = read_json(config) if config.is_file() else {}
    if file.name.endswith(".index.json"):
        shards = [Region.whole(existing(folder / name)) for name in parts.shard_names(file)]
        return Source(folder, [shards], "names", settings)
    if RANK_FOLDER.fullmatch(folder.name):
        folders = [p for p in folder.parent.iterdir() if RANK_FOLDER.fullmatch(p.name)]
        ranks = {p.name: Region.whole(existing(p / file.name)) for p in folders if p.is_dir()}
        return Source(folder, arrange(ranks), settings=settings)
    if RANK_FILE.fullmatch(file.name) or LAYER_FILE.fullmatch(file.name):
        if layers := _layer_files(folder):
            about = Region.whole(existing(folder / "mp_rank_00_model_states.pt"))
            return Source(folder, [[about], *layers], "layers", settings)
        ranks = {p.name: Region.whole(p) for p in folder.iterdir() if RANK_FILE.fullmatch(p.name)}
        return Source(folder, arrange(ranks), settings=settings)
    return Source(folder, [[Region.whole(file)]], settings=settings)


def _layer_files(folder: Path) -> list[list[Region]]:
    found = [m for path in folder.iterdir() if (m := LAYER_FILE.fullmatch(path.name))]
    ranks = 1 + max((int(match[2] or 0) for match in found), default=0)
    layers = []
    for _, name in sorted({int(match[1]): match[0] for match in found}.items()):
        names = (re.sub(r"-model_\d\d", f"-model_{rank:02}", name) for rank in range(ranks))
        layers.append([Region.whole(existing(folder / name)) for name in names])
    return layers


def arrange(shards: dict[str, Region]) -> list[list[Region]]:
    """Returns the shards by pipeline stage, then tensor rank. Raises if there is a gap."""
    places = {}
    for name, region in shards.items():
        found = RANK_FOLDER.fullmatch(name) or RANK_FILE.fullmatch(name)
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

    pattern = r"([mt]p_rank_|-model_)\d\d(?:((?:_pp_rank)?_)\d{3})?(?!.*[mt]p_rank_\d)"
    name = re.sub(pattern, renumber, present.name)
    if name == present.name:
        name = Message("rank {} of stage {}, to go with {}", rank, stage, name)
    return ModelError(
        Message(
            "A shard is missing: {}. The checkpoint was saved in several parts; copy all of "
            "them, keeping their names and folders.",
            name,
        )
    )


def existing(path: Path) -> Path:
    if not path.is_file():
        raise missing_part(path)
    return path
