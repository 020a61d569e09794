"""What the loop needs from a network that is being trained."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn

from ..backends import Backend, Limits

SAMPLING = Limits(rows=1, slots=1)


class Learner(ABC):
    network: nn.Module
    head: nn.Module  # from what `hidden_states` gives to logits
    writes_adapter: bool

    def __init__(self) -> None:
        self._new_rows: list[tuple[nn.Parameter, slice, nn.Parameter]] = []

    @abstractmethod
    def hidden_states(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def use_checkpointing(self) -> None:
        """From now on, keep only each block's input, and compute the rest again going back."""

    @abstractmethod
    def backend(self) -> Backend:
        """To write samples with the weights as they are."""

    @abstractmethod
    def write(self, folder: Path, base: str) -> None:
        """The weights and their config. An adapter names `base`."""

    def weights(self) -> dict[str, nn.Parameter]:
        """Those to train, all in float32."""
        partly = {id(table): rows for table, _, rows in self._new_rows}
        named = self.network.named_parameters()
        return {name: partly.get(id(w), w) for name, w in named if w.requires_grad}

    def begin_new_rows(
        self, tables: list[nn.Parameter], ids: range, rows: int, alone: bool
    ) -> None:
        """New tokens, up to id `rows - 1`, begin at the mean. With `alone`, only they learn."""
        for table in {id(table): table for table in tables}.values():
            first = ids.start - rows + len(table)
            new = slice(first, first + len(ids))
            table.data = table.data.float()
            table.data[new] = table.data[:first].mean(dim=0)
            table.requires_grad_()
            if alone:  # a view, so that a step changes the table
                self._new_rows.append((table, new, nn.Parameter(table.data[new])))

    def collect_gradients(self) -> None:
        for table, new, rows in self._new_rows:
            rows.grad = None if table.grad is None else table.grad[new].clone()
            table.grad = None

    def forget_gradients(self) -> None:
        self.network.zero_grad()
        for _, _, rows in self._new_rows:
            rows.grad = None


def with_more_rows(table: Tensor, count: int) -> Tensor:
    return torch.cat([table, table.new_zeros(count, table.shape[1])])
