"""Tensors that are still in their file. No file stays open between reads."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from mpu_compat.files import read_ahead
from mpu_compat.files.errors import CheckpointError
from mpu_compat.messages import Message

_READ_AT_ONCE = 16 << 20


def missing_part(name: object) -> CheckpointError:
    return CheckpointError(
        Message("A part of the checkpoint is missing: {}. Download or copy it too.", name)
    )


class Window(io.RawIOBase):
    """Part of a file. A read never asks for more than the part holds, whatever a header claims."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + (0, self.tell() if whence == 1 else 0, self._size)[whence]
        if at < 0:
            raise OSError("a position before the start of the file")
        self._at: int = min(at, self._size)
        self._file.seek(self._start + self._at)
        return self._at

    def _take(self, read: Any, size: int | None) -> bytes:
        left = self._size - self._at
        data: bytes = read(left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data

    def read(self, size: int | None = -1) -> bytes:
        return self._take(self._file.read, size)

    def readline(self, size: int | None = -1) -> bytes:
        return self._take(self._file.readline, size)

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer[: self._size - self._at])  # type: ignore[attr-defined]
        self._at += count
        return count


@dataclass(frozen=True)
class Region:
    """A byte range of a file. With `member`, the range is a zip and the region is that entry."""

    path: Path
    start: int
    size: int
    name: str  # for messages
    member: str | None = None

    @classmethod
    def whole(cls, path: Path) -> "Region":
        return cls(path, 0, path.stat().st_size, str(path))

    def part(self, start: int, size: int) -> "Region":
        if start < 0 or size < 0 or start + size > self.size:
            raise CheckpointError(
                Message(
                    "{} is cut short or damaged: it has {:,} bytes, and its contents go on "
                    "past that. Download or copy it again.",
                    self.name,
                    self.size,
                )
            )
        return replace(self, start=self.start + start, size=size)

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            window: Any = Window(file, self.start, self.size)
            if self.member is None:
                yield window
            else:
                with zipfile.ZipFile(window) as archive, archive.open(self.member) as entry:
                    yield entry


@dataclass
class Storage:
    dtype: torch.dtype
    count: int
    region: Region | None = None  # known only once the whole pickle has been read


def aligned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns an uninitialised, 64-byte-aligned tensor. numpy allocates it, to get huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    raw = np.empty(size + 64, dtype=np.uint8)
    skip = -raw.ctypes.data % 64
    return torch.from_numpy(raw[skip : skip + size]).view(dtype).view(shape)


def zero_pages(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> Tensor:
    """Returns zeros in an anonymous mmap. They bypass the heap, and take no RAM until written."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.zeros(shape, dtype=dtype)
    return torch.frombuffer(read_ahead.fresh_pages(size, huge), dtype=dtype).view(shape)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 48


@dataclass(frozen=True, eq=False)
class StoredTensor:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def __post_init__(self) -> None:
        if not (
            isinstance(self.storage, Storage)
            and len(self.shape) == len(self.stride) <= 16
            and all(map(is_count, (self.offset, *self.shape, *self.stride)))
            and self.offset + self._span() <= self.storage.count
        ):
            raise ValueError("a tensor lies outside its storage")

    @classmethod
    def filling(cls, storage: Storage, shape: tuple[int, ...]) -> "StoredTensor":
        """Returns a tensor that covers the whole storage in row-major order."""
        return cls(storage, 0, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.dtype

    def _span(self) -> int:
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride))

    def same_data(self, other: "StoredTensor") -> bool:
        return vars(self) == vars(other)

    def read(self) -> Tensor:
        region, span = self.storage.region, self._span()
        assert region is not None
        if math.prod(self.shape) > max(span, 1 << 16):
            raise CheckpointError(
                Message("{} has a tensor larger than the data behind it.", region.name)
            )
        return self._flat(region, span).as_strided(self.shape, self.stride, 0).contiguous()

    def _flat(self, region: Region, span: int) -> Tensor:
        skip, size = self.offset * self.dtype.itemsize, span * self.dtype.itemsize
        if not region.member and (early := read_ahead.take(region.path, region.start + skip, size)):
            return torch.frombuffer(early, dtype=self.dtype)
        flat = aligned_empty((span,), self.dtype)
        if span:
            buffer = flat.view(torch.uint8).numpy().data
            try:
                with region.open() as file:
                    file.seek(skip)
                    for at in range(0, size, _READ_AT_ONCE):
                        part = buffer[at : at + _READ_AT_ONCE]
                        if file.readinto(part) != len(part):
                            raise EOFError("it ends too early")
            except (EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
                raise CheckpointError(
                    Message("{} is damaged ({}). Download or copy it again.", region.name, error)
                ) from None
        return flat
