"""AdamW over float32 weights, with clipping and a schedule."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mpu_compat.messages import Message

from ...checkpoints.record import Tensors, Weight
from ...errors import ModelError
from ..options import Options

_RATE_FACTORS = {"time_decay": 2.0, "time_first": 3.0}  # as RWKV-LM trains them
_MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(options: Options, peak: float, warmup: int, steps: int, done: int) -> float:
    """Returns the learning rate for the next step, after `done` of `steps` steps."""
    if done < warmup:
        return peak * (done + 1) / warmup
    final, share = options.final_learning_rate, (done - warmup) / max(1, steps - warmup)
    match options.schedule:
        case "constant":
            return peak
        case "inverse-sqrt":
            return peak * math.sqrt(max(1, warmup) / (done + 1))
        case "exponential" if final and peak:
            return float(peak * (final / peak) ** share)
        case "cosine":
            return final + (peak - final) * (1 + math.cos(math.pi * share)) / 2
    return peak + (final - peak) * share


class Optimiser:
    def __init__(self, weights: dict[str, nn.Parameter], options: Options, decay_all: bool) -> None:
        """Weight decay applies only to matrices, unless `decay_all` is set."""
        self._weights, self._limit = weights, options.max_grad_norm or math.inf
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, weight in weights.items():
            decay = options.weight_decay if decay_all or weight.dim() == 2 else 0.0
            factor = _RATE_FACTORS.get(name.rpartition(".")[2], 1.0)
            groups.setdefault((decay, factor), []).append(weight)
        self._adam = torch.optim.AdamW(
            [{"params": p, "weight_decay": d, "factor": f} for (d, f), p in groups.items()],
            betas=(options.adam_beta1, options.adam_beta2),
            eps=options.adam_epsilon,
            fused=True,  # the fused kernel needs no memory beyond the moments
        )
        for weight in weights.values():  # allocated now, so that no step runs out of memory halfway
            moments = {kind: torch.zeros_like(weight) for kind in _MOMENTS}
            self._adam.state[weight] = {"step": weight.new_zeros(()), **moments}

    def step(self, rate: float, scale: float) -> float | None:
        """Divides the gradients by `scale`, clips them and updates the weights.

        Returns the gradient norm. If that is not finite, it changes nothing and returns None.
        """
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients)) / scale
        if not math.isfinite(norm):
            return None
        if (factor := min(1.0, self._limit / (norm + 1e-6)) / scale) != 1:
            for gradient in gradients:
                gradient *= factor
        for group in self._adam.param_groups:
            group["lr"] = rate * group["factor"]
        self._adam.step()
        return norm

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self._weights.items():
            yield name, weight
            moments = self._adam.state[weight]
            yield from ((f"{name}/{kind}", moment) for kind, moment in moments.items())

    def state(self) -> Tensors:
        return {name: Weight.in_memory(tensor) for name, tensor in self._tensors()}

    def restore(self, state: Tensors) -> None:
        """Loads the weights and moments one tensor at a time, so resuming needs no extra memory."""
        for name, tensor in self._tensors():
            if name not in state or state[name].shape != tensor.shape:
                raise ModelError(
                    Message(
                        "The latest checkpoint's {} does not fit this run. Remove that checkpoint "
                        "to resume from the one before it.",
                        name,
                    )
                )
            tensor.detach().copy_(state[name].read())
