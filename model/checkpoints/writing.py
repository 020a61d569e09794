"""Writes weights as a safetensors file."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mpu_compat.files.containers import SAFETENSORS_TYPES

from .record import Tensors


def write_safetensors(path: Path, weights: Tensors, metadata: Mapping[str, str] = {}) -> None:
    """Writes one tensor at a time. The safetensors library would copy them all in memory."""
    codes = {dtype: code for code, dtype in SAFETENSORS_TYPES.items()}
    widest_first = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    index: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, weight in widest_first:
        start, end = end, end + math.prod(weight.shape) * weight.dtype.itemsize
        index[name] = {
            "dtype": codes[weight.dtype],
            "shape": weight.shape,
            "data_offsets": [start, end],
        }
    header = json.dumps(index).encode("ascii")
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, weight in widest_first:
            file.write(weight.read().reshape(-1).view(torch.uint8).numpy().data)
