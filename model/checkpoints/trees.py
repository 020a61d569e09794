"""Folders to look through: on disk, or known only by a list of names."""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import Protocol

from mpu_compat.files.containers import holds_tensors
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ..errors import ModelError
from .options import read_text
from .record import some


class Tree(Protocol):
    def entries(self, folder: PurePath) -> tuple[list[str], list[str]]:
        """The names of its files, and of its folders."""

    def text(self, file: PurePath) -> str: ...

    def holds_tensors(self, file: PurePath) -> bool:
        """Judging by its first bytes, if they are at hand."""


class Disk:
    def entries(self, folder: PurePath) -> tuple[list[str], list[str]]:
        paths = sorted(Path(folder).iterdir())
        return [p.name for p in paths if p.is_file()], [p.name for p in paths if p.is_dir()]

    def text(self, file: PurePath) -> str:
        return read_text(Path(file)) if Path(file).stat().st_size else ""

    def holds_tensors(self, file: PurePath) -> bool:
        return holds_tensors(Region.whole(Path(file)))


class Listing:
    """Files known by name, under `root`. `fetch` puts one on disk."""

    def __init__(self, root: str, names: Iterable[str], fetch: Callable[[str], Path]) -> None:
        self.root, self.names, self.fetch = PurePosixPath(root), sorted(names), fetch
        self._folders: dict[PurePath, tuple[set[str], set[str]]] = {}
        for name in self.names:
            file = self.root / name
            for path in (file, *file.parents[:-1]):
                self._folders.setdefault(path.parent, (set(), set()))[path != file].add(path.name)

    def place(self, name: str) -> PurePath:
        """Of a file or folder that someone named."""
        if name not in self.names and self.root / name not in self._folders:
            there = some([*self.entries(self.root)[0], *self.entries(self.root)[1]], 10)
            raise ModelError(
                Message("{} has no {}. At its top it has {}.", self.root, name, there or "nothing")
            )
        return self.root / name

    def name_of(self, file: PurePath) -> str:
        return file.relative_to(self.root).as_posix()

    def entries(self, folder: PurePath) -> tuple[list[str], list[str]]:
        files, folders = self._folders.get(folder, ((), ()))
        return sorted(files), sorted(folders)

    def text(self, file: PurePath) -> str:
        return Disk().text(self.fetch(self.name_of(file)))

    def holds_tensors(self, file: PurePath) -> bool:
        return False
