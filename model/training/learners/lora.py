"""Frozen linear layers in any weight format, and LoRA adapters on top of them."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...networks.quantised import QuantisedLinear

_CAST_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 23}  # weights


def _bands(layer: Any, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields bands of the matrix's rows cast to `dtype`, so that no full copy is needed."""
    weight = layer.weight.detach()
    if isinstance(layer, QuantisedLinear):
        for rows in layer.bands(weight.device):
            yield rows, layer.expanded(rows, dtype)
    elif weight.dtype == dtype:
        yield slice(None), weight
    else:
        count = max(1, _CAST_AT_ONCE[weight.device.type] // weight.shape[1])
        for first in range(0, len(weight), count):
            yield slice(first, first + count), weight[first : first + count].to(dtype)


def product(layer: Any, x: Tensor, out: Tensor) -> Tensor:
    """Applies the layer to `x` [tokens, inputs], writing into `out`. No autograd graph is kept."""
    for rows, band in _bands(layer, x.dtype):
        torch.mm(x, band.T, out=out[:, rows])
    return out if layer.bias is None else out.add_(layer.bias.detach())


def input_gradient(layer: Any, gradient: Tensor) -> Tensor:
    """Returns the gradient of the layer's input, given the gradient of its output."""
    bands = _bands(layer, gradient.dtype)
    rows, band = next(bands)
    total = gradient[:, rows] @ band
    for rows, band in bands:
        total.addmm_(gradient[:, rows], band)
    return total


class _FrozenProduct(torch.autograd.Function):
    """Casts or dequantises the matrix again in the backward pass, so autograd keeps no copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        return product(layer, x, x.new_empty(len(x), len(layer.weight)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return input_gradient(ctx.layer, gradient), None


class Frozen(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return self.of_rows(x.flatten(0, -2)).unflatten(0, x.shape[:-1])  # type: ignore[no-any-return]

    def of_rows(self, x: Tensor) -> Tensor:
        result: Tensor = _FrozenProduct.apply(x, self.layer)  # type: ignore[no-untyped-call]
        return result


class LoRA(Frozen):
    """Adds `scale * up @ down` to a frozen matrix. Both factors are always float32."""

    def __init__(self, layer: Any, rank: int, alpha: float) -> None:
        super().__init__(layer)
        bound, device = layer.input_size**-0.5, layer.weight.device
        self.scale = alpha / rank
        self.down = nn.Parameter(
            torch.empty(rank, layer.input_size).uniform_(-bound, bound).to(device)
        )
        self.up = nn.Parameter(torch.zeros(layer.output_size, rank, device=device))

    def of_rows(self, x: Tensor) -> Tensor:
        return torch.addmm(super().of_rows(x), F.linear(x, self.down), self.up.T, alpha=self.scale)

    def add_to(self, matrix: Tensor) -> Tensor:
        """Merges the LoRA into `matrix` in place. `matrix` must be float32 and on the CPU."""
        return matrix.addmm_(self.up.detach().cpu(), self.down.detach().cpu(), alpha=self.scale)
