"""Converts between GGUF's tensor types and our weights.

A quantised type stores each row in blocks of 32 or 256 weights. Matrices are converted a band of
rows at a time, so that little memory is needed beside the result.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mpu_compat.files.stored import Storage, StoredTensor, aligned_empty
from mpu_compat.messages import Message

from ...errors import Unsupported
from ...networks.quantised import GROUP, Levels, error_weights_of, fit_levels
from ..record import FourBit, Weight
from .header import GIVE_ANOTHER_TYPE, FileTensor

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_EVENLY_SPACED = (Type.Q4_0, Type.Q4_1, Type.Q4_K)  # 16 levels for each 32 weights, as in our int4
_BAND = 1 << 18  # weights; such a band stays in the processor's cache


def weight_of(parts: list[FileTensor]) -> Weight:
    """Returns the parts' rows, one part after another, as a weight that is read lazily."""
    whole = Weight.stacked([_weight_of(part) for part in parts])
    starts = accumulate((part.shape[0] for part in parts), initial=0)
    kept = [(start, part) for start, part in zip(starts, parts) if part.type in _EVENLY_SPACED]
    if not kept:
        return whole

    def levels() -> Iterator[Levels]:
        for start, part in kept:
            for first, rows in _bands(part):
                yield Levels(start + first, *_levels(rows, part.type))

    return replace(whole, four_bit=FourBit(levels, len(kept) == len(parts)))


def _weight_of(tensor: FileTensor) -> Weight:
    if dtype := FLOAT_TYPES.get(tensor.type):
        storage = Storage(dtype, tensor.region.size // dtype.itemsize, tensor.region)
        return Weight.of(StoredTensor.filling(storage, tensor.shape))
    try:
        quants.dequantize(np.zeros(GGML_QUANT_SIZES[tensor.type][1], np.uint8), tensor.type)
    except NotImplementedError:
        feature = Message("the GGUF tensor type {}", tensor.type.name)
        raise Unsupported(feature, GIVE_ANOTHER_TYPE) from None
    return Weight(tensor.shape, torch.float32, partial(_dequantised, tensor))


def _bands(tensor: FileTensor) -> Iterator[tuple[int, Any]]:
    """Yields the index of each band's first row, and its bytes as [rows, bytes of a row]."""
    rows = tensor.shape[0] if len(tensor.shape) > 1 else 1
    storage = Storage(torch.uint8, tensor.region.size, tensor.region)
    stored = StoredTensor.filling(storage, (rows, tensor.region.size // rows)).read().numpy()
    step = max(1, _BAND // tensor.shape[-1])
    return ((first, stored[first : first + step]) for first in range(0, rows, step))


def _dequantised(tensor: FileTensor) -> Tensor:
    whole = aligned_empty(tensor.shape, torch.float32)
    target = whole.view(-1, tensor.shape[-1]).numpy()
    with np.errstate(all="ignore"):  # a damaged scale is reported when it spoils the logits
        for first, rows in _bands(tensor):
            target[first : first + len(rows)] = quants.dequantize(rows, tensor.type)
    return whole


def _levels(rows: Any, kind: Type) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the levels [rows, groups, GROUP], and the scales and minimums [rows, groups]."""
    blocks = rows.reshape(-1, GGML_QUANT_SIZES[kind][1])
    factors = torch.from_numpy(blocks[:, :4].copy()).view(torch.float16).float()
    scale, second = factors[:, :1], factors[:, 1:]
    if kind == Type.Q4_K:  # each of a block's 8 groups multiplies both by a number of 6 bits
        multiples = [torch.from_numpy(part) for part in quants.Q4_K.get_scale_min(blocks[:, 4:16])]
        scale, minimum = scale * multiples[0], -second * multiples[1]
        packed = blocks[:, 16:].reshape(-1, GROUP)  # the low and the high nibbles are two groups
    else:
        minimum = second if kind == Type.Q4_1 else -8 * scale
        packed = blocks[:, -GROUP // 2 :]  # the low nibbles are the first half of the group
    levels = torch.from_numpy(np.concatenate([packed & 15, packed >> 4], axis=1))
    count = len(rows)
    return levels.view(count, -1, GROUP), scale.reshape(count, -1), minimum.reshape(count, -1)


def byte_size(shape: tuple[int, ...], kind: Type) -> int:
    block, block_bytes = GGML_QUANT_SIZES[kind]
    return torch.Size(shape).numel() // block * block_bytes


def encoded(values: Tensor, kind: Type, importance: Tensor | None = None) -> Tensor:
    """Returns the bytes of `values` in this type. `importance` is as for `Int4Linear`."""
    if dtype := FLOAT_TYPES.get(kind):
        return values.to(dtype).contiguous().view(torch.uint8)
    bands = (band.float() for band in values.split(max(1, _BAND // values.shape[1])))
    if kind == Type.Q4_1:
        return torch.cat([_as_q4_1(band, importance) for band in bands])
    return torch.cat([torch.from_numpy(quants.quantize(band.numpy(), kind)) for band in bands])


def _as_q4_1(rows: Tensor, importance: Tensor | None) -> Tensor:
    columns = torch.ones(rows.shape[1]) if importance is None else importance
    error_weights = error_weights_of(columns.view(1, -1, GROUP))
    levels, scale_min = fit_levels(rows.reshape(len(rows), -1, GROUP), error_weights, torch.float16)
    low, high = levels.to(torch.uint8).chunk(2, dim=-1)
    return torch.cat([scale_min.view(torch.uint8), low | high << 4], dim=-1).flatten(1)
