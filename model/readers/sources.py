"""A file to read, which is on disk, in a zip archive or gzipped, and the limits on archives."""

import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mpu_compat.messages import Message

from ..errors import ModelError, cause_of

MAX_WHOLE_BYTES = 512 << 20  # of a book, or of anything else that is read into memory whole
MAX_MEMBERS = 200_000
MAX_RATIO = 200  # of unpacked to packed bytes; text reaches about 10, and JSON about 40
_ANY_RATIO_BYTES = 64 << 20  # up to this size, any ratio is allowed
_DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # flags of a zip member


@dataclass(frozen=True)
class Source:
    name: str  # for messages; a member of an archive is "archive.zip/member"
    size: int  # in bytes, as stored or as its archive declares it
    opener: Callable[[], AbstractContextManager[Any]]
    path: Path | None = None  # of the file on disk that holds it
    is_packed: bool = True  # False if it is that file itself

    @classmethod
    def on_disk(cls, path: Path, name: str | None = None) -> "Source":
        return cls(name or path.name, path.stat().st_size, partial(path.open, "rb"), path, False)

    @classmethod
    def in_memory(cls, name: str, contents: bytes) -> "Source":
        return cls(name, len(contents), partial(io.BytesIO, contents))

    @property
    def ending(self) -> str:
        return PurePosixPath(self.name.lower().removesuffix(".gz")).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.opener() as file:
                yield file
        except _DAMAGE as error:
            raise damaged(self.name, cause_of(error)) from None

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def whole(self) -> bytes:
        contents = io.BytesIO()
        with self.open() as file:  # a gzipped file is larger than its `size`
            while max(self.size, contents.tell()) <= MAX_WHOLE_BYTES:
                if not contents.write(file.read(1 << 20)):
                    return contents.getvalue()
        limit = MAX_WHOLE_BYTES >> 20
        raise ModelError(Message("{} is over the limit of {} MiB. Split it.", self.name, limit))


def damaged(name: str, cause: str) -> ModelError:
    return ModelError(
        Message("{} is cut short or damaged ({}). Download or copy it again.", name, cause[:200])
    )


def cut_short(name: str) -> ModelError:
    return ModelError(Message("{} is cut short: its end is missing. Download it again.", name))


def _check_ratio(name: str, unpacked: int, packed: int) -> None:
    if unpacked > max(_ANY_RATIO_BYTES, MAX_RATIO * packed):
        raise ModelError(
            Message(
                "{} unpacks to over {} times its size. If you trust it, unpack it yourself.",
                name,
                MAX_RATIO,
            )
        )


def gunzipped(packed: Source) -> Source:
    class Limited(gzip.GzipFile):
        def read(self, size: int | None = -1) -> bytes:
            block = super().read(size)
            _check_ratio(packed.name, self.tell(), packed.size)
            return block

    @contextmanager
    def opener() -> Iterator[Any]:
        with packed.open() as file, Limited(fileobj=file) as unpacked:
            yield unpacked

    return Source(packed.name, packed.size, opener, packed.path)


def _member_name(member: zipfile.ZipInfo) -> str:
    """Names that are not marked as UTF-8 often are, and Russian Windows writes them in cp866."""
    name = member.filename
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeEncodeError):
            raw = name.encode("cp437")
            try:
                name = raw.decode("utf-8")
            except UnicodeDecodeError:
                name = raw.decode("cp866")
    return name.replace("\\", "/")


class Archives:
    """Opens zip archives. The latest few stay open, because listing a large one is slow."""

    def __init__(self) -> None:
        self._open: dict[Source, zipfile.ZipFile] = {}

    def members(self, archive: Source) -> dict[str, Source]:
        """Returns the files of an archive, by their names within it."""
        members = [member for member in self._zip(archive).infolist() if not member.is_dir()]
        if len(members) > MAX_MEMBERS:
            raise ModelError(
                Message("{} contains more than {:,} files. Unpack it.", archive.name, MAX_MEMBERS)
            )
        _check_ratio(archive.name, sum(member.file_size for member in members), archive.size)
        if any(member.flag_bits & _ENCRYPTED for member in members):
            raise ModelError(Message("{} has a password. Unpack it first.", archive.name))
        return {
            (name := _member_name(member)): Source(
                f"{archive.name}/{name}",
                member.file_size,
                partial(self._open_member, archive, member),
                archive.path,
            )
            for member in members
        }

    def _open_member(self, archive: Source, member: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return self._zip(archive).open(member)
        except NotImplementedError:
            raise ModelError(
                Message("{} is packed by an unusual method. Unpack it first.", archive.name)
            ) from None
        except (ValueError, OSError) as error:  # such as a seek to a damaged offset
            raise damaged(archive.name, cause_of(error)) from None

    def _zip(self, archive: Source) -> zipfile.ZipFile:
        if archive not in self._open:
            on_disk = None if archive.is_packed else archive.path
            file = on_disk or io.BytesIO(archive.whole())
            try:
                self._open[archive] = zipfile.ZipFile(file)
            except (*_DAMAGE, ValueError, NotImplementedError) as error:
                raise damaged(archive.name, cause_of(error)) from None
            if len(self._open) > 4:  # a member that is being read keeps its file open
                self._open.pop(next(iter(self._open))).close()
        return self._open[archive]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
