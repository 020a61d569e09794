"""TensorFlow's checkpoints, without TensorFlow.

`PREFIX.index` is a sorted table in LevelDB's format, whose values are protobuf messages that say
where each tensor lies in the `PREFIX.data-*` files.
"""

import io
import math
from collections.abc import Iterator
from functools import cache

import torch

from mpu_compat.files.containers import Container, naming_damage
from mpu_compat.files.stored import Region, Storage, StoredTensor, missing_part

MAX_INDEX_BYTES = 4 << 20  # the largest GPT-2, with its optimizer, has 65 KB
MAX_NAME_BYTES = 1000
_FOOTER_BYTES, _MAGIC = 48, 0xDB4775248B80FB57.to_bytes(8, "little")
_TYPES = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}
_TYPES |= {3: torch.int32, 9: torch.int64, 10: torch.bool}
_SHARD_COUNT, _BIG_ENDIAN = 1, 2  # fields of the header
_TYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _SLICES = 1, 2, 3, 4, 5, 7  # of a tensor
_AXES, _LENGTH = 2, 1  # of a shape, and of one axis


def is_index(region: Region) -> bool:
    """Recognises an index by its file name, from which the data files' names are derived."""
    return region.name.endswith(".index")


def open_index(region: Region) -> Container:
    with naming_damage(region):
        if region.size > MAX_INDEX_BYTES:
            raise ValueError(f"it is past the limit of {MAX_INDEX_BYTES >> 20} MiB")
        with region.open() as file:
            entries = dict(_entries(file.read()))
        header = _Message(entries.pop(b""))
        if header.number(_BIG_ENDIAN):
            raise ValueError("big-endian files are not supported")

        @cache
        def shard(number: int) -> Region:
            ending = f".data-{number:05}-of-{header.number(_SHARD_COUNT):05}"
            path = region.path.with_name(region.path.name.removesuffix(".index") + ending)
            if not path.is_file():
                raise missing_part(path)
            return Region.whole(path)

        tensors = {}
        for name, value in entries.items():
            entry = _Message(value)
            if entry.parts(_SLICES):
                raise ValueError("variables that are saved in slices are not supported")
            if entry.number(_TYPE) in _TYPES:  # other types, such as strings, are not weights
                tensors[name.decode("utf-8")] = _tensor(entry, shard(entry.number(_SHARD)))
    return Container("TensorFlow", tensors, frozenset())


def _tensor(entry: "_Message", data: Region) -> StoredTensor:
    axes = [axis for shape in entry.parts(_SHAPE) for axis in shape.parts(_AXES)]
    shape, dtype = tuple(axis.number(_LENGTH) for axis in axes[:17]), _TYPES[entry.number(_TYPE)]
    if entry.number(_SIZE) != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor has the wrong size")
    region = data.part(entry.number(_OFFSET), entry.number(_SIZE))
    return StoredTensor.filling(Storage(dtype, math.prod(shape), region), shape)


def _entries(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not table.endswith(_MAGIC):
        raise ValueError("it does not end as an index does")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _, _, start, size = (_varint(footer) for _ in range(4))
    end = 0
    for _, place in _block(table, start, size):  # it lists the other blocks
        stream = io.BytesIO(place)
        start, size = _varint(stream), _varint(stream)
        if start < end:
            raise ValueError("its blocks overlap")
        end = start + size
        yield from _block(table, start, size)


def _block(table: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of a LevelDB block.

    A block holds records, restart points and their count. A compression byte and a checksum follow.
    """
    end = start + size
    if int.from_bytes(table[end + 1 : end + 5], "little") != checksum(table[start : end + 1]):
        raise ValueError("a checksum is wrong")
    if table[end]:
        raise ValueError("compressed blocks, from before TensorFlow 1.2, are not supported")
    records = size - 4 * (1 + int.from_bytes(table[end - 4 : end], "little"))
    stream, key = io.BytesIO(table[start:end]), b""
    while stream.tell() < records:
        shared, fresh, length = (_varint(stream) for _ in range(3))
        if shared + fresh > MAX_NAME_BYTES:
            raise ValueError(f"a name is past the limit of {MAX_NAME_BYTES} bytes")
        key = key[:shared] + _exactly(stream, fresh)
        yield key, _exactly(stream, length)


@cache
def _remainders() -> list[int]:
    remainders = list(range(256))
    for _ in range(8):
        remainders = [value >> 1 ^ (0x82F63B78 if value & 1 else 0) for value in remainders]
    return remainders


def checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as LevelDB stores it."""
    remainders, crc = _remainders(), 0xFFFFFFFF
    for byte in data:
        crc = remainders[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        [byte] = _exactly(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number does not end")


def _exactly(stream: io.BytesIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("a record ends too early")
    return data


class _Message:
    """A protobuf message, by field number. A field that is absent is zero."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._parts: dict[int, list[bytes]] = {}
        stream = io.BytesIO(data)
        while stream.tell() < len(data):
            field, wire_type = divmod(_varint(stream), 8)
            if wire_type == 0:
                self._numbers[field] = _varint(stream)
            elif wire_type == 2:
                self._parts.setdefault(field, []).append(_exactly(stream, _varint(stream)))
            else:
                _exactly(stream, {1: 8, 5: 4}[wire_type])

    def number(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def parts(self, field: int) -> list["_Message"]:
        return [_Message(part) for part in self._parts.get(field, [])]
