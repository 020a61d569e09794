"""The CUDA source, and the integer codes that it uses for the network's options."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ....networks.config import Activation
from ....networks.formats import BF16, FLOAT_FORMATS, FP16, FP32, INT4, INT8, WeightFormat

Launch = Callable[..., None]  # given the blocks, the threads of a block, then a kernel's arguments

_FOLDER = Path(__file__).parent
_FORMATS = (FP32, FP16, BF16, INT8, INT4)
ACTIVATIONS: tuple[Activation | None, ...]
ACTIVATIONS = (None, "gelu_tanh", "gelu", "silu", "relu", "squared_relu")
NORMS = (None, "layer", "rms")
PLACE_FIELDS = 4  # a KV cache's address, its capacity, the token's position and its id


def format_number(format: WeightFormat | torch.dtype) -> int:
    return _FORMATS.index(FLOAT_FORMATS[format] if isinstance(format, torch.dtype) else format)


@dataclass(frozen=True)
class Source:
    """A .cu file in this folder, with the macros that are defined when it is compiled."""

    name: str
    defines: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, name: str, **defines: int) -> "Source":
        return cls(name, tuple(defines.items()))

    def text(self) -> str:
        parts = [f"#define {name} {int(value)}" for name, value in self.defines]
        for file in ("common.cuh", f"{self.name}.cu"):
            parts += [f'#line 1 "{file}"', (_FOLDER / file).read_text(encoding="utf-8")]
        return "\n".join(parts)
