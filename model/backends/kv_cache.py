"""The KV caches of all slots in one tensor, which grows with the texts.

A decode step runs on the tensor's first rows, so that its shapes stay fixed. Slots therefore move
between rows, but only when the set of running texts changes.
"""

import torch
from torch import Tensor

from mpu_compat.files.stored import zero_pages

from ..machine import vram
from ..networks.config import GPTConfig
from . import Limits

_LEAST_CAPACITY = {"cpu": 1024, "cuda": 256}  # tokens; RAM costs nothing until it is written


def rounded_rows(rows: int, most: int) -> int:
    return max(rows, min(1 << (rows - 1).bit_length(), most))


def rounded_length(length: int) -> int:
    """Rounds a length up to a multiple of 256, or of up to a quarter of it when it is long."""
    step = max(256, 1 << max(0, (length - 1).bit_length() - 3))
    return -(-length // step) * step


def make_room(old: Tensor, needed: int, room: float) -> Tensor:
    """Prepares to replace the KV cache `old` with one of `needed` bytes, and returns `old`.

    If `room` does not hold both, a copy in RAM is returned instead. The caller must keep no
    other reference to `old`, or its VRAM is not freed.
    """
    device = old.device
    if device.type != "cuda":
        return old
    if old.nbytes + needed > room:
        old = old.cpu()
    vram.release_idle_beyond(room - needed - old.nbytes * old.is_cuda, device)
    return old


def copy_tokens(source: Tensor, target: Tensor, length: int) -> None:
    """Copies `length` tokens of a KV cache.

    Between devices it copies a layer at a time, because torch stages the copy in a GPU buffer.
    """
    parts = [(source, target)] if source.device == target.device else zip(source, target)
    for old, new in parts:
        new[..., :length, :] = old[..., :length, :]


class KVCache:
    """Keeps a row free of NaN past its text's end, since a masked NaN still reaches the logits."""

    def __init__(
        self, config: GPTConfig, dtype: torch.dtype, device: torch.device, limits: Limits
    ) -> None:
        self._config, self._dtype, self._device, self._limits = config, dtype, device, limits
        self.tensor = self._zeros(0, 0)  # [layers, 2, rows, G, capacity, D]
        self._rows: dict[int, int] = {}  # by slot
        self._lengths: dict[int, int] = {}

    def _zeros(self, rows: int, capacity: int) -> Tensor:
        shape = self._config.cache_shape(rows, capacity)
        if self._device.type == "cpu":
            return zero_pages(shape, self._dtype)
        return torch.zeros(shape, dtype=self._dtype, device=self._device)

    def shape_for(self, lengths: list[int]) -> tuple[int, int]:
        """Returns the rows and the token capacity to allocate for texts of these lengths."""
        longest = max(_LEAST_CAPACITY[self._device.type], *lengths)
        capacity = min(self._config.context, self._limits.tokens, rounded_length(longest))
        return rounded_rows(len(lengths), self._limits.slots), capacity

    def view(self, slot: int, length: int) -> Tensor:
        row = self._rows[slot]
        return self.tensor[:, :, row : row + 1, :, :length]

    def reserve(self, slot: int, length: int) -> None:
        """Makes room for the slot to hold `length` tokens, which must be no fewer than now."""
        rows, capacity = self.tensor.shape[2], self.tensor.shape[4]
        if length > capacity or (slot not in self._rows and len(self._rows) == rows):
            self._reallocate([*(self._lengths | {slot: length}).values()])
        if slot not in self._rows:
            self._rows[slot] = min(set(range(self.tensor.shape[2])) - set(self._rows.values()))
        self._lengths[slot] = length

    def _reallocate(self, lengths: list[int]) -> None:
        rows, capacity = self.shape_for(lengths)
        needed = rows * capacity * self._config.values_per_token * self._dtype.itemsize
        self.tensor = make_room(self._take_tensor(), needed, self._limits.cache_bytes)
        tensor = self._zeros(rows, capacity)
        for row, (slot, length) in enumerate(self._lengths.items()):
            copy_tokens(self.view(slot, length), tensor[:, :, row : row + 1], length)
        self.tensor, self._rows = tensor, {slot: row for row, slot in enumerate(self._lengths)}

    def _take_tensor(self) -> Tensor:
        tensor, self.tensor = self.tensor, self._zeros(0, 0)
        return tensor

    def truncate(self, slot: int, length: int) -> None:
        if slot not in self._rows:
            return
        # Clear one extra position, which a CUDA graph capture may have written.
        self.view(slot, self._lengths[slot] + 1)[..., length:, :].zero_()
        self._lengths[slot] = length
        if not length:
            del self._rows[slot], self._lengths[slot]

    def copy(self, slot: int, source: int, length: int) -> None:
        self.truncate(slot, 0)
        self.reserve(slot, length)
        self.view(slot, length).copy_(self.view(source, length))

    def bring_forward(self, slots: list[int]) -> list[int]:
        """Move these slots to the first rows, in any order. Returns their rows."""
        rows = [self._rows[slot] for slot in slots]
        if max(rows) >= len(slots):
            free = set(range(len(slots))) - set(rows)
            for slot in (slot for slot, row in zip(slots, rows) if row >= len(slots)):
                self._swap(slot, free.pop())
        return [self._rows[slot] for slot in slots]

    def _swap(self, slot: int, row: int) -> None:
        other = next((other for other, held in self._rows.items() if held == row), -1)
        length = max(self._lengths[slot], self._lengths.get(other, 0)) + 1
        own, target = self.view(slot, length), self.tensor[:, :, row : row + 1, :, :length]
        saved = target.clone()
        target.copy_(own)
        own.copy_(saved)
        if other in self._rows:
            self._rows[other] = self._rows[slot]
        self._rows[slot] = row
