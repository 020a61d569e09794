"""The interface between the scheduler and the code that runs a network.

A backend keeps each text's KV cache in a numbered slot. It never chooses slots or compares texts.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mpu_compat.messages import Message

from ..networks.config import Config
from .draws import Choice, Draw
from .sampling import choose

CoresFor = Callable[[int], AbstractContextManager[object]]  # given the number of tokens
_FULL_CHUNKS_UNTIL = 4096  # tokens into a text
_LEAST_CHUNK = 12


@dataclass(frozen=True)
class Limits:
    rows: int = 8  # the largest batch size
    slots: int = 12  # KV caches kept at once, including those of the running rows
    cache_bytes: float = math.inf
    tokens: int = sys.maxsize  # the longest sequence, if memory cannot hold the whole context
    chunk: int = sys.maxsize  # the most prefill tokens in one step
    logits: int = 256  # the most tokens of one feed that get logits in one step


class Feed(NamedTuple):
    """`tokens` follow the `start` tokens that `slot` holds; the last `wanted` need logits."""

    slot: int
    start: int
    tokens: list[int]
    wanted: int


class Backend(ABC):
    name: str
    arithmetic = torch.float32
    repeats_exactly = False  # a row's logits are bit-identical in any batch
    chunk: int  # the most tokens to prefill in one step
    shared_chunk: int  # the same limit while another task is waiting to decode

    def __init__(self, context: int, limits: Limits, values_per_token: int) -> None:
        """`values_per_token` is the KV cache's size per token, or 0 for a fixed-size state."""
        self.context = min(context, limits.tokens)
        self.limits, self._values_per_token = limits, values_per_token
        self._cores_for: CoresFor = nullcontext

    @classmethod
    def supports(cls, config: Config) -> bool:
        """Returns whether this backend can run the network. Only kernel backends refuse any."""
        return True

    def with_kernel_layers(self, cores_for: CoresFor) -> Self:
        """Records that the torch network's linear layers now run on the CPU kernels."""
        self.name, self._cores_for = Message("{} on CPU kernels", self.name), cores_for
        return self

    @abstractmethod
    def forward(self, feeds: list[Feed]) -> Tensor:
        """Returns float32 logits [all the wanted tokens, vocab], in the order of the feeds."""

    def step(self, feeds: list[Feed], draws: list[Draw]) -> list[Choice | None]:
        """Runs the feeds and samples a token for each one that wants logits.

        A choice is None if its row's logits are not finite.
        """
        return choose(self.forward(feeds), draws)

    @abstractmethod
    def keep(self, slot: int, source: int, length: int) -> None:
        """Sets `slot` to the first `length` cached tokens of `source`, which may be `slot`.

        With a length of 0, neither slot needs to exist.
        """

    def can_rewind(self, slot: int) -> bool:
        """Whether `keep` can take fewer tokens from this slot than it holds."""
        return True

    @abstractmethod
    def drop(self, slot: int) -> None:
        """Empty the slot, and free its memory where that is possible."""

    @abstractmethod
    def reset(self) -> None:
        """Drop every slot, whatever state an exception has left it in."""

    def chunk_at(self, position: int, shared: bool) -> int:
        """Returns the prefill chunk size, which shrinks with position to bound attention's cost."""
        chunk = self.shared_chunk if shared else self.chunk
        if not self._values_per_token:
            return chunk
        chunk = min(chunk, self.limits.chunk)
        return max(min(chunk, _LEAST_CHUNK), chunk // (1 + position // _FULL_CHUNKS_UNTIL))

    def has_room(self, lengths: list[int]) -> bool:
        """Whether KV caches of these lengths fit in the memory that was planned for them."""
        size = self._tokens_allocated(lengths) * self._values_per_token * self.arithmetic.itemsize
        return size <= self.limits.cache_bytes

    def _tokens_allocated(self, lengths: list[int]) -> int:
        return sum(lengths)

    def diagnose(self, error: Exception) -> Exception:
        """Returns what to report about a step that raised `error`."""
        return error

    def use_float32(self) -> bool:
        """Resets the backend and switches it to float32. Returns False if it was in float32."""
        return False


def chunks_for(device: torch.device) -> tuple[int, int]:
    """Returns `Backend.chunk` and `Backend.shared_chunk` for a torch backend on this device."""
    return (512, 64) if device.type == "cpu" else (1024, 256)


def is_finite(logits: Tensor) -> bool:
    """Returns whether each row's largest logit is finite.

    On the CPU it uses numpy, to avoid waking torch's thread pool.
    """
    if logits.device.type == "cpu":
        return bool(np.isfinite(logits.numpy().max(-1)).all())
    return bool(logits.amax(-1).isfinite().all())


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises out-of-memory errors by message too, since torch has a type only for the GPU's."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error)
        for words in ("allocate memory", "not enough memory", "out of memory", "WinError 1455")
    )


def is_gpu_lost(failure: str) -> bool:
    """Whether torch's error is one after which CUDA refuses all work until the process ends."""
    causes = ("illegal", "misaligned address", "launch failure", "launch timed out", "-side assert")
    return any(words in failure for words in causes)
