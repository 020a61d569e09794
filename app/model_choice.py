"""What says which model to load, and how."""

import argparse
from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class ModelChoice:
    """The arguments of `model.load`, in their order."""

    model: str
    tokenizer: str | None = None
    num_attention_heads: int | None = None
    device: str = "auto"
    precision: str = "auto"
    base: str | None = None
    backend: str = "auto"
    adapter_strength: float = 1

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})
