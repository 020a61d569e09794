"""The interface between the training loop and the network that is being trained."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...backends import Backend, Limits
from .origin import Origin

SAMPLING = Limits(rows=1, slots=1)
_UNTRAINED = 1e-3  # an embedding row whose norm is below this fraction of the mean is untrained


class Base(NamedTuple):
    """The base model's name and fingerprint, as an adapter records them."""

    name: str
    fingerprint: dict[str, str]


class Learner(ABC):
    network: nn.Module
    head: nn.Module  # maps the output of `hidden_states` to logits
    logit_cap: float | None = None  # a soft cap that follows `head`
    writes_adapter: bool

    def __init__(self) -> None:
        self._new_rows: list[tuple[nn.Parameter, slice, nn.Parameter]] = []

    @abstractmethod
    def hidden_states(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def use_checkpointing(self) -> None:
        """Turns on activation checkpointing: each block is recomputed in the backward pass."""

    @abstractmethod
    def backend(self) -> Backend:
        """Returns a backend that generates text with the current weights."""

    @abstractmethod
    def write(self, folder: Path, base: Base) -> None:
        """Writes the weights and their config to `folder`."""

    @abstractmethod
    def embedding(self) -> Tensor: ...

    def weights(self) -> dict[str, nn.Parameter]:
        """Returns the trainable parameters by name. All of them are float32."""
        weights: dict[str, nn.Parameter] = {}
        for name, weight in self.network.named_parameters():
            if weight.requires_grad:
                parts = [rows for table, _, rows in self._new_rows if table is weight] or [weight]
                weights |= {f"{name}.{n}" if n else name: part for n, part in enumerate(parts)}
        return weights

    def begin_special_rows(self, tables: list[nn.Parameter], origin: Origin, alone: bool) -> None:
        """Makes the rows of special tokens trainable, and sets new and untrained ones to the mean.

        `tables` have one row per token, like the embedding and the head. With `alone`, their other
        rows stay frozen.
        """
        for table in {id(table): table for table in tables}.values():
            first = (origin.new_ids.start or origin.rows) - origin.rows + len(table)
            new = slice(first, first + len(origin.new_ids))
            table.data = table.data.float()
            reserved = origin.reserved_ids if alone else ()
            untrained = sorted(set(untrained_rows(table.data[:first])) & set(reserved))
            table.data[new] = table.data[untrained] = table.data[:first].mean(dim=0)
            table.requires_grad_()
            parts = [new] * bool(origin.new_ids) + [slice(row, row + 1) for row in reserved]
            for part in parts if alone else ():  # a view, so optimiser steps update the table
                self._new_rows.append((table, part, nn.Parameter(table.data[part])))

    def collect_gradients(self) -> None:
        for table, new, rows in self._new_rows:
            rows.grad = None if table.grad is None else table.grad[new].clone()
        for table, _, _ in self._new_rows:
            table.grad = None

    def forget_gradients(self) -> None:
        self.network.zero_grad()
        for _, _, rows in self._new_rows:
            rows.grad = None


def untrained_rows(table: Tensor) -> list[int]:
    lengths = table.detach().view(len(table), -1).norm(dim=1).float()
    rows: list[int] = (lengths < _UNTRAINED * lengths.mean()).nonzero()[:, 0].tolist()
    return rows


def with_more_rows(table: Tensor, count: int) -> Tensor:
    return torch.cat([table, table.new_zeros(count, *table.shape[1:])])
