"""LayerNorm: apex's fused one on a GPU where it proves itself, and torch's everywhere else."""

import importlib
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.apex_kind import apex_kind


def _run(fused: nn.Module, input: Tensor) -> Tensor:
    """Runs apex's layer on the GPU of `input`. apex itself always launches on the current GPU."""
    with torch.cuda.device_of(input):
        output: Tensor = fused(input)
    return output


@cache
def proven_fused_class(device: torch.device) -> Any:
    """apex's FusedLayerNorm if it computes the right result on `device`, else None."""
    if apex_kind() != "compiled":
        return None
    try:
        fused = importlib.import_module("apex.normalization.fused_layer_norm").FusedLayerNorm
        x = torch.arange(128.0, device=device).sin().view(2, 64) * 3 + 1
        right = torch.allclose(_run(fused(64).to(device), x), F.layer_norm(x, (64,)), atol=1e-4)
    except Exception:  # an apex built for another torch or GPU fails in many ways
        return None
    return fused if right else None


def _worth_trying(device: torch.device) -> bool:
    return device.type == "cuda"  # apex hands CPU tensors to torch


class LayerNorm(nn.LayerNorm):
    """Chooses apex or torch on each call, since a module is built before it moves to a device."""

    def forward(self, input: Tensor) -> Tensor:
        fused = proven_fused_class(input.device) if _worth_trying(input.device) else None
        if fused is None:
            return super().forward(input)
        if "_twin" not in vars(self):  # kept out of the submodules, and so of the state dict
            vars(self)["_twin"] = fused(self.normalized_shape, self.eps, self.elementwise_affine)
        apex_norm = vars(self)["_twin"]
        apex_norm.weight, apex_norm.bias = self.weight, self.bias
        return _run(apex_norm, input)
