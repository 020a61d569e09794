"""The GPT network run by torch, operation by operation, on any device."""

import torch
from torch import Tensor

from ..networks.gpt import GPT
from . import Backend, Feed, Limits, chunks_for
from .kv_cache import KVCache


class Eager(Backend):
    name = "torch"

    def __init__(self, network: GPT, limits: Limits) -> None:
        self.network, self.device, config = network, network.device, network.config
        super().__init__(config.context, limits, config.values_per_token)
        self.chunk, self.shared_chunk = chunks_for(self.device)
        self.reset()

    def reset(self) -> None:
        self.arithmetic = self.network.arithmetic
        self.cache = KVCache(self.network.config, self.arithmetic, self.device, self.limits)

    def use_float32(self) -> bool:
        if changed := self.network.use_float32():
            self.reset()
        return changed

    def keep(self, slot: int, source: int, length: int) -> None:
        if length and slot != source:
            self.cache.copy(slot, source, length)
        else:
            self.cache.truncate(slot, length)

    def drop(self, slot: int) -> None:
        self.cache.truncate(slot, 0)

    def _tokens_allocated(self, lengths: list[int]) -> int:
        rows, capacity = self.cache.shape_for(lengths)
        return rows * capacity

    def forward(self, feeds: list[Feed]) -> Tensor:
        """Decodes all single-token feeds as one batch, and prefills each longer feed unpadded."""
        for feed in feeds:
            self.cache.reserve(feed.slot, feed.start + len(feed.tokens))
        logits = {feed.slot: self._prefill(feed) for feed in feeds if len(feed.tokens) > 1}
        if singles := [feed for feed in feeds if len(feed.tokens) == 1]:
            rows = self.cache.bring_forward([feed.slot for feed in singles])
            by_row = [feed for _, feed in sorted(zip(rows, singles))]
            decoded = self._decode([f.tokens[0] for f in by_row], [f.start for f in by_row])
            logits |= {feed.slot: row[: feed.wanted] for feed, row in zip(by_row, decoded)}
        return torch.cat([logits[feed.slot] for feed in feeds])

    def _prefill(self, feed: Feed) -> Tensor:
        end = feed.start + len(feed.tokens)
        tokens = torch.tensor([feed.tokens]).to(self.device, non_blocking=True)
        positions = torch.arange(feed.start, end, device=self.device)[None]
        hidden = self.network(tokens, positions, self.cache.view(feed.slot, end), feed.wanted or 1)
        if not feed.wanted:
            return torch.empty(0, self.network.config.vocab, device=self.device)
        logits: Tensor = self.network.head(hidden)[0]
        return logits

    def _decode(self, tokens: list[int], positions: list[int]) -> Tensor:
        inputs = torch.tensor([tokens, positions]).to(self.device, non_blocking=True)
        return self.decode(inputs, max(positions) + 1)

    def decode(self, inputs: Tensor, span: int) -> Tensor:
        """Returns logits [rows, 1, vocab] for the KV cache's first rows.

        `inputs` is [2, rows]: the token ids, then their positions.
        """
        cache = self.cache.tensor[:, :, : inputs.shape[1], :, :span]
        hidden = self.network(inputs[0, :, None], inputs[1, :, None], cache)
        logits: Tensor = self.network.head(hidden)
        return logits
