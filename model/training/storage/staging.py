"""The staging area, where saves are written and wait until they can be moved into place.

On Windows a file cannot be replaced, nor its folder renamed, while another program holds it open.
OneDrive and virus scanners do that, for minutes if the file is large. A save that waits is listed
in `waiting.json`, so that it outlasts the process.
"""

import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field

from ...files.whole_files import save_json

FORMAT = 1


class Result(BaseModel):
    step: int
    eval_loss: float | None  # None for the latest model, saved without an evaluation
    margin: float | None = None  # how far it could differ from the first evaluation by chance


class Save(BaseModel):
    """A complete staged save: the run's result, or else a folder to be renamed to `name`."""

    folder: str = Field(pattern=r"^[0-9a-f]+$")
    name: str = Field(pattern=r"^[a-z0-9-]+$")
    result: Result | None = None


class Waiting(BaseModel):
    """`waiting.json`."""

    format: int = FORMAT
    saves: list[Save] = []


class Staging:
    def __init__(self, hidden: Path) -> None:
        self.list_file, self._root = hidden / "waiting.json", hidden / "partial"
        self.saves: list[Save] = []  # the oldest first

    def path_of(self, save: Save) -> Path:
        return self._root / save.folder

    def _new_path(self) -> Path:
        """Returns a random new path. Names are not reused, as an old folder may be locked."""
        self._root.mkdir(exist_ok=True)
        return self._root / secrets.token_hex(4)

    def write(self, name: str, write: Callable[[Path], None], result: Result | None = None) -> None:
        """Stages a save by calling `write`, replacing any waiting save of the same kind."""
        (folder := self._new_path()).mkdir()
        try:
            write(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        others = [save for save in self.saves if _kind(save.name) != _kind(name)]
        self.saves = [*others, Save(folder=folder.name, name=name, result=result)]

    def discard(self, folder: Path) -> None:
        """Moves a folder away and then deletes it, so no partial checkpoint is left in place.

        If the deletion fails, `tidy` tries again.
        """
        folder.replace(gone := self._new_path())
        shutil.rmtree(gone)

    def tidy(self) -> None:
        """Records the waiting saves, and deletes everything else here that is not locked."""
        with suppress(OSError):  # if the list cannot be updated, the saves that it names must stay
            if self.saves:
                save_json(self.list_file, Waiting(saves=self.saves).model_dump())
            else:
                self.list_file.unlink(missing_ok=True)
            for entry in set(self._root.iterdir()) - set(map(self.path_of, self.saves)):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()
            self._root.rmdir()


def _kind(name: str) -> str:
    return name.partition("-")[0]
