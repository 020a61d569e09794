"""The weight formats, and the linear layers whose weights are floating-point.

A layer computes in the type of its input, whatever its format. Activations are never quantised.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mpu_compat.files.stored import aligned_empty
from mpu_compat.layers import ColumnParallelLinear


@dataclass(frozen=True)
class WeightFormat:
    name: str
    bits: int  # per weight, including the scales
    dtype: torch.dtype | None  # None if it is quantised
    rounds: bool = field(default=True, compare=False)  # if False, other types become float32

    def float_type(self, stored: torch.dtype) -> torch.dtype:
        """Returns the type for an unquantised matrix. In a quantised model it has 16 bits."""
        if not self.rounds and stored != self.dtype:
            return torch.float32
        return self.dtype or (stored if stored.itemsize == 2 else torch.float16)

    def matrix_bytes(self, rows: int, columns: int) -> int:
        """Returns a matrix's size, including scales and padding: see `quantised.py`."""
        if self.dtype:
            return rows * columns * self.dtype.itemsize
        if self.bits == 8:
            return rows * (columns + 4)
        groups = 2 * -(-columns // 64)
        return rows * 16 * (groups + -(-groups // 4))


FP32 = WeightFormat("fp32", 32, torch.float32)
FP16 = WeightFormat("fp16", 16, torch.float16)
BF16 = WeightFormat("bf16", 16, torch.bfloat16)
INT8 = WeightFormat("int8", 8, None)
INT4 = WeightFormat("int4", 5, None)
# int4 for the matrices that a GGUF file stores with four bits, and int8 for the others.
INT4_OR_INT8 = WeightFormat("int4+int8", 8, None)
FORMATS = {format.name: format for format in (FP32, FP16, BF16, INT8, INT4)}
FLOAT_FORMATS = {format.dtype: format for format in (FP32, FP16, BF16)}


def cast_if_safe(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to `dtype`, or to float32 if the values would overflow float16."""
    if tensor.dtype == dtype:
        return tensor
    if dtype == torch.float16 and tensor.numel():
        low, high = tensor.aminmax()
        if max(-low.item(), high.item()) > torch.finfo(dtype).max:
            return tensor.float()
    return aligned_empty(tuple(tensor.shape), dtype).copy_(tensor)


class Linear(ColumnParallelLinear):
    """A linear layer whose weights have a floating-point type."""

    @classmethod
    def of(cls, weight: nn.Parameter, bias: nn.Parameter | None) -> "Linear":
        with torch.device("meta"):
            layer = cls(weight.shape[1], weight.shape[0])
        layer.weight, layer.bias = weight, bias
        return layer

    @property
    def format(self) -> WeightFormat:
        return FLOAT_FORMATS[self.weight.dtype]


def soft_capped(x: Tensor, cap: float) -> Tensor:
    """Applies a tanh soft cap. Infinity becomes NaN, so that the cap does not hide an overflow."""
    return torch.tanh(x / cap) * cap + 0 * x.detach()


class Head(nn.Module):
    """Turns hidden states into float32 logits.

    `centre` is a vector that was subtracted from each row of `linear`'s weight before quantising,
    and whose product is added back here. `cap` is a soft cap on the logits.
    """

    centre: Tensor | None

    def __init__(
        self, linear: nn.Module, centre: Tensor | None = None, cap: float | None = None
    ) -> None:
        super().__init__()
        self.linear, self.cap = linear, cap
        self.register_buffer("centre", centre)

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self._product(hidden)
        if self.centre is not None:
            self.add_centre(logits, hidden, self.centre)
        return self.capped(logits, self.cap) if self.cap else logits

    def _product(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits, since 16-bit rounding would tie or swap the likeliest tokens."""
        layer = self.linear
        is_16_bit = hidden.is_cuda and hidden.dtype != torch.float32 and not hidden.requires_grad
        if is_16_bit and isinstance(layer, Linear) and layer.weight.dtype == hidden.dtype:
            rows = torch.mm(hidden.flatten(0, -2), layer.weight.T, torch.float32)
            rows = rows if layer.bias is None else rows.add_(layer.bias)
            return rows.view(*hidden.shape[:-1], -1)  # with no float32 copy of the weights
        logits: Tensor = layer(hidden.float())
        return logits

    def add_centre(self, logits: Tensor, hidden: Tensor, centre: Tensor) -> None:
        logits += (hidden.float() @ centre)[..., None]

    def capped(self, logits: Tensor, cap: float) -> Tensor:
        return soft_capped(logits, cap)
