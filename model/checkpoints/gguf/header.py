"""Parses a GGUF file's header: its metadata, and where each tensor lies.

The `gguf` package's own reader takes seconds for a large vocabulary, and trusts the counts that a
file claims.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from mpu_compat.files.containers import MAX_INDEX_BYTES, impostor, naming_damage
from mpu_compat.files.stored import Region
from mpu_compat.messages import Message

from ...errors import ModelError, Unsupported
from ..options import Options

MAX_ENTRIES = 1 << 16  # metadata keys, and also tensors
MAX_ITEMS = 1 << 23  # in all the arrays together; the largest vocabularies have about 1.3 million
_MAX_DIMENSIONS = 4
_READ_AT_ONCE = 1 << 20
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    GGUFValueType.UINT8: "u1",
    GGUFValueType.INT8: "i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}
GIVE_ANOTHER_TYPE = Message("Give another quantisation of the model, such as Q4_K_M or Q8_0.")


@dataclass(frozen=True)
class FileTensor:
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: GGMLQuantizationType
    region: Region


@dataclass(frozen=True)
class Header:
    metadata: Options
    tensors: dict[str, FileTensor]


class _Cursor:
    """Reads values in turn. It raises ValueError at the end of the file, or past a limit."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self._buffer = file, size, bytearray()
        self._items_left = MAX_ITEMS
        self.at = 0

    def _read_up_to(self, end: int) -> None:
        if end > self._size:
            raise ValueError("its header goes on past the end of the file")
        if end > MAX_INDEX_BYTES:
            raise ValueError(f"its header is past the limit of {MAX_INDEX_BYTES >> 20} MiB")
        self._buffer += self._file.read(max(_READ_AT_ONCE, end - len(self._buffer)))

    def take(self, size: int) -> bytearray:
        start, self.at = self.at, self.at + size
        if self.at > len(self._buffer):
            self._read_up_to(self.at)
        return self._buffer[start : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self) -> Any:
        kind = GGUFValueType(self.number(4))
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            [number] = self._numbers(kind, 1)
            # The shortest decimal turns a float32 back into the 1e-05 that it was made from.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = GGUFValueType(self.number(4)), self.number(8)
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"its arrays are past the limit of {MAX_ITEMS:,} items")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return self._numbers(kind, count).tolist()

    def _numbers(self, kind: GGUFValueType, count: int) -> Any:
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)


def read_header(region: Region) -> Header:
    with region.open() as file:
        if problem := impostor(file.read(512), region.name):
            raise ModelError(problem)
        file.seek(0)
        with naming_damage(region):
            cursor = _Cursor(file, region.size)
            if cursor.take(4) != b"GGUF":
                raise ValueError("it does not begin as a GGUF file does")
            version = cursor.number(4)
        if version not in (2, 3):
            is_swapped = not version & 0xFFFF
            raise Unsupported(
                Message("big-endian GGUF") if is_swapped else Message("GGUF version {}", version)
            )
        with naming_damage(region):
            return _parse(cursor, region)


def _parse(cursor: _Cursor, region: Region) -> Header:
    tensor_count, key_count = cursor.number(8), cursor.number(8)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise ValueError(f"it is past the limit of {MAX_ENTRIES:,} tensors or keys")
    metadata = {cursor.text(): cursor.value() for _ in range(key_count)}
    entries = {cursor.text(): _entry(cursor) for _ in range(tensor_count)}
    if (len(metadata), len(entries)) != (key_count, tensor_count):
        raise ValueError("it has a key or a tensor twice")

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
        raise ValueError("its alignment is not a power of two")
    start, tensors = cursor.at + -cursor.at % alignment, {}
    for name, (shape, kind, offset) in entries.items():
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % block:
            raise ValueError(f"{name} is malformed")
        size = math.prod(shape) // block * block_bytes
        tensors[name] = FileTensor(shape, kind, region.part(start + offset, size))
    if sum(tensor.region.size for tensor in tensors.values()) > region.size:
        raise ValueError("its tensors overlap")
    return Header(metadata, tensors)


def _entry(cursor: _Cursor) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
    if (dimensions := cursor.number(4)) > _MAX_DIMENSIONS:
        raise ValueError("a tensor has too many dimensions")
    shape = tuple(cursor.number(8) for _ in range(dimensions))[::-1]
    if (kind := cursor.number(4)) not in GGML_QUANT_SIZES:
        raise Unsupported(Message("the GGUF tensor type {}", kind), GIVE_ANOTHER_TYPE)
    return shape, GGMLQuantizationType(kind), cursor.number(8)
