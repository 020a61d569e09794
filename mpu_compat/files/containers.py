"""The files that hold tensors: torch.save's two containers, and safetensors.

Opening one reads its index only, and checks that every tensor lies inside the file.
"""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from mpu_compat.files.errors import CheckpointError
from mpu_compat.files.safetensors_index import read_index
from mpu_compat.files.stored import Region, Storage, StoredTensor, is_count
from mpu_compat.files.unpickle import STORAGE_TYPES, Foreign, Unpickler
from mpu_compat.messages import Message

MAX_INDEX_BYTES = 256 << 20
MAX_COMPRESSION = 200  # weights barely compress; a zip bomb does, a thousandfold
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError),
    *(EOFError, OSError, struct.error, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class Container:
    kind: str
    value: Any  # plain data, with StoredTensor and Foreign in it
    imports: frozenset[str]


def impostor(head: bytes, name: object) -> str | None:
    """Returns a message if the first bytes show a failed download, such as an HTML page."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return Message("{} is empty. Download it again.", name)
    if text.startswith(b"version https://git-lfs"):
        return Message(
            "{} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.",
            name,
        )
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<body")):
        return Message(
            "{} is an HTML page, not the file itself. Download it again, in a browser.", name
        )
    return None


def _kind(head: bytes) -> str | None:
    if head.startswith(
        (b"PK\x03\x04", b"PK\x05\x06")
    ):  # a safetensors header's length can spell PK
        return "zip"
    if head.startswith(b"GGUF"):
        return None
    return "legacy" if _LEGACY_MAGIC in head[:32] else "safetensors" if head[8:9] == b"{" else None


def holds_tensors(region: Region) -> bool:
    """Returns whether `region` is a torch.save or safetensors file, without parsing its tensors."""
    with region.open() as file:
        head = file.read(32)
        if _kind(head) != "zip":
            return _kind(head) is not None and b"\0" in head
        with suppress(*_DAMAGE), zipfile.ZipFile(file) as archive:
            names = set(archive.namelist())
            tops = [name[:-8] for name in names if name.rpartition("/")[2] == "data.pkl"]
            return any(
                {f"{top}version", f"{top}.data/version", f"{top}data/0"} & names for top in tops
            )
    return False


@contextmanager
def naming_damage(region: Region) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except _DAMAGE as error:
        raise CheckpointError(
            Message(
                "{} is cut short or damaged ({}). Download or copy it again.",
                region.name,
                str(error)[:200],
            )
        ) from None


def open_container(region: Region) -> Container:
    with region.open() as file:
        head = file.read(512)
    if problem := impostor(head, region.name):
        raise CheckpointError(problem)
    if found := _kind(head):
        readers = {"zip": _open_zip, "legacy": _open_legacy, "safetensors": _open_safetensors}
        with naming_damage(region):
            return readers[found](region)
    kind = Message("{} is not a checkpoint.", region.name)
    if head.startswith(b"GGUF"):
        kind = Message("{} is a GGUF file, for llama.cpp.", region.name)
    raise CheckpointError(
        Message(
            "{} Give a file written by torch.save or safetensors; unpack an archive first.",
            kind,
        )
    )


class _Storages(dict[str, Storage]):
    def load(self, reference: Any) -> Any:
        if reference[0] != "storage":  # old files carry the source text of pickled modules
            return reference[1] if isinstance(reference[1], Foreign) else None
        _, kind, key, _, count, *view = reference
        if not isinstance(key, str) or not is_count(count) or any(view):
            raise ValueError("a storage is malformed")
        dtype = (
            torch.uint8 if kind.name.endswith("UntypedStorage") else STORAGE_TYPES.get(kind.name)
        )
        if dtype is None:
            raise ValueError(f"{kind.name} is not supported")
        return self.setdefault(key, Storage(dtype, count))


def _open_legacy(region: Region) -> Container:
    storages = _Storages()
    unpickler = Unpickler(storages.load)
    with region.part(0, min(region.size, MAX_INDEX_BYTES)).open() as file:
        _, _, system, value, keys = (unpickler.load(file) for _ in range(5))
        at = file.tell()
    if not system["little_endian"]:
        raise ValueError("big-endian files are not supported")
    if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(storages):
        raise ValueError("its list of storages does not match its tensors")
    with region.open() as file:
        for key in keys:
            storage = storages[key]
            storage.region = region.part(at + 8, storage.count * storage.dtype.itemsize)
            file.seek(at)
            if int.from_bytes(file.read(8), "little") != storage.count:
                raise ValueError("a storage has the wrong size")
            at += 8 + storage.region.size
    return Container("torch.save, before 1.6", value, frozenset(unpickler.imports))


def _open_zip(region: Region) -> Container:
    storages = _Storages()
    unpickler = Unpickler(storages.load)
    with region.open() as file, zipfile.ZipFile(file) as archive:
        entries = {entry.filename: entry for entry in archive.infolist()}
        top = next((n[:-8] for n in entries if n.rpartition("/")[2] == "data.pkl"), None)
        if top is None:
            raise CheckpointError(
                Message("{} is a zip archive of other files. Unpack it first.", region.name)
            )
        if sum(e.file_size for e in entries.values()) > MAX_COMPRESSION * region.size:
            raise ValueError(f"it claims to unpack to over {MAX_COMPRESSION} times its size")
        for entry in entries.values():
            if entry.flag_bits & 1 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise ValueError("it is encrypted, or compressed in a way that torch cannot read")

        def small(name: str) -> bytes:
            if entries[name].file_size > MAX_INDEX_BYTES:
                raise ValueError(f"its index is past the limit of {MAX_INDEX_BYTES >> 20} MiB")
            with archive.open(name) as member:
                return member.read(entries[name].file_size)

        if f"{top}byteorder" in entries and small(f"{top}byteorder") != b"little":
            raise ValueError("big-endian files are not supported")
        value = unpickler.load(io.BytesIO(small(f"{top}data.pkl")))
        for key, storage in storages.items():
            entry = entries[f"{top}data/{key}"]
            size = storage.count * storage.dtype.itemsize
            if entry.file_size < size:
                raise ValueError("a storage has the wrong size")
            if entry.compress_type:
                storage.region = replace(region, member=entry.filename)
                continue
            file.seek(entry.header_offset)
            signature, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
            if signature != b"PK\x03\x04":
                raise ValueError("an entry is not where the index says")
            storage.region = region.part(entry.header_offset + 30 + name_size + extra_size, size)
    return Container("torch.save, zip", value, frozenset(unpickler.imports))


def _open_safetensors(region: Region) -> Container:
    """Reads the index without the safetensors library.

    The library's mmap counts as memory in use, and locks the file on Windows.
    """
    with region.open() as file:
        header, start = read_index(file, MAX_INDEX_BYTES)
    tensors = {}
    for name, entry in header.items():
        dtype, shape = SAFETENSORS_TYPES[entry["dtype"]], tuple(entry["shape"])
        begin, end = entry["data_offsets"]
        if len(shape) > 16 or not all(map(is_count, (begin, end, *shape))):
            raise ValueError(f"{name} is malformed")
        if end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{name} has the wrong size")
        storage = Storage(dtype, math.prod(shape), region.part(start + begin, end - begin))
        tensors[name] = StoredTensor.filling(storage, shape)
    return Container("safetensors", tensors, frozenset())
