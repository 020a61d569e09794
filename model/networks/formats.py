"""Weights as 8-bit integers with one scale per row. Activations are never quantised."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.files.stored import zero_pages

_BAND = 1 << 20  # weights converted at once


class Int8Linear(nn.Module):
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
