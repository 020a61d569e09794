"""Single layers on the kernels, for networks whose other operations are torch's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpu_compat.files.stored import aligned_empty

from ...networks.formats import INT4, Head, Linear
from ...networks.quantised import Int4Linear, QuantisedLinear
from . import kernels, matmul, threads, tiles
from .int4 import TiledInt4
from .operations import Product
from .program import product

_MAX_TOKENS = 64  # for more tokens, torch's own product repays waking its threads
_X, _OUT, _PACKED = (1 + Product._fields.index(name) for name in ("x", "out", "packed"))


def cores_for(tokens: int) -> AbstractContextManager[None]:
    """Returns the context in which to run a network that has `KernelLinear` layers."""
    return threads.taking_all_cores() if tokens <= _MAX_TOKENS else nullcontext()


def tile_int4(network: nn.Module) -> None:
    """Lays 4-bit weights out for the kernels. Each matrix is freed before the next is copied."""
    for name in [name for name, layer in network.named_modules() if type(layer) is Int4Linear]:
        layer: Any = network.get_submodule(name)
        network.set_submodule(name, TiledInt4(layer))


def use_kernels(network: nn.Module) -> None:
    tile_int4(network)
    for name, layer in list(network.named_modules()):
        if isinstance(layer, Linear | QuantisedLinear):
            network.set_submodule(name, KernelLinear(layer))


class KernelLinear(nn.Module):
    """A linear layer of any format. The kernels run it for up to `max_tokens` float32 rows."""

    def __init__(self, layer: Any, max_tokens: float = _MAX_TOKENS) -> None:
        super().__init__()
        self.layer, self._max_tokens = layer, max_tokens
        self._outputs, self._size = layer.output_size, layer.input_size
        self._program = np.array(product(layer, 0, 0, 0), np.int64)

    def forward(self, x: Tensor) -> Tensor:
        tokens, size = x.numel() // self._size, self._size
        if tokens > self._max_tokens or x.dtype != torch.float32:
            result: Tensor = self.layer(x)
            return result
        x, out = x.contiguous(), x.new_empty((*x.shape[:-1], self._outputs))
        if not tokens:
            return out
        program = self._program.copy()
        program[:, _X], program[:, _OUT] = x.data_ptr(), out.data_ptr()
        if tokens >= matmul.MANY_TOKENS or self.layer.format == INT4:
            packed = aligned_empty(
                (tokens + tiles.BLOCK, matmul.packed_floats(size)), torch.float32
            )
            program[:, _PACKED] = packed.data_ptr()
        places = np.empty((tokens, kernels.PLACE_FIELDS), np.int64)
        threads.run(program, places, tokens * size * self._outputs, matmul.panel_floats(size))
        return out


class KernelHead(Head):
    """An output layer that runs on the kernels and NumPy, so torch's threads stay asleep."""

    def __init__(self, head: Head) -> None:
        super().__init__(KernelLinear(head.linear, max_tokens=np.inf), head.centre, head.cap)

    def add_centre(self, logits: Tensor, hidden: Tensor, centre: Tensor) -> None:
        logits.numpy()[...] += (hidden.numpy() * centre.numpy()).sum(axis=-1, keepdims=True)

    def capped(self, logits: Tensor, cap: float) -> Tensor:
        """As in `soft_capped`, infinity becomes NaN, so that the cap does not hide an overflow."""
        values = logits.numpy()
        with np.errstate(invalid="ignore"):
            return torch.from_numpy(np.tanh(values / cap) * cap + 0 * values)
