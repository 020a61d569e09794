"""fairseq's convolutional language model, as functions over its weights.

A row's state is its position and, for each layer, the last K - 1 inputs of the convolution.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from model.networks.config import ConvConfig
from mpu_compat.layers import linear

State = tuple[int, list[Tensor]]
_FIRST_POSITION = 2  # fairseq counts on from the padding id


class LightConv:
    name = "torch"

    def __init__(
        self, config: ConvConfig, weights: dict[str, Tensor], arithmetic: torch.dtype
    ) -> None:
        self._config, self._weights, self._arithmetic = config, weights, arithmetic

    def widen(self) -> bool:
        narrow, self._arithmetic = self._arithmetic != torch.float32, torch.float32
        return narrow

    def rewind(self, state: State, by: int) -> bool:
        return False

    def read(self, state: State | None, tokens: list[int], last: int) -> tuple[Tensor, State]:
        config, table = self._config, self._weights["embed_tokens.weight"]
        x = table[tokens].to(self._arithmetic) * math.sqrt(config.width)  # [tokens, width]
        start, pasts = state or (0, [x.new_zeros(k - 1, config.width) for k in config.kernels])
        x = self._add_positions(x, start + _FIRST_POSITION)
        kept = []
        for layer, (length, past) in enumerate(zip(config.kernels, pasts)):
            at = f"layers.{layer}."
            z = self._linear(f"{at}linear1", self._norm(f"{at}conv_layer_norm", x))
            z = F.glu(z) if config.glu else z
            inputs = torch.cat([past, z])
            kept.append(inputs[len(z) :].clone())
            taps = inputs.unfold(0, length, 1).unflatten(1, (config.heads, -1))  # [T, H, C/H, K]
            mixed = (taps @ self._filters(at, z, length)[..., None]).flatten(1)
            x = x + self._linear(f"{at}linear2", mixed)
            inner = self._linear(f"{at}fc1", self._norm(f"{at}final_layer_norm", x)).relu()
            x = x + self._linear(f"{at}fc2", inner)
        return self._output(x[-last:]).float(), (start + len(tokens), kept)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain, bias = (self._weights[f"{name}.{kind}"].to(x.dtype) for kind in ("weight", "bias"))
        return F.layer_norm(x, gain.shape, gain, bias)

    def _add_positions(self, x: Tensor, first: int) -> Tensor:
        if (learned := self._weights.get("embed_positions.weight")) is not None:
            return x + learned[first : first + len(x)].to(x.dtype)
        if not self._config.sinusoidal:
            return x
        half = self._config.width // 2
        rates = torch.exp(torch.arange(half, device=x.device) * -(math.log(10000) / (half - 1)))
        angles = torch.arange(first, first + len(x), device=x.device)[:, None] * rates
        waves = F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, self._config.width % 2))
        return x + waves.to(x.dtype)

    def _filters(self, at: str, z: Tensor, length: int) -> Tensor:
        """[T or 1, H, K]; the last tap is the current token."""
        fixed = self._weights.get(f"{at}conv.weight")
        filters = self._linear(f"{at}conv.weight_linear", z) if fixed is None else fixed.to(z.dtype)
        filters = filters.view(-1, self._config.heads, length)
        return filters.softmax(dim=-1) if self._config.softmax else filters

    def _output(self, x: Tensor) -> Tensor:
        if "adaptive_softmax.head.weight" not in self._weights:
            return self._linear(
                "embed_out" if "embed_out.weight" in self._weights else "embed_tokens", x
            )
        head = self._linear("adaptive_softmax.head", x).float().log_softmax(dim=-1)
        bands = sum(name.startswith("adaptive_softmax.tail.") for name in self._weights) // 2
        words = head.shape[1] - bands
        parts = [head[:, :words]]
        for band in range(bands):
            at = f"adaptive_softmax.tail.{band}."
            tail = self._linear(f"{at}2", self._linear(f"{at}0", x)).float().log_softmax(dim=-1)
            parts.append(tail + head[:, words + band, None])
        return torch.cat(parts, dim=1)
