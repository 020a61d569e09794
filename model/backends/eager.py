"""The GPT network run by torch, operation by operation, on any device."""

import torch
from torch import Tensor

from model.networks.gpt import GPT
from mpu_compat.files.stored import zero_pages


class Eager:
    name = "torch"
    step_tokens = 1

    def __init__(self, network: GPT, arithmetic: torch.dtype, max_rows: int) -> None:
        self.network, self.arithmetic, self.max_rows = network, arithmetic, max_rows
        self.context = network.config.context
        self.device = network.word_embeddings.weight.device
        self.reset()

    def reset(self) -> None:
        self.lengths: list[int] = []
        self._adopt(self._zeros(0))

    def widen(self) -> bool:
        if self.arithmetic == torch.float32:
            return False
        self.arithmetic = torch.float32
        for vector in self.network.parameters():  # matrices are cast as they are used
            if vector.dim() == 1:
                vector.data = vector.data.float()
        self.reset()
        return True

    def _adopt(self, cache: Tensor) -> None:
        self.cache = cache  # [layers, 2, rows, heads, context, head size]

    def _zeros(self, rows: int) -> Tensor:
        # Not `empty`: a NaN in a masked slot would still reach the logits.
        shape = self.network.new_cache_shape(rows, self.context)
        if self.device.type == "cpu":
            return zero_pages(shape, self.arithmetic)
        return torch.zeros(shape, dtype=self.arithmetic, device=self.device)

    def capacity_for(self, rows: int) -> int:
        return max(rows, min(1 << (rows - 1).bit_length(), self.max_rows))

    def keep(self, prefixes: list[tuple[int, int]]) -> list[int]:
        old = self.cache
        if grow := len(prefixes) > old.shape[2]:
            self._adopt(self._zeros(self.capacity_for(len(prefixes))))
        moves = [(i, s, n) for i, (s, n) in enumerate(prefixes) if n and (grow or i != s)]
        if moves:
            targets, sources, lengths = map(list, zip(*moves))
            span = max(lengths)
            for new_layer, old_layer in zip(self.cache, old):  # by layer, to keep the copy small
                new_layer[:, targets, :, :span] = old_layer[:, sources, :, :span]
        self.lengths = [n for _, n in prefixes]
        return list(self.lengths)

    def extend(self, tokens: list[list[int]], last: int) -> Tensor:
        """Long rows are read one by one, so that uneven rows need no padding."""
        long = [len(new) > self.step_tokens for new in tokens]
        if all(long) or (any(long) and last > 1):
            hidden = [self._read(row, new, last) for row, new in enumerate(tokens)]
            return self._logits(torch.cat(hidden))
        for row, new in enumerate(tokens):
            if long[row]:
                self._read(row, new[:-1], 1)
        tokens = [new[-1:] if is_long else new for new, is_long in zip(tokens, long)]
        logits = self._step(tokens, last)
        self.lengths = [n + len(new) for n, new in zip(self.lengths, tokens)]
        return logits

    def _step(self, tokens: list[list[int]], last: int) -> Tensor:
        """All rows at once, each with at most `step_tokens` tokens."""
        inputs = torch.tensor([[new[0] for new in tokens], self.lengths])
        return self.decode(inputs.to(self.device, non_blocking=True), max(self.lengths) + 1)

    def decode(self, inputs: Tensor, span: int) -> Tensor:
        """One token for each row: `inputs` is [2, rows], ids then positions."""
        cache = self.cache[:, :, : inputs.shape[1], :, :span]
        return self._logits(self.network(inputs[0, :, None], inputs[1, :, None], cache, 1))

    def _read(self, row: int, tokens: list[int], last: int) -> Tensor:
        start, end = self.lengths[row], self.lengths[row] + len(tokens)
        ids = torch.tensor([tokens]).to(self.device, non_blocking=True)
        positions = torch.arange(start, end, device=self.device)[None]
        hidden: Tensor = self.network(
            ids, positions, self.cache[:, :, row : row + 1, :, :end], last
        )
        self.lengths[row] = end
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.network.head(hidden).float()
        if (centre := self.network.head_centre) is not None:
            logits += (hidden.float() @ centre)[..., None]
        return logits
