"""torch's distributed checkpoints, which Megatron Core calls `torch_dist`.

`.metadata` is a pickle that says where each chunk of each tensor lies in the `.distcp` files.
Every chunk is a whole `torch.save` file of its own, and is opened only when it is read.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mpu_compat.files.containers import (
    MAX_INDEX_BYTES,
    Container,
    holds_tensors,
    naming_damage,
    open_container,
)
from mpu_compat.files.stored import Region, StoredTensor, aligned_empty, is_count, missing_part
from mpu_compat.files.unpickle import Unpickler
from mpu_compat.messages import Message

from ..errors import Unsupported
from .choosing import DISTRIBUTED_INDEX
from .locate import Source
from .options import Options, as_options
from .record import Tensors, Weight

MAX_CHUNKS = 200_000
_NOT_WEIGHTS = re.compile(r"(^|\.)optimizer\.|rng_state|rerun_state|_extra_state")
_ALL_LAYERS = re.compile(r"(.*decoder\.layers\.)(\D.*)")  # stacked on the first axis
_RESAVE = Message("Load it in its trainer and save it again in the torch_dist or the torch format.")


@dataclass(frozen=True)
class _Chunk:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    region: Region
    layer: int | None = None  # selects one layer of a chunk that stacks several

    def read(self, dtype: torch.dtype) -> Tensor:
        with naming_damage(self.region):
            stored = open_container(self.region).value if holds_tensors(self.region) else None
            if not isinstance(stored, StoredTensor) or stored.dtype != dtype:
                raise ValueError("a chunk is not what the index says")
            if self.layer is not None and stored.shape[1:] == self.sizes:
                offset = stored.offset + self.layer * stored.stride[0]
                stored = StoredTensor(stored.storage, offset, self.sizes, stored.stride[1:])
            return stored.read().view(self.sizes)


def open_distributed(source: Source) -> Container:
    """Opens a distributed checkpoint as one container, with the weights under the key `model`."""
    index = source.stages[0][0]
    if not index.name.endswith(DISTRIBUTED_INDEX):
        with index.open() as file:
            if b"zarr" in file.read(1000):
                raise Unsupported("Megatron's zarr format", _RESAVE)
        raise missing_part(
            Message("{} and the .distcp files, beside {}", DISTRIBUTED_INDEX, index.name)
        )
    unpickler = Unpickler()
    with naming_damage(index):
        with index.part(0, min(index.size, MAX_INDEX_BYTES)).open() as file:
            metadata = unpickler.load(file).state
        entries = metadata["state_dict_metadata"]
        if any(re.match(r"args($|\.)", name) for name in entries):
            raise Unsupported("Megatron's torch_dcp or fsdp_dtensor format", _RESAVE)
        places = _Places(source, metadata["storage_data"])
        weights: Tensors = {}
        for name, entry in entries.items():
            if entry.name.endswith("TensorStorageMetadata") and not _NOT_WEIGHTS.search(name):
                weights |= _weights(name, entry.state, places)
        # Releases before 0.19 keep the settings in a file, and later ones in an entry.
        common = source.beside("common.pt") or places.common_state()
    root: Options = {}
    if common:
        file = open_container(common)
        root = as_options(
            file.value[0] if isinstance(file.value, list) and file.value else file.value
        )
        unpickler.imports |= file.imports
    return Container("torch_dist", root | {"model": weights}, frozenset(unpickler.imports))


class _Places:
    """Maps each chunk to its byte range. Files that hold only optimizer state may be absent."""

    def __init__(self, source: Source, storage: dict[Any, Any]) -> None:
        self._source, self._files = source, dict[str, Region]()
        self._claimed, self._count = Counter[str](), 0
        self._places = {
            (key.state["fqn"], _counts(key.state.get("offset") or ())): place.state
            for key, place in storage.items()
            if isinstance(key.state["fqn"], str)
        }

    def common_state(self) -> Region | None:
        names = (name for name, _ in self._places if name.startswith("common_state/"))
        return self.region(name, ()) if (name := next(names, None)) else None

    def region(self, name: str, offsets: tuple[int, ...]) -> Region:
        place = self._places[name, offsets]
        file, start, size = place["relative_path"], *_counts([place["offset"], place["length"]])
        if place.get("transform_descriptors"):
            raise Unsupported("compressed chunks", _RESAVE)
        if not re.fullmatch(r"[\w.-]{1,200}", file):
            raise ValueError("it names a file outside its folder")
        if file not in self._files:
            if (found := self._source.beside(file)) is None:
                raise missing_part(Message("{}, beside {}", file, self._source.stages[0][0].name))
            self._files[file] = found
        region = self._files[file].part(start, size)
        self._claimed[file] += size
        if self._claimed[file] > self._files[file].size:
            raise ValueError("its chunks overlap")
        self.count(1)
        return region

    def count(self, chunks: int) -> None:
        self._count += chunks
        if self._count > MAX_CHUNKS:
            raise ValueError(f"it is past the limit of {MAX_CHUNKS:,} chunks")


def _counts(values: Any) -> tuple[int, ...]:
    if len(values) > 16 or not all(map(is_count, values)):
        raise ValueError("a size or an offset is malformed")
    return tuple(values)


def _weights(name: str, entry: Options, places: _Places) -> Tensors:
    properties = entry["properties"].state
    kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype = vars(torch).get(kind.name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor's type is unknown")
    shape, chunks = _counts(entry["size"]), []
    for stored in entry["chunks"]:
        offsets, sizes = _counts(stored.state["offsets"]), _counts(stored.state["sizes"])
        if 0 not in sizes:
            chunks.append(_Chunk(offsets, sizes, places.region(name, offsets)))
            if math.prod(sizes) * dtype.itemsize > chunks[-1].region.size:
                raise ValueError("a chunk is larger than the data behind it")
    _check_cover(name, shape, chunks)
    if not (stacked := _ALL_LAYERS.fullmatch(name)):
        return {name: _assembled(shape, dtype, chunks)}
    places.count(sum(chunk.sizes[0] - 1 for chunk in chunks))
    layers = defaultdict(list)
    for chunk in chunks:
        for own in range(chunk.sizes[0]):
            part = replace(chunk, offsets=chunk.offsets[1:], sizes=chunk.sizes[1:], layer=own)
            layers[chunk.offsets[0] + own].append(part)
    return {
        f"{stacked[1]}{layer}.{stacked[2]}": _assembled(shape[1:], dtype, parts)
        for layer, parts in layers.items()
    }


def _check_cover(name: str, shape: tuple[int, ...], chunks: list[_Chunk]) -> None:
    """Raises unless the chunks tile the whole tensor as a grid, with no gaps or overlaps."""
    cells = 1
    for axis, length in enumerate(shape):
        spans = sorted({(c.offsets[axis], c.offsets[axis] + c.sizes[axis]) for c in chunks})
        if any(end != start for (_, end), (start, _) in pairwise([(0, 0), *spans, (length, 0)])):
            cells = -1
            break
        cells *= len(spans)
    axes = {len(part) for chunk in chunks for part in (chunk.offsets, chunk.sizes)}
    if not cells == len(chunks) == len({chunk.offsets for chunk in chunks}) or axes != {len(shape)}:
        raise ValueError(f"the chunks of {name[:100]} do not cover it")


def _assembled(shape: tuple[int, ...], dtype: torch.dtype, chunks: list[_Chunk]) -> Weight:
    def read() -> Tensor:
        if len(chunks) == 1:
            return chunks[0].read(dtype)
        whole = aligned_empty(shape, dtype)
        for chunk in chunks:
            place = tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes))
            whole[place] = chunk.read(dtype)
        return whole

    return Weight(shape, dtype, read)
