"""A linear layer on the GPU, with the norm or gate before it and the activation after it.

A small batch runs in one fused kernel, which reads the weights in their stored format. A large
batch goes to cuBLAS in the compute type, with float32 accumulation. A matrix stored in another
format is first dequantised or cast, a band of rows at a time.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...networks.config import Activation
from ...networks.formats import INT4, INT8, WeightFormat
from .gpu import CudaGpu
from .kernels import ACTIVATIONS, NORMS, Source, format_number

ROWS_SOURCE = Source("rows")
_MOST_DIRECT_ROWS = 8  # in one launch
_EXPANDED_BYTES = 64 << 20
_THREADS = 256  # of the kernels in rows.cu


@dataclass(frozen=True)
class Norm:
    kind: int = 0
    gain: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 0.0

    @classmethod
    def of(cls, module: Any, kind: str) -> "Norm":
        shift = getattr(module, "bias", None)
        return cls(NORMS.index(kind), module.weight, shift, float(module.eps))


NO_NORM = Norm()


class Shape(NamedTuple):
    """The launch configuration of the `product` kernel: see product.cu."""

    outs: int
    teams: int
    members: int  # threads in a team


class Matrix:
    """A linear layer of any weight format, with float32 vectors, laid out for the kernels."""

    def __init__(
        self,
        layer: Any,
        norm: Norm = NO_NORM,
        gated: bool = False,
        activation: Activation | None = None,
        activated: int = 0,
    ) -> None:
        """Wraps `layer`. If `gated`, the two halves of the input are multiplied together first.

        The activation applies to the first `activated` outputs.
        """
        self.layer = layer
        self.format: WeightFormat = layer.format
        self.inputs: int = layer.input_size
        self.outputs: int = layer.output_size
        self.norm, self.gated = norm, gated
        self.activation = ACTIVATIONS.index(activation), activated
        self.scale: Tensor | None = layer.scale if self.format == INT8 else None
        self.bias: Tensor | None = layer.bias
        self.weight: Tensor = layer.weight
        if spare := -self.weight.shape[1] % 16:  # rows must be 16-byte aligned
            self.weight = F.pad(self.weight, (0, spare))
        self.transposed = self.weight[:, : self.inputs].T  # for cuBLAS, if the weights are floats
        self.stride = self.weight.stride(0) * self.weight.itemsize // 16
        self.per_chunk = 32 if self.format == INT4 else 16 // self.weight.itemsize
        self.shapes: dict[int, Shape | None] = {}  # by batch size; cuBLAS if None or absent

        self.through_gain, self.folded_bias = None, self.bias
        if norm.gain is not None:
            shift = torch.zeros_like(norm.gain) if norm.shift is None else norm.shift
            through_gain, self.folded_bias = layer(torch.stack([norm.gain, shift]))
            self.through_gain = through_gain if self.bias is None else through_gain - self.bias

    @property
    def kind(self) -> str:
        """Matrices of one kind take the same path through the kernels."""
        options = self.norm.kind, self.gated, self.activation, self.bias is None
        return f"{self.format.name} {self.outputs} {self.inputs} {options}"

    def source(self, rows: int, shape: Shape) -> Source:
        return Source.of(
            "product",
            FORMAT=format_number(self.format),
            ROWS=min(rows, _MOST_DIRECT_ROWS),
            ALIGNED=self.inputs % 4 == 0,
            OUTS=shape.outs,
            TEAMS=shape.teams,
        )

    def staged_bytes(self, rows: int, shape: Shape) -> int:
        """Returns the shared memory for a tile's inputs, with padding against bank conflicts."""
        return min(rows, _MOST_DIRECT_ROWS) * shape.members * self.per_chunk * 4 * 9 // 8


