"""What all our networks have in common."""

import torch
from torch import Tensor, nn

from .formats import Head


class Network(nn.Module):
    """Maps tokens to hidden states. `head` maps those to logits.

    Called with tokens alone, it processes whole texts and can be trained. With a KV cache or
    recurrent state in `cache`, it continues those texts and updates `cache` in place. A cache of
    zeros is empty. No shape depends on the positions, so a step can be replayed as a CUDA graph.
    """

    head: Head

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        cache: Tensor | None = None,
        last: int | None = None,
    ) -> Tensor:
        """Maps ids [rows, tokens] to [rows, last or tokens, width]. A cache needs `positions`."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self.hidden_states(tokens, positions, cache, last or tokens.shape[1])

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, cache: Tensor | None, last: int
    ) -> Tensor:
        raise NotImplementedError

    def stack(self) -> nn.ModuleList:
        """Returns the network's blocks, in order."""
        raise NotImplementedError

    @property
    def arithmetic(self) -> torch.dtype:
        """The compute type. Vectors are stored in it, and matrices are cast to it on use."""
        return next(weight.dtype for weight in self.parameters() if weight.dim() == 1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def use_float32(self) -> bool:
        """Switches the compute type to float32. Returns False if it was float32 already."""
        if self.arithmetic == torch.float32:
            return False
        self.compute_in(torch.float32)
        return True

    def compute_in(self, dtype: torch.dtype) -> None:
        for weight in self.parameters():
            if weight.dim() != 2:
                weight.data = weight.data.to(dtype)
