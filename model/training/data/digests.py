"""Checksums of a run's data, which show whether a resumed run is given the same files."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...files import run_names
from ...files.paths import as_path
from ..options import Options
from .selection import Selection

_READ_BY_1F76F71 = (".txt", ".text", ".md", "", ".jsonl", ".ndjson", ".csv", ".tsv")


def _digest(files: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def of_selection(selection: Selection) -> str:
    return _digest(dict.fromkeys(one.source.path for one in selection.files if one.source.path))


def matches(
    digest: str, options: Options, output: Path, check_stop: Callable[[], None] = lambda: None
) -> bool:
    """Returns whether the options name the files that a run with this digest began with."""
    if _as_1f76f71_took_it(options, output) == digest:
        return True
    with Selection(options, output, check_stop) as selection:
        return of_selection(selection) == digest


def _as_1f76f71_took_it(options: Options, output: Path) -> str:
    """That release chose a folder's files by their endings, so its runs have other checksums."""

    def files(names: Iterable[str]) -> dict[Path, None]:
        tops = (Path(os.path.abspath(as_path(name))) for name in names)
        return dict.fromkeys(file for top in tops for file in _files_in(top, output))

    measuring, training = files(options.eval_data), files(options.data)
    return _digest(
        [*([file for file in training if file not in measuring] or training), *measuring]
    )


def _files_in(top: Path, output: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for root, folders, names in os.walk(top):
        if Path(root) == output or run_names.RECORD in names:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        for name in sorted(names):
            if not name.startswith((".", "~$")) and Path(name).suffix.lower() in _READ_BY_1F76F71:
                yield Path(root, name)
