"""Megatron's parallel layers, each holding the whole of its weight."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Init = Callable[[Tensor], object]
_CAST_AT_ONCE = 1 << 22  # weights; bounds the temporary copy of a large matrix


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`. A weight that is stored in another dtype is cast in bands."""
    if bias is not None:
        bias = bias.to(x.dtype)
    if weight.dtype == x.dtype:
        return F.linear(x, weight, bias)
    bands = weight.split(max(1, _CAST_AT_ONCE // weight.shape[1]))
    parts = (F.linear(x, band.to(x.dtype)) for band in bands)
    product = next(parts) if len(bands) == 1 else joined_bands(parts, x, len(weight))
    return product if bias is None else product + bias


def joined_bands(parts: Iterable[Tensor], x: Tensor, width: int) -> Tensor:
    """Joins the products of `x` with each band of a matrix's rows.

    On the CPU, each is copied out and freed at once. Kept until the end, they would fragment the
    heap between the bands' temporary weights, which then take as much as the whole matrix.
    """
    if x.device.type != "cpu" or x.requires_grad:
        return torch.cat(list(parts), dim=-1)
    product, done = x.new_empty(*x.shape[:-1], width), 0
    for part in parts:
        product[..., done : done + part.shape[-1]] = part
        done += part.shape[-1]
    return product


def _parameter(rows: int, columns: int, init_method: Init) -> nn.Parameter:
    weight = nn.Parameter(torch.empty(rows, columns))
    if not weight.is_meta:  # initialising a meta tensor would only trigger a slow import
        init_method(weight)
    vars(weight)["model_parallel"] = True  # old training code sorts parameters by this flag
    return weight


class _Linear(nn.Module):
    bias: nn.Parameter | None

    def __init__(
        self, input_size: int, output_size: int, bias: bool, init_method: Init, keep_master: bool
    ) -> None:
        super().__init__()
        self.input_size = self.input_size_per_partition = input_size
        self.output_size = self.output_size_per_partition = output_size
        self.weight = _parameter(output_size, input_size, init_method)
        self.register_parameter("bias", nn.Parameter(torch.zeros(output_size)) if bias else None)
        self.master_weight = self.weight.detach().clone() if keep_master else None

    def forward(self, input_: Tensor) -> Tensor:
        return linear(input_, self.weight, self.bias)


class ColumnParallelLinear(_Linear):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: Init = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(input_size, output_size, bias, init_method, keep_master_weight_for_test)
        self.gather_output = gather_output


class RowParallelLinear(_Linear):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: Init = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(input_size, output_size, bias, init_method, keep_master_weight_for_test)
        self.input_is_parallel = input_is_parallel


class VocabParallelEmbedding(nn.Module):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, init_method: Init = nn.init.xavier_normal_
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.vocab_start_index, self.vocab_end_index = 0, num_embeddings
        self.weight = _parameter(num_embeddings, embedding_dim, init_method)

    def forward(self, input_: Tensor) -> Tensor:
        return F.embedding(input_, self.weight)


class ParallelEmbedding(VocabParallelEmbedding):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: Init = nn.init.xavier_normal_,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, init_method)
