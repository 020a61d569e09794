"""What the checks share: their random inputs, and the comparison of two results."""

import math

import torch
from torch import Tensor

EXACT = 4e-3  # for float32 sums in another order, or in TF32 if a program has switched that on
ROUNDED = 0.02  # where a value may have been rounded to the neighbouring 16-bit number
_PERIOD = 65521  # a prime, so that no two rows of a tensor are alike


class Mismatch(Exception):
    """The kernels ran, and gave a wrong result. The message says which."""


class Noise:
    """Normally distributed numbers, the same at every load. torch's generators are not touched."""

    def __init__(self, device: torch.device) -> None:
        self._values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).to(device)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._values, count = self._values.roll(7919), math.prod(shape)
        return self._values.to(dtype).repeat(1 + count // _PERIOD)[:count].view(shape)


def size_of(values: Tensor) -> Tensor:
    """Returns a typical size for each column, since a trained model has a few huge ones."""
    squares = values.square().flatten(0, -2).mean(dim=0)
    return (squares + squares.mean()).sqrt()


def compare(
    what: str, ours: Tensor, exact: Tensor, tolerance: float, size: Tensor | None = None
) -> None:
    """Raises `Mismatch` if any value's error, relative to `size`, exceeds `tolerance`.

    A non-finite reference passes: it means damaged weights, which are reported during generation.
    """
    errors = (ours - exact).abs() / ((size_of(exact) if size is None else size) + 1e-12)
    worst = float(errors.nan_to_num(torch.inf).max())
    if worst > tolerance and exact.isfinite().all():
        raise Mismatch(f"{what} differs from torch's by {worst:.2g} of its size")