class Products:
    def __init__(self, gpu: CudaGpu, arithmetic: torch.dtype, matrices: list[Matrix]) -> None:
        self.gpu, self.arithmetic = gpu, arithmetic
        self._prepare, self._expand, self._finish = (
            gpu.kernel(ROWS_SOURCE, name) for name in ("prepare", "expand", "finish")
        )
        sizes = [m.outputs * _eights(m.inputs) for m in matrices if m.format.dtype != arithmetic]
        room = min(max(sizes, default=0), _EXPANDED_BYTES // arithmetic.itemsize)
        self._expanded = gpu.empty(room, dtype=arithmetic)

    def __call__(
        self,
        matrix: Matrix,
        x: Tensor,
        residual: Tensor | None = None,
        offsets: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns the layer's float32 output [rows, outputs], plus `residual` and `offsets`.

        `offsets` has one scalar for each row.
        """
        count = x.shape[0]
        if out is None:
            out = self.gpu.empty(count, matrix.outputs)
        if (shape := matrix.shapes.get(count)) is None:
            self._by_cublas(matrix, x, residual, offsets, out)
            return out
        for first in range(0, count, _MOST_DIRECT_ROWS):
            rows = slice(first, first + _MOST_DIRECT_ROWS)
            ends = (None if part is None else part[rows] for part in (residual, offsets, out))
            self._direct(matrix, shape, x[rows], *ends)
        return out

    def _direct(self, matrix: Matrix, shape: Shape, x: Tensor, *ends: Tensor | None) -> None:
        norm = matrix.norm
        self.gpu.kernel(matrix.source(len(x), shape), "product")(
            -(-matrix.outputs // (shape.outs * shape.teams)),
            shape.teams * shape.members,
            *(matrix.weight, matrix.stride, x, matrix.inputs, matrix.gated),
            *(norm.kind, norm.gain, matrix.through_gain, norm.eps),
            *(matrix.scale, matrix.folded_bias, *matrix.activation, *ends, matrix.outputs),
            shared=matrix.staged_bytes(len(x), shape),
            early=True,
        )

    def prepared(
        self,
        x: Tensor,
        norm: Norm,
        gated: bool = False,
        dtype: torch.dtype = torch.float32,
        centre: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the normed or gated rows plus `residual`, and their products with `centre`."""
        rows, size = x.shape[0], x.shape[1] // (1 + gated)
        out = self.gpu.empty(rows, size, dtype=dtype)
        offsets = None if centre is None else self.gpu.empty(rows)
        self._prepare(
            rows,
            min(1024, max(32, 1 << (size // 4).bit_length())),
            *(x, size, gated, norm.kind, norm.gain, norm.shift, norm.eps),
            *(residual, out, format_number(dtype), centre, offsets),
        )
        return out, offsets

    def _by_cublas(
        self,
        matrix: Matrix,
        x: Tensor,
        residual: Tensor | None,
        offsets: Tensor | None,
        out: Tensor,
    ) -> None:
        """On a fast GPU the host bounds a prefill, so this avoids needless views and buffers."""
        (rows, outputs), inputs = out.shape, matrix.inputs
        if matrix.norm.kind or matrix.gated or self.arithmetic != torch.float32:
            x, _ = self.prepared(x, matrix.norm, matrix.gated, self.arithmetic)
        stride = _eights(outputs)  # cuBLAS is slow with other strides
        sums = out if stride == outputs else self.gpu.empty(rows, stride)[:, :outputs]
        if matrix.format.dtype == self.arithmetic:
            self.gpu.multiply(x, matrix.transposed, sums)
        elif (band := self._expanded.numel() // _eights(inputs)) >= outputs:
            self.gpu.multiply(x, self._expand_transposed(matrix, matrix.weight), sums)
        else:
            band = band // 8 * 8
            for stored, own_sums in zip(matrix.weight.split(band), sums.split(band, dim=1)):
                self.gpu.multiply(x, self._expand_transposed(matrix, stored), own_sums)
        self._finish(
            rows * -(-outputs // _THREADS),
            _THREADS,
            *(sums, stride, matrix.scale, matrix.bias, *matrix.activation),
            *(residual, offsets, out, outputs),
        )

    def _expand_transposed(self, matrix: Matrix, stored: Tensor) -> Tensor:
        """Returns some of the matrix's `stored` rows in the compute type, as [inputs, rows]."""
        rows, stride = stored.shape[0], _eights(matrix.inputs)
        self._expand(
            rows,
            _THREADS,
            *(stored, matrix.stride, format_number(matrix.format), matrix.inputs, self._expanded),
            *(stride * self.arithmetic.itemsize // 16, format_number(self.arithmetic)),
        )
        return self._expanded.as_strided((matrix.inputs, rows), (1, stride))


def _eights(count: int) -> int:
    return -(-count // 8) * 8
