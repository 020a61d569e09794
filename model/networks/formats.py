"""How matrices are kept in memory, and the layers that multiply by them.

A layer computes in the type of its input, whatever its format. Activations are never quantised.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.files.stored import aligned_empty, zero_pages
from mpu_compat.layers import ColumnParallelLinear

_BAND = 1 << 20  # weights converted at once


@dataclass(frozen=True)
class WeightFormat:
    name: str
    bits: int
    dtype: torch.dtype | None  # None if it is quantised
    rounds: bool = field(default=True, compare=False)  # if not, wider matrices stay in float32

    def float_type(self, stored: torch.dtype) -> torch.dtype:
        """For a matrix that is not quantised. Beside quantised ones, it takes 16 bits."""
        if not self.rounds and stored != self.dtype:
            return torch.float32
        return self.dtype or (stored if stored.itemsize == 2 else torch.float16)


FP32 = WeightFormat("fp32", 32, torch.float32)
FP16 = WeightFormat("fp16", 16, torch.float16)
BF16 = WeightFormat("bf16", 16, torch.bfloat16)
INT8 = WeightFormat("int8", 8, None)
FORMATS = {format.name: format for format in (FP32, FP16, BF16, INT8)}
FLOAT_FORMATS = {format.dtype: format for format in (FP32, FP16, BF16)}


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless its values would overflow there."""
    if tensor.dtype == dtype:
        return tensor
    if dtype == torch.float16 and tensor.numel():
        low, high = tensor.aminmax()
        if max(-low.item(), high.item()) > torch.finfo(dtype).max:
            return tensor.float()
    return aligned_empty(tuple(tensor.shape), dtype).copy_(tensor)


class Linear(ColumnParallelLinear):
    """Weights in a floating-point type."""

    @classmethod
    def of(cls, weight: nn.Parameter, bias: nn.Parameter | None) -> "Linear":
        with torch.device("meta"):
            layer = cls(weight.shape[1], weight.shape[0])
        layer.weight, layer.bias = weight, bias
        return layer

    @property
    def format(self) -> WeightFormat:
        return FLOAT_FORMATS[self.weight.dtype]


class Int8Linear(nn.Module):
    """Weights as 8-bit integers, with one scale for each row."""

    format = INT8
    weight: Tensor
    scale: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, change: Callable[[Tensor], object] | None = None
    ) -> None:
        """Quantise `weight`, after `change` has altered a copy of each band of rows in place."""
        super().__init__()
        self._band_rows = max(1, _BAND // weight.shape[1])
        whole = zero_pages(tuple(weight.shape), torch.int8, huge=True)
        scale = zero_pages((len(weight),), torch.float32)
        work = zero_pages((min(self._band_rows, len(weight)), weight.shape[1]), torch.float32)
        for stored, band_whole, band_scale in self._bands(weight.detach(), whole, scale):
            band = work[: len(stored)].copy_(stored)
            if change:
                change(band)
            band_scale.copy_(
                torch.maximum(band.amax(dim=1), -band.amin(dim=1)).clamp_min(1e-20) / 127
            )
            band_whole.copy_(band.div_(band_scale[:, None]).round_())
        self.register_buffer("weight", whole)
        self.register_buffer("scale", scale)
        self.register_buffer("bias", bias)

    def _bands(self, *tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
        return zip(*(tensor.split(self._band_rows) for tensor in tensors))

    def forward(self, x: Tensor) -> Tensor:
        parts = [
            F.linear(x, band.to(x.dtype).mul_(scale[:, None]))
            for band, scale in self._bands(self.weight, self.scale)
        ]
        product = torch.cat(parts, dim=-1)
        return product if self.bias is None else product + self.bias.to(x.dtype)


class Head(nn.Module):
    """Hidden states to float32 logits. `centre` is a row taken out of each of `linear`'s."""

    centre: Tensor | None

    def __init__(self, linear: nn.Module, centre: Tensor | None = None) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("centre", centre)

    def forward(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.linear(hidden).float()
        if self.centre is not None:
            self.add_centre(logits, hidden, self.centre)
        return logits

    def add_centre(self, logits: Tensor, hidden: Tensor, centre: Tensor) -> None:
        logits += (hidden.float() @ centre)[..., None]
