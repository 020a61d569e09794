"""Cross-entropy a chunk of tokens at a time, so that the logits of a whole batch never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...networks.formats import Linear
from ..learners.lora import input_gradient, product

_LEAST_EXPONENT = -50.0  # a smaller probability changes nothing, and subnormals slow a CPU down


@dataclass(frozen=True)
class Loss:
    head: nn.Module  # from hidden states to logits
    chunk: int  # tokens
    arithmetic: torch.dtype
    smoothing: float = 0.0
    cap: float | None = None  # a soft cap on the logits of a linear head

    def of_each(
        self, hidden: Tensor, targets: Tensor, gradient_scale: float | None = None
    ) -> Tensor:
        """Returns each token's loss. `targets` is [tokens], or [tokens, draws] for their mean.

        If `gradient_scale` is given, it also backpropagates their sum multiplied by that.
        """
        targets = targets.view(len(hidden), -1)
        plain = isinstance(self.head, Linear | nn.Linear)
        chunks = -(-len(hidden) // self.chunk)
        pairs = list(zip(hidden.detach().chunk(chunks), targets.chunk(chunks)))
        losses, gradients = zip(
            *(self._by_hand if plain else self._by_autograd)(pairs, gradient_scale)
        )
        if gradient_scale is not None:
            hidden.backward(torch.cat(gradients).to(hidden.dtype))
        return torch.cat(losses)

    def _by_autograd(
        self, chunks: list[tuple[Tensor, Tensor]], gradient_scale: float | None
    ) -> list[Any]:
        results = []
        for hidden, targets in chunks:
            hidden.requires_grad_(gradient_scale is not None)
            mixed = self.arithmetic != torch.float32
            with torch.autocast(hidden.device.type, self.arithmetic, enabled=mixed):
                logits = self.head(hidden).float()
            logprobs = logits.log_softmax(dim=1)
            loss = -logprobs.gather(1, targets).mean(dim=1) * (1 - self.smoothing)
            if self.smoothing:
                loss = loss - logprobs.mean(dim=1) * self.smoothing
            if gradient_scale is not None:
                (loss.sum() * gradient_scale).backward()
            results.append((loss.detach(), hidden.grad))
        return results

    @torch.no_grad()
    def _by_hand(
        self, chunks: list[tuple[Tensor, Tensor]], gradient_scale: float | None
    ) -> list[Any]:
        """Returns each chunk's losses and input gradient for a linear head, without autograd.

        One buffer holds a chunk's logits and then their gradient.
        """
        head: Any = self.head
        longest, vocab = len(chunks[0][0]), len(head.weight)
        buffer = head.weight.new_empty(longest, vocab, dtype=self.arithmetic)
        results: list[Any] = []
        for hidden, targets in chunks:
            hidden, chunk_buffer = hidden.to(self.arithmetic), buffer[: len(hidden)]
            logits = product(head, hidden, chunk_buffer).float()
            if self.cap:
                cap_slope = 1 - logits.div_(self.cap).tanh_().square()
                logits *= self.cap
            logits -= logits.amax(dim=1, keepdim=True)
            target_logits = logits.gather(1, targets).mean(dim=1, keepdim=True)
            target_logits *= 1 - self.smoothing
            if self.smoothing:
                target_logits += logits.mean(dim=1, keepdim=True) * self.smoothing
            probabilities = logits.clamp_(min=_LEAST_EXPONENT).exp_()
            totals = probabilities.sum(dim=1, keepdim=True)
            loss = (totals.log() - target_logits)[:, 0]
            if gradient_scale is None:
                results.append((loss, None))
                continue
            probabilities *= gradient_scale / totals
            if self.smoothing:
                probabilities -= gradient_scale * self.smoothing / vocab
            for_a_draw = -gradient_scale * (1 - self.smoothing) / targets.shape[1]
            probabilities.scatter_add_(1, targets, totals.new_full(targets.shape, for_a_draw))
            if self.cap:
                probabilities *= cap_slope
            gradient = chunk_buffer.copy_(probabilities)
            _add_own_gradients(head, gradient, hidden)
            results.append((loss, input_gradient(head, gradient)))
        return results


def _add_own_gradients(head: Any, gradient: Tensor, hidden: Tensor) -> None:
    for weight in head.parameters():
        if not weight.requires_grad:
            continue
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if weight.dim() == 1:
            weight.grad += gradient.sum(dim=0, dtype=weight.dtype)
        elif gradient.dtype == weight.dtype:
            weight.grad.addmm_(gradient.T, hidden)
        else:
            weight.grad += gradient.T @ hidden
