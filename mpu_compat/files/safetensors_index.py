"""The index at the start of a safetensors file. Usable before torch is imported."""

import json
from typing import IO, Any


def read_index(file: IO[bytes], max_bytes: int) -> tuple[dict[str, Any], int]:
    """Returns each tensor's entry by name, and the file position where the tensor data starts."""
    size = int.from_bytes(file.read(8), "little")
    if size > max_bytes:
        raise ValueError(f"its index is past the limit of {max_bytes >> 20} MiB")
    entries = json.loads(file.read(size))
    entries.pop("__metadata__", None)
    return entries, 8 + size
