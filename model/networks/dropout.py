"""Dropout that is off until a training run gives its kind a rate."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

Kind = Literal["hidden", "attention", "input", "relu", "weight"]


class Dropout(nn.Dropout):
    def __init__(self, kind: Kind = "hidden") -> None:
        super().__init__(0.0)
        self.kind = kind

    @property
    def rate(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if self.rate else input


def set_rates(network: nn.Module, rates: Mapping[Kind, float]) -> None:
    for module in network.modules():
        if isinstance(module, Dropout):
            module.p = rates[module.kind]
