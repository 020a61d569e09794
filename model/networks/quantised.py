"""Linear layers with int8 or int4 weights. They compute in the type of their input."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.files.stored import zero_pages
from mpu_compat.layers import joined_bands

from .formats import INT4, INT8, WeightFormat

GROUP = 32  # int4 weights that share a scale and a minimum
PAIR = 2 * GROUP  # rows are padded to whole pairs of groups
_BAND = {"cpu": 1 << 20, "cuda": 1 << 23}  # weights converted at once
_REFITS = 3
_CPU = torch.device("cpu")


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return zero_pages(shape, dtype, huge=len(shape) > 1)
    return torch.zeros(shape, dtype=dtype, device=device)


class Levels(NamedTuple):
    """Rows that are quantised to four bits already, as `minimum + level x scale`."""

    first_row: int
    levels: Tensor  # uint8 [rows, groups, GROUP]
    scale: Tensor  # float32 [rows, groups]
    minimum: Tensor


class QuantisedLinear(nn.Module):
    format: WeightFormat
    weight: Tensor  # a row for each output
    bias: Tensor | None

    def __init__(self, shape: torch.Size, bias: Tensor | None) -> None:
        super().__init__()
        self.output_size, self.input_size = shape
        self.register_buffer("bias", bias)

    def expanded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Returns these rows of the weight, dequantised to `dtype`."""
        raise NotImplementedError

    def bands(self, device: torch.device) -> Iterator[slice]:
        rows = max(1, _BAND.get(device.type, _BAND["cpu"]) // self.input_size)
        return (slice(first, first + rows) for first in range(0, self.output_size, rows))

    def forward(self, x: Tensor) -> Tensor:
        parts = (F.linear(x, self.expanded(rows, x.dtype)) for rows in self.bands(x.device))
        product = joined_bands(parts, x, self.output_size)
        return product if self.bias is None else product + self.bias.to(x.dtype)


class Int8Linear(QuantisedLinear):
    """8-bit integers, with one scale for each row."""

    format = INT8
    scale: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device = _CPU,
        change: Callable[[Tensor], object] | None = None,
    ) -> None:
        """Quantise `weight`, after `change` has altered a copy of each band of rows in place."""
        super().__init__(weight.shape, bias)
        self.register_buffer("weight", _zeros(tuple(weight.shape), torch.int8, device))
        self.register_buffer("scale", _zeros((len(weight),), torch.float32, device))
        bands = list(self.bands(device))
        work = _zeros((weight[bands[0]].numel(),), torch.float32, device).view(-1, self.input_size)
        for rows in bands:
            stored = weight.detach()[rows].to(device)
            band = work[: len(stored)].copy_(stored)
            if change:
                change(band)
            largest = torch.maximum(band.amax(dim=1), -band.amin(dim=1))
            self.scale[rows] = largest.clamp_min(1e-20) / 127
            self.weight[rows] = band.div_(self.scale[rows, None]).round_()

    def expanded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.weight[rows].to(dtype).mul_(self.scale[rows, None])


class Int4Linear(QuantisedLinear):
    """Each weight is `minimum + level x scale`, with a level from 0 to 15.

    Each GROUP of adjacent weights has its own scale and minimum, which makes five bits per weight.
    A row's bytes are its levels, two per byte with the first in the low nibble; then each group's
    scale and minimum in bfloat16; then padding to a multiple of 16.
    """

    format = INT4

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        device: torch.device = _CPU,
        importance: Tensor | None = None,
    ) -> None:
        """Quantises `weight`. `importance`, each input's mean square, weights the errors.

        A `weight` on the meta device gives only the shape, for `keep` to fill.
        """
        super().__init__(weight.shape, bias)
        self.groups = 2 * -(-self.input_size // PAIR)
        row_bytes = INT4.matrix_bytes(1, self.input_size)
        self.register_buffer("weight", _zeros((len(weight), row_bytes), torch.uint8, device))
        if weight.is_meta:
            return
        columns = torch.ones(1, self.input_size) if importance is None else importance
        error_weights = error_weights_of(self._grouped(columns)).to(device)
        for rows in self.bands(device):
            groups = self._grouped(weight.detach()[rows].to(device))
            self._store(rows, *fit_levels(groups, error_weights))

    def keep(self, bands: Iterable[Levels]) -> "Int4Linear":
        """Takes these rows with their own levels. Only each scale and minimum is rounded."""
        for first, levels, scale, minimum in bands:
            rounded = scale.bfloat16()
            minimum = minimum + 8 * (scale - rounded)  # so that the middle level stays in place
            scale_min = torch.stack([rounded, minimum.bfloat16()], dim=-1)
            self._store(slice(first, first + len(levels)), levels, scale_min)
        return self

    def _store(self, rows: slice, levels: Tensor, scale_min: Tensor) -> None:
        packed, stored_scale_min = self.parts(rows)
        pairs = torch.add(levels[..., 0::2], levels[..., 1::2], alpha=16).flatten(1)
        packed[:, : pairs.shape[1]].copy_(pairs)
        stored_scale_min[:, : scale_min.shape[1]].copy_(scale_min)

    def _grouped(self, rows: Tensor) -> Tensor:
        """Returns float32 [rows, groups, GROUP]. The padding repeats the last column."""
        rows = rows.float().reshape(-1, self.input_size)
        if spare := -self.input_size % PAIR:
            rows = F.pad(rows, (0, spare), mode="replicate")
        return rows.reshape(len(rows), -1, GROUP)

    def parts(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Returns views of the packed levels, and of the scales and minimums [rows, groups, 2]."""
        stored, end = self.weight[rows], 16 * self.groups
        scale_min = stored[:, end : end + 4 * self.groups].view(torch.bfloat16)
        return stored[:, :end], scale_min.unflatten(1, (-1, 2))

    def expanded(self, rows: slice, dtype: torch.dtype) -> Tensor:
        packed, scale_min = self.parts(rows)
        levels = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, GROUP)
        scale, minimum = scale_min.float().split(1, dim=-1)
        return torch.addcmul(minimum, levels, scale).flatten(1)[:, : self.input_size].to(dtype)


def error_weights_of(importance: Tensor) -> Tensor:
    """Scales the columns' importance, [1, groups, GROUP], to add up to 1 in each group."""
    return importance / importance.sum(-1, keepdim=True)


def fit_levels(
    groups: Tensor, error_weights: Tensor, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor]:
    """Returns each weight's level, and each group's scale and minimum in `dtype`.

    It alternates between rounding to levels and refitting the scale and minimum by least squares,
    weighted by `error_weights`.
    """

    def rounded(scale: Tensor, minimum: Tensor) -> Tensor:
        return (groups - minimum).div_(scale.clamp_min(1e-30)).round_().clamp_(0, 15)

    minimum = groups.amin(-1, keepdim=True)
    scale = (groups.amax(-1, keepdim=True) - minimum) / 15
    mean = (groups * error_weights).sum(-1, keepdim=True)
    deviations = (groups - mean).mul_(error_weights)
    for _ in range(_REFITS):
        levels = rounded(scale, minimum)
        mean_level = (levels * error_weights).sum(-1, keepdim=True)
        covariance = (levels.sub_(mean_level) * deviations).sum(-1, keepdim=True)
        variance = levels.square_().mul_(error_weights).sum(-1, keepdim=True)
        scale = torch.where(variance > 1e-6, covariance / variance, scale)
        minimum = mean - scale * mean_level
    scale_min = torch.cat([scale, minimum], dim=-1).to(dtype)
    return rounded(*scale_min.float().split(1, dim=-1)), scale_min
