"""The list of the files that a run has written. No other file in its folder is ever removed."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from ...files.whole_files import save_json

FORMAT = 1
_STEP = r"[^/\\:.][^/\\:]*"  # one path component, which cannot lead out of the folder
Name = Annotated[str, Field(pattern=f"^{_STEP}(/{_STEP})*$")]


class Listed(BaseModel):
    """`written.json`."""

    format: int = FORMAT
    files: list[Name]


class Written:
    """A file is listed before it is put in place, and stays listed until it is gone."""

    def __init__(self, folder: Path, list_file: Path, names: Iterable[str]) -> None:
        self._folder, self._list_file, self._names = folder, list_file, set(names)

    def __contains__(self, file: Path) -> bool:
        return self._name_of(file) in self._names

    def tops(self) -> list[Path]:
        """The listed files and folders at the top of the run's folder."""
        return [self._folder / top for top in sorted({n.partition("/")[0] for n in self._names})]

    def files_in(self, top: Path) -> set[Path]:
        return {self._folder / name for name in self._names if name.partition("/")[0] == top.name}

    def add(self, files: Iterable[Path]) -> None:
        self._save(self._names | set(map(self._name_of, files)))

    def forget(self, files: Iterable[Path]) -> None:
        self._save(self._names - set(map(self._name_of, files)))

    def _name_of(self, file: Path) -> str:
        return file.relative_to(self._folder).as_posix()

    def _save(self, names: set[str]) -> None:
        if names != self._names or not self._list_file.is_file():
            save_json(self._list_file, {"format": FORMAT, "files": sorted(names)})
            self._names = names


def files_below(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
