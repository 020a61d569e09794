"""Telling whether a model is the same as one that was seen before.

None of this guards against forgery. It notices a model that was replaced, or given by mistake.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from mpu_compat.files.stored import Region

from ..errors import ModelError
from .locate import Source
from .options import as_options
from .record import Checkpoint, Tensors

BASE_KEY = "solotron_base_1"  # in an adapter's safetensors metadata; 1 is the format's version
_VALUES_TO_READ = 1 << 27  # the limit for a base model, so that checking a large one stays quick
_VALUES_OF_A_TENSOR = 1 << 16
_PLACES_IN_A_FILE, _BYTES_AT_A_PLACE = 512, 1024


def checksum(tensor: Tensor) -> str:
    return f"{zlib.crc32(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data):08x}"


def digest_of_weights(checkpoint: Checkpoint) -> str:
    """Returns a hash of every weight's values. A converted copy of the model has the same hash."""
    try:
        weights = checkpoint.standard_form(checkpoint)[1]
    except ModelError:
        weights = checkpoint.weights
    checksums = {checksum(weight.read().float()) for weight in weights.values()}
    return hashlib.sha256("".join(sorted(checksums)).encode()).hexdigest()


def _rounded_checksums(tensor: Tensor) -> list[str]:
    """Checksums a sample of the values in bf16 and fp16. A copy in either type matches one."""
    values = tensor.reshape(-1)[:: (1 + tensor.numel() // _VALUES_OF_A_TENSOR) | 1]
    return [checksum(values.to(dtype)) for dtype in (torch.bfloat16, torch.float16)]


def base_fingerprint(weights: Tensors) -> dict[str, str]:
    """Returns the metadata that lets an adapter recognise its base's standard-form weights."""
    room, checksums = _VALUES_TO_READ, {}
    for name in sorted(weights, key=lambda name: zlib.crc32(name.encode())):  # in a fixed shuffle
        if (size := torch.Size(weights[name].shape).numel()) <= room:
            room -= size
            checksums[name] = _rounded_checksums(weights[name].read())
    return {BASE_KEY: json.dumps(checksums, separators=(",", ":"))}


def is_another_base(adapter_file: Region, weights: Tensors) -> bool:
    """Whether `weights` differ from the adapter's base. False if it stores no fingerprint."""
    if not adapter_file.name.endswith(".safetensors"):
        return False
    with adapter_file.open() as file:  # `open_container` has validated the header already
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    try:
        recorded = as_options(json.loads(as_options(index.get("__metadata__"))[BASE_KEY]))
    except (KeyError, TypeError, ValueError, RecursionError):
        return False
    # Either copy of the base may have been saved without the backbone's prefix, such as `model.`.
    known = {name.partition(".")[2]: weight for name, weight in weights.items()} | weights
    for name, checksums in recorded.items():
        weight = known.get(name) or weights.get(name.partition(".")[2])
        if weight and isinstance(checksums, list):
            found = _rounded_checksums(weight.read())
            if all(ours != theirs for ours, theirs in zip(found, checksums)):
                return True
    return False


def digest_of_files(source: Source, tokenizer: Path) -> str:
    """Hashes samples of the files that a model was loaded from, in a few milliseconds per file."""
    digest = hashlib.sha256()
    for part in filter(None, (source, source.adapter)):
        digest.update(repr(part.settings).encode("ascii", "backslashreplace"))
        regions = [region for stage in part.stages for region in stage]
        if part.is_distributed:
            regions += map(Region.whole, sorted(part.folder.glob("*.distcp")))
        for region in regions:
            digest.update(b"".join(_samples(region)))
    digest.update(b"".join(_samples(Region.whole(tokenizer))))
    return digest.hexdigest()


def _samples(region: Region) -> Iterable[bytes]:
    step = max(_BYTES_AT_A_PLACE, region.size // _PLACES_IN_A_FILE)
    with region.path.open("rb", buffering=0) as file:
        for offset in range(0, region.size, step):
            file.seek(region.start + offset)
            yield file.read(min(_BYTES_AT_A_PLACE, region.size - offset))
