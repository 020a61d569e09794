"""Finds the files to read in folders and archives, and says why it leaves any out."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from mpu_compat.messages import Message

from ..errors import ModelError
from ..files import run_names
from ..files.paths import as_path
from . import datasets
from .encodings import NotText
from .formats import CHATS, DATA_SETS, HEAD_BYTES, TEXT_ENDINGS, Format, format_of, rough_text
from .sources import Archives, Source, gunzipped

MAX_NESTING = 3  # archives within archives
_LITTER = ("thumbs.db", "desktop.ini")
_ABOUT_THE_DATA = re.compile(r"(?i)(readme|licen[cs]e|citation|changelog|notice|dataset_infos?)\b")
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test"}
_BESIDE_TELEGRAM = "files photos video_files voice_messages stickers contacts lists css js images"
_NOT_READ = Message("not a text, a book, a data set or a chat")


@dataclass(frozen=True)
class Found:
    source: Source
    format: Format
    was_named: bool = False  # by the user, and not just found in a folder or an archive
    is_validation: bool = False  # a data set's own validation split


@dataclass
class Finder:
    archives: Archives
    trust_text_ending: bool = False
    output: Path | None = None  # what is being written, and so must not be read
    left_out: dict[str, list[str]] = field(default_factory=dict)  # file names, by the reason
    refusals: list[str] = field(default_factory=list)  # whole messages

    def find(self, names: Iterable[str | os.PathLike[str]]) -> list[Found]:
        found: dict[object, Found] = {}
        for path in map(as_path, names):
            if not path.exists():
                raise ModelError(Message("There is no file or folder {}. Check the path.", path))
            path = Path(os.path.abspath(path))
            for one in self._in_folder(path) if path.is_dir() else self.named(Source.on_disk(path)):
                source = one.source
                found.setdefault((source.path, source.is_packed and source.name), one)
        return list(found.values())

    def named(self, source: Source) -> list[Found]:
        """Returns what a file that the user named holds. Any fault in it is an error."""
        found = self._at_least_one(lambda: self._opened(source, depth=0), source.name)
        return found if found[1:] else [replace(found[0], was_named=True)]

    def _at_least_one(self, search: Callable[[], list[Found]], place: object) -> list[Found]:
        """If the search finds nothing, the error names what it has left out, and no earlier one."""
        refused = len(self.refusals)
        known = {reason: len(names) for reason, names in self.left_out.items()}
        if found := search():
            return found
        if self.refusals[refused:]:
            raise ModelError(self.refusals[-1])
        names = [name for why, names in self.left_out.items() for name in names[known.get(why) :]]
        raise ModelError(
            Message(
                "{} contains no texts, books, data sets or chats{}. To read a file of another "
                "kind as text, give the file itself.",
                place,
                f" ({', '.join(names[:3])})" if names else "",
            )
        )

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)

    def _opened(self, source: Source, depth: int) -> list[Found]:
        format = format_of(source, self.archives, self.trust_text_ending)
        if format not in (Format.ZIP, Format.GZIP):
            return [Found(source, format)]
        if depth == MAX_NESTING:
            raise ModelError(
                Message("{} is nested in too many archives. Unpack them.", source.name)
            )
        if format == Format.GZIP:
            return self._opened(gunzipped(source), depth + 1)
        members = self.archives.members(source)
        visible = [name for name in members if not any(map(_is_hidden, name.split("/")))]
        return self._chosen([members[n] for n in sorted(visible, key=_in_order)], depth + 1)

    def _in_folder(self, top: Path) -> list[Found]:
        sources = self._walk(top, top, set())
        return self._at_least_one(lambda: self._chosen(list(sources), depth=0), top)

    def _walk(self, top: Path, folder: Path, visited: set[Path]) -> Iterator[Source]:
        """Follows links to folders, but enters each folder once."""
        if folder == self.output or (real := folder.resolve()) in visited:
            return
        visited.add(real)
        names = sorted(os.listdir(folder), key=_in_order)
        if run_names.RECORD in names and {run_names.LOG, run_names.HIDDEN} & {*names}:
            self.leave_out(folder.name, Message("the folder of a training run"))
            return
        paths = [folder / name for name in names if not _is_hidden(name)]
        for path in paths:
            name = path.relative_to(top).as_posix()
            if path.is_file() and path != self.output:
                yield Source.on_disk(path, name)
            elif not path.exists():
                self.leave_out(name, Message("a broken link"))
        for path in filter(Path.is_dir, paths):
            yield from self._walk(top, path, visited)

    def _chosen(self, sources: list[Source], depth: int) -> list[Found]:
        found = []
        exports = {str(PurePosixPath(one.name).parent) for one in sources if self._is_export(one)}
        for source in sources:
            if not source.size:
                self.leave_out(source.name, Message("empty"))
            elif _is_attachment(source, exports):
                self.leave_out(source.name, Message("an attachment of a chat"))
            else:
                found += self._readable(source, depth)
        return self._by_split(found) if any(one.format in DATA_SETS for one in found) else found

    def _is_export(self, source: Source) -> bool:
        """Returns whether it is the main file of a chat export, which may have attachments."""
        name = PurePosixPath(source.name).name
        if name in ("result.json", "messages.html"):
            return format_of(source, self.archives) in CHATS
        return name in ("export_results.html", "_chat.txt")

    def _readable(self, source: Source, depth: int) -> list[Found]:
        try:
            found = self._opened(source, depth)
        except NotText:
            self.leave_out(source.name, _NOT_READ)
            return []
        except ModelError as error:
            self.refusals.append(str(error))
            return []
        if len(found) == 1 and not _is_wanted(found[0]):
            self.leave_out(source.name, _NOT_READ)
            return []
        return found

    def _by_split(self, found: list[Found]) -> list[Found]:
        """Leaves out a data set's README and its test split, and marks its validation split."""
        splits = [_split_of(one) for one in found]
        kept = []
        for one, split in zip(found, splits):
            if _ABOUT_THE_DATA.match(PurePosixPath(one.source.name).name):
                self.leave_out(one.source.name, Message("a description of the data set"))
            elif split == "test" and "train" in splits:
                self.leave_out(one.source.name, Message("the test split"))
            else:
                is_validation = split == "validation" and "train" in splits
                kept.append(replace(one, is_validation=one.is_validation or is_validation))
        return kept


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "__pycache__")) or name.lower() in _LITTER


