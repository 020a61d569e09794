"""One interface for folders on disk and for the file listings of hub repositories and zips."""

from collections.abc import Callable, Iterable
from pathlib import Path, PurePath, PurePosixPath
from typing import Protocol

from mpu_compat.files.containers import holds_tensors
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ..errors import ModelError, some
from .options import read_text


class Tree(Protocol):
    def entries(self, folder: PurePath) -> tuple[list[str], list[str]]:
        """Returns the names of the folder's files, and those of its subfolders."""

    def text(self, file: PurePath) -> str: ...

    def holds_tensors(self, file: PurePath) -> bool:
        """Whether the file's first bytes show a weight file. False if they are not available."""


class Disk:
    def entries(self, folder: PurePath) -> tuple[list[str], list[str]]:
        paths = sorted(Path(folder).iterdir())
        return [p.name for p in paths if p.is_file()], [p.name for p in paths if p.is_dir()]

    def text(self, file: PurePath) -> str:
        return read_text(Path(file)) if Path(file).stat().st_size else ""

    def holds_tensors(self, file: PurePath) -> bool:
        return holds_tensors(Region.whole(Path(file)))


class Listing:
    """A list of file names under `root`. `fetch` puts a file on disk and returns its path."""

    def __init__(self, root: str, names: Iterable[str], fetch: Callable[[str], Path]) -> None:
        self.root, self.names, self.fetch = PurePosixPath(root), sorted(names), fetch
        self._folders: dict[PurePath, tuple[set[str], set[str]]] = {}
        for name in self.names:
            file = self.root / name
            for path in (file, *file.parents[:-1]):
                self._folders.setdefault(path.parent, (set(), set()))[path != file].add(path.name)

    def place(self, name: str) -> PurePath:
        """Returns the path of the named file or folder, or raises if the listing lacks it."""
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
