"""Networks whose cache is a state of a fixed size: RWKV and LightConv."""

import torch
from torch import Tensor

from ..networks.lightconv import LightConv
from ..networks.rwkv import RWKV
from . import Backend, Feed, Limits, chunks_for


class Recurrent(Backend):
    name = "torch"

    def __init__(self, network: RWKV | LightConv, limits: Limits) -> None:
        super().__init__(network.config.context, limits, values_per_token=0)
        self.network, self.device = network, network.device
        self.chunk, self.shared_chunk = chunks_for(self.device)
        self._empty = torch.zeros(network.config.cache_values, device=self.device)
        self._states: dict[int, Tensor] = {}  # never changed in place, so slots can share one

    def reset(self) -> None:
        self._states.clear()

    def use_float32(self) -> bool:
        if changed := self.network.use_float32():
            self.reset()
        return changed

    def can_rewind(self, slot: int) -> bool:
        return False

    def keep(self, slot: int, source: int, length: int) -> None:
        self._states[slot] = self._states[source] if length else self._empty

    def drop(self, slot: int) -> None:
        self._states.pop(slot, None)

    def forward(self, feeds: list[Feed]) -> Tensor:
        """Batches the feeds that have the same number of tokens and of wanted logits."""
        groups: dict[tuple[int, int], list[Feed]] = {}
        for feed in feeds:
            groups.setdefault((len(feed.tokens), feed.wanted), []).append(feed)
        logits: dict[int, Tensor] = {}
        with self._cores_for(max(count * len(group) for (count, _), group in groups.items())):
            for group in groups.values():
                logits |= {feed.slot: rows for feed, rows in zip(group, self._run(group))}
            return torch.cat([logits[feed.slot] for feed in feeds])

    def _run(self, feeds: list[Feed]) -> Tensor:
        """Runs feeds of one shape as a batch, and returns logits [feeds, wanted, vocab]."""
        inputs = torch.tensor([[feed.start, *feed.tokens] for feed in feeds])
        inputs = inputs.to(self.device, non_blocking=True)
        states = torch.stack([self._states[feed.slot] for feed in feeds])
        logits = self._advance(inputs, states, feeds[0].wanted)
        self._states |= {feed.slot: state for feed, state in zip(feeds, states)}
        return logits

    def _advance(self, inputs: Tensor, states: Tensor, wanted: int) -> Tensor:
        """A row of `inputs` is its first position, then its tokens. `states` change in place."""
        tokens = inputs[:, 1:]
        positions = inputs[:, :1] + torch.arange(tokens.shape[1], device=self.device)
        hidden = self.network(tokens, positions, states, wanted or 1)
        if not wanted:
            return torch.empty(len(inputs), 0, self.network.config.vocab, device=self.device)
        logits: Tensor = self.network.head(hidden)
        return logits
