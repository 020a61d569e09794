"""Activation-aware quantisation, calibrated by a forward pass over a few random tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpu_compat.layers import linear

from ..checkpoints.record import Weight
from ..networks.config import Config, GPTConfig
from ..networks.formats import Head
from ..networks.quantised import Int4Linear, Int8Linear

_TOKENS = 64
_MAX_HEAD_KL = 0.003  # the KL divergence that an int8 head may cause on the random tokens
_MIN_IMPORTANCE = 0.05  # relative to the mean; with so few tokens, many inputs are zero by chance


def random_hidden_states(network: Any) -> Tensor:
    """Runs the network on random tokens and returns the final hidden states, [tokens, width]."""
    config, generator = network.config, torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab, (1, min(_TOKENS, config.context)), generator=generator)
    hidden: Tensor = network(tokens.to(network.device))[0]
    return hidden.float().nan_to_num(0, 0, 0)


class PendingInt4(nn.Module):
    """Stands in for a layer until its first input comes, and only then reads the layer's weights.

    One forward pass thus loads the network a matrix at a time. Each is quantised so that the error
    is smallest for the input channels with large activations. On GPT-2 that removes nearly half of
    the KL divergence.
    """

    def __init__(
        self,
        read: Callable[[], tuple[Tensor, Tensor | None]],
        replace: Callable[[Int4Linear], None],
    ) -> None:
        super().__init__()
        self._read, self._replace = read, replace

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._read()
        self._replace(Int4Linear(weight, bias, x.device, _importance_of(x)))
        return linear(x, weight.to(x.device), bias)


class Observed(nn.Module):
    """Stands in for a layer, and keeps only the importance of its inputs."""

    importance: Tensor

    def __init__(self, weight: Weight, bias: Weight | None) -> None:
        super().__init__()
        self._weight, self._bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        self.importance = _importance_of(x)
        return linear(x, self._weight.read(), self._bias.read().float() if self._bias else None)


def _importance_of(x: Tensor) -> Tensor:
    squares = x.flatten(0, -2).double().nan_to_num(0, 0, 0).square().mean(dim=0)
    return (squares / (squares.mean() + 1e-30)).float() + _MIN_IMPORTANCE


def quantises_head(config: Config, device: torch.device) -> bool:
    """Whether a quantised model also gets an int8 head.

    That is faster, but it is a second copy of a tied embedding, which takes too much VRAM with the
    large vocabularies of the families after GPT-2.
    """
    return isinstance(config, GPTConfig) and (device.type == "cpu" or config.is_like_gpt2)


def quantise_head(network: Any, hidden: Tensor) -> None:
    """Gives the network an int8 head, unless that changes its predictions for `hidden` too much.

    A few outlier dimensions of the hidden state would amplify the quantisation error. So the mean
    hidden state's exact logits become a bias, and the mean row of the weights stays exact too. As
    in SmoothQuant, each column is scaled up and the final norm divides that dimension by the same
    factor, so the columns that matter most use more of each row's 8-bit range.
    """
    norm, exact = network.transformer.final_layernorm, network.head
    weight = exact.linear.weight
    mean, some_rows = hidden.mean(dim=0), weight[:: max(1, len(weight) // 1024)].float()
    centre = some_rows.mean(dim=0)
    scales = ((hidden.std(dim=0, correction=0) + 1e-6) / (some_rows.std(dim=0) + 1e-6)).sqrt()
    # No column may grow far past the typical one, or it alone would set every row's scale.
    room = (some_rows.std(dim=0).median() + 1e-6) / (some_rows.std(dim=0) + 1e-6)
    scales = torch.minimum(scales / scales.median(), 2 * room).clamp(1, 1000)

    bias = mean.new_empty(len(weight))
    for chunk, chunk_bias in zip(weight.split(256), bias.split(256)):
        torch.mv(chunk.float(), mean, out=chunk_bias)
    if exact.linear.bias is not None:
        bias += exact.linear.bias
    int8 = Int8Linear(weight, None, weight.device, lambda chunk: chunk.sub_(centre).mul_(scales))
    head = Head(int8, centre * scales, exact.cap)
    if can_shift := getattr(norm, "bias", None) is not None:
        int8.bias, inputs = bias, (hidden - mean) / scales
    else:  # The norm has no bias to subtract the mean, so the head's bias cancels its product.
        int8.bias, inputs = bias - Head(int8, head.centre)(mean / scales), hidden / scales
    if _divergence(exact(hidden[-_TOKENS // 4 :]), head(inputs[-_TOKENS // 4 :])) > _MAX_HEAD_KL:
        return
    network.head = head
    norm.weight.data = (norm.weight / scales).to(norm.weight.dtype)
    if can_shift:
        norm.bias.data = ((norm.bias - mean) / scales).to(norm.bias.dtype)


def _divergence(exact: Tensor, quantised: Tensor) -> float:
    """Returns the mean KL divergence between the distributions of two sets of logits."""
    logs = quantised.log_softmax(-1), exact.log_softmax(-1)
    return float(F.kl_div(*logs, reduction="batchmean", log_target=True))
