"""What all our networks have in common."""

import torch
from torch import Tensor, nn

from .formats import Head


class Network(nn.Module):
    """Tokens to hidden states, and `head` from those to logits.

    Called with tokens alone, it reads whole texts and can be trained. With a cache, it continues
    the texts that the cache holds, and adds the new tokens to it in place. A cache of zeros is
    empty. No shape depends on the positions, so a step can be replayed as a CUDA graph.
    """

    head: Head

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        cache: Tensor | None = None,
        last: int | None = None,
    ) -> Tensor:
        """[rows, tokens] to [rows, last or tokens, width]. `positions` go with a cache."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self.hidden_states(tokens, positions, cache, last or tokens.shape[1])

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, cache: Tensor | None, last: int
    ) -> Tensor:
        raise NotImplementedError

    def stack(self) -> nn.ModuleList:
        """Its blocks, in order."""
        raise NotImplementedError

    @property
    def arithmetic(self) -> torch.dtype:
        """Vectors are kept in the type to compute in. Matrices are cast to it as they are used."""
        return next(weight.dtype for weight in self.parameters() if weight.dim() == 1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def use_float32(self) -> bool:
        """Compute in float32 from now on. False if it did so already."""
        if self.arithmetic == torch.float32:
            return False
        self.compute_in(torch.float32)
        return True

    def compute_in(self, dtype: torch.dtype) -> None:
        for weight in self.parameters():
            if weight.dim() != 2:
                weight.data = weight.data.to(dtype)