def _in_order(name: str) -> list[tuple[str, int]]:
    """Sorts "messages2" after "messages" and before "messages10"."""
    stem, ending = os.path.splitext(name)
    pieces = re.findall(r"(\D*)(\d{0,18})", stem)
    return [*((text, int(number or -1)) for text, number in pieces), (ending, 0)]


def _is_attachment(source: Source, exports: set[str]) -> bool:
    path = PurePosixPath(source.name)
    if path.name == "export_results.html":
        return True
    beside = _BESIDE_TELEGRAM.split()
    if any(folder.name in beside and str(folder.parent) in exports for folder in path.parents):
        return True
    in_chats = path.parent.name == "files" and path.parent.parent.name.startswith("chat_")
    of_whatsapp = str(path.parent) in exports and re.match(r"\d{8}-", path.name)
    return bool(exports and in_chats) or bool(of_whatsapp)


def _is_wanted(found: Found) -> bool:
    """A folder may also hold code, pictures and settings, which nobody means to train on."""
    if found.format == Format.JSON and found.source.ending == ".json":
        return datasets.looks_like_json_rows(rough_text(found.source.head(HEAD_BYTES)), True)
    if found.format == Format.TEXT:
        return found.source.ending in TEXT_ENDINGS
    return found.format != Format.TOKEN_IDS


def _split_of(found: Found) -> str | None:
    """Reads the split from names such as data/train-00000.parquet and validation/0000.parquet."""
    if found.format in DATA_SETS:
        for part in reversed(PurePosixPath(found.source.name.lower()).parts):
            for split, words in _SPLITS.items():
                if re.search(rf"(?<![a-z])({words})(?![a-z])", part):
                    return split
    return None
