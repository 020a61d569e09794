"""The host side of sample.cu. The kernel reads draws and writes choices in pinned host memory."""

import struct
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..draws import LEAST_TEMPERATURE, NO_IDS, Choice, Draw
from ..sampling import unpack
from .gpu import CudaGpu
from .kernels import Source

Place = tuple[int, int, int]  # a KV cache's address, its capacity, and a position in it
NOWHERE: Place = (0, 0, 0)
SOURCE = Source("sample")
MOST_ALTERNATIVES = 20
_DRAW = struct.Struct("<4q d 4i 5f 6i 4x")
_THREADS = 1024


class Sampler:
    def __init__(self, gpu: CudaGpu, logits: Tensor, places: Tensor) -> None:
        """The token sampled from each row of `logits` is written to that row of `places`."""
        self._gpu, self._logits, self._places = gpu, logits, places
        self._rows, self._vocab = logits.shape
        self._listed = min(MOST_ALTERNATIVES, self._vocab)
        self._candidates = gpu.empty(self._rows, self._vocab, 2)
        self._results = gpu.on_host(self._rows, 3 + 2 * self._listed)
        self._table = self._results.numpy()
        self._make_room(1 << 16)

    def _make_room(self, words: int) -> None:
        inputs, kernel = (
            self._gpu.on_host(words, dtype=torch.int32),
            self._gpu.kernel(SOURCE, "sample"),
        )

        def sample() -> Tensor:
            buffers = self._logits, self._vocab, self._candidates, self._places, self._results
            kernel(self._rows, _THREADS, inputs, *buffers, self._listed)
            return self._results

        self._replay, self._words = self._gpu.recorder()(sample), inputs.numpy()
        self._gpu.mark()()  # wait for the capture's warm-up run before its inputs are overwritten

    def start(self, draws: list[Draw], places: list[Place]) -> Callable[[], list[Choice | None]]:
        """Queues the sampler. Call the returned function for the choices before starting again."""
        table, lists, end = [], [], self._rows * _DRAW.size // 4
        for draw, place in zip(draws, places, strict=True):
            edits, offsets = draw.edits, [end]
            amounts = edits.amounts.view(np.int32)
            allowed = NO_IDS if edits.allowed is None else edits.allowed
            for part in (edits.scaled, edits.shifted, amounts, edits.banned, allowed):
                if len(part):
                    lists.append(part)
                offsets.append(end := end + len(part))
            table.append(_DRAW.pack(*place, 0, *self._options(draw), *offsets))
        if end > len(self._words):
            self._make_room(2 * end)
        packed = np.frombuffer(b"".join(table).ljust(self._rows * _DRAW.size, b"\0"), np.int32)
        np.concatenate([packed, *lists], out=self._words[:end], casting="unsafe")
        self._replay()
        wait = self._gpu.mark()

        def choices() -> list[Choice | None]:
            wait()
            return unpack(self._table[: len(draws)].tolist(), draws)

        return choices

    def _options(self, draw: Draw) -> tuple[float, ...]:
        settings = draw.settings
        return (
            draw.uniform,
            True,
            settings.takes_likeliest,
            settings.top_k if settings.top_k < self._vocab else 0,
            -1 if draw.alternatives is None else min(draw.alternatives, self._listed),
            draw.edits.factor,
            max(settings.temperature, LEAST_TEMPERATURE),
            max(settings.top_p, 1e-30) if 0 < settings.top_p < 1 else 0,
            settings.min_p,
            max(settings.typical_p, 1e-30) if 0 < settings.typical_p < 1 else 0,
        )
