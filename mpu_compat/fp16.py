"""The wrapper that runs a module in float16 behind a float32 interface."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def _recast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_recast(item, old, new) for item in value]
    if isinstance(value, tuple):
        return tuple(_recast(item, old, new) for item in value)
    return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value


def fp32_to_fp16(val: Any) -> Any:
    return _recast(val, torch.float32, torch.float16)


def fp16_to_fp32(val: Any) -> Any:
    return _recast(val, torch.float16, torch.float32)


class FP16_Module(nn.Module):
    """Runs a module in float16. The state dict is the module's own, with no `module.` prefix."""

    _dtype = torch.float16

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.to(self._dtype)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return fp16_to_fp32(self.module(*_recast(inputs, torch.float32, self._dtype), **kwargs))

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        return self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        return self.module.load_state_dict(state_dict, strict=strict, assign=assign)
