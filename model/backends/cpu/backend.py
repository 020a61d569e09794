"""The GPT network on the CPU kernels.

Prompts and new tokens go through the same kernels, several texts in one pass, so a text's logits
are the same to the bit however it was cut, cached or batched.
"""

import math
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from mpu_compat.files.stored import zero_pages
from mpu_compat.messages import Message

from ...networks.config import Config, GPTConfig
from ...networks.gpt import GPT
from .. import Backend, Feed, Limits
from . import attention, matmul, threads, tiles
from .layers import KernelHead, tile_int4
from .program import Program

_MAX_PASS = 44 * tiles.BLOCK  # tokens: enough to pay for packing the weights
_CHUNK_WORK = 3e10  # multiplications: well under a second
_LEAST_CAPACITY = 1024  # tokens; pages cost nothing until they are written
_TORCH_GRAIN = 32768  # from this many numbers on, torch wakes its threads
_OPTIONS = """
    activation eps sparsity norm positions gated query_groups channels_per_head biases
    embedding_norm qk_norm parallel_residual shared_norm output_norms embedding_scale
    position_offset rotary_override attention_scale attention_cap logit_cap
""".split()  # noqa: SIM905


class Kernels(Backend):
    name = Message("CPU kernels")
    repeats_exactly = True

    def __init__(self, network: GPT, limits: Limits) -> None:
        self.network, config = network, network.config
        super().__init__(config.context, limits, config.values_per_token)
        tile_int4(network)
        self._frequencies = {rope: f.numpy() for rope, f in network.rope_frequencies().items()}
        self._program, self._head = Program(network, _MAX_PASS), KernelHead(network.head)
        sizes = (shape for name, shape in config.shapes().items() if ".layers." in name)
        self._work = sum(math.prod(shape) for shape in sizes)  # for each token
        blocks = int(np.clip(_CHUNK_WORK / self._work, 48, _MAX_PASS)) // tiles.BLOCK
        self.chunk, self.shared_chunk = blocks * tiles.BLOCK, max(3, blocks // 8) * tiles.BLOCK
        self._caches: dict[int, Tensor] = {}  # by slot: [layers, 2, 1, G, capacity, D]

    @classmethod
    def supports(cls, config: Config) -> bool:
        return isinstance(config, GPTConfig) and config.options.issubset(_OPTIONS)

    def reset(self) -> None:
        self._caches.clear()

    def drop(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def keep(self, slot: int, source: int, length: int) -> None:
        if length and slot != source:
            self._copy(self._caches[source], self._reserve(slot, 0, length), length)
        elif slot in self._caches and self._caches[slot].shape[4] > 4 * max(
            length, _LEAST_CAPACITY
        ):
            self._reallocate(slot, length, length)

    def _reserve(self, slot: int, held: int, needed: int) -> Tensor:
        if slot not in self._caches or self._caches[slot].shape[4] < needed:
            self._reallocate(slot, held, needed)
        return self._caches[slot]

    def _reallocate(self, slot: int, held: int, needed: int) -> None:
        capacity = min(self.context, max(_LEAST_CAPACITY, 3 * needed // 2))
        cache = zero_pages(self.network.config.cache_shape(1, capacity), torch.float32)
        if held:
            self._copy(self._caches[slot], cache, held)
        self._caches[slot] = cache

    @staticmethod
    def _copy(source: Tensor, target: Tensor, length: int) -> None:
        target.numpy()[..., :length, :] = source.numpy()[
            ..., :length, :
        ]  # torch would wake threads

    def forward(self, feeds: list[Feed]) -> Tensor:
        table = []  # for each token: its place, its id, whether its logits are wanted
        for slot, start, tokens, wanted in feeds:
            end = start + len(tokens)
            if end > self.context:  # the kernels would write past the cache
                raise IndexError(f"{end} tokens do not fit the context")
            cache = self._reserve(slot, start, end)
            address, capacity = cache.data_ptr(), cache.shape[4]
            for position, token in enumerate(tokens, start):
                table.append((address, capacity, position, 0, token, position >= end - wanted))
        passes = range(0, len(table), _MAX_PASS)
        hidden = [self._run(np.array(table[at : at + _MAX_PASS], np.int64)) for at in passes]
        logits: Tensor = self._head(torch.from_numpy(np.concatenate(hidden)))
        return logits

    def _run(self, table: threads.Table) -> np.ndarray:
        program, config, count = self._program, self.network.config, len(table)
        places, wanted = table[:, :4], table[:, 5] == 1
        self._fill_inputs(table[:, 4], places[:, 2])
        run, longest = _mark_runs(places), int(places[:, 2].max()) + 1
        scratch = attention.scratch_floats(config.head_size, run, longest)
        threads.run(
            program.whole if wanted.any() else program.cache_only,
            places,
            count * self._work // config.layers,
            max(scratch, matmul.panel_floats(program.widest)),
        )
        hidden: np.ndarray = program.x.numpy()[:count][wanted]
        return hidden

    def _fill_inputs(self, tokens: threads.Table, positions: threads.Table) -> None:
        network, program, count = self.network, self._program, len(tokens)
        large = count * network.config.width >= _TORCH_GRAIN
        with threads.taking_all_cores() if large else nullcontext():
            ids = torch.from_numpy(tokens), torch.from_numpy(positions)
            program.x[:count] = network.look_up(*ids, torch.float32)
        for rotary, frequencies in self._frequencies.items():
            angles = positions[:, None].astype(np.float32) * frequencies
            cos_sin = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
            program.cos_sin[rotary].numpy()[:count] = np.concatenate(cos_sin, axis=1) * rotary.gain


def _mark_runs(places: threads.Table) -> int:
    """Fill in the length of each run of one text's tokens. Returns the longest."""
    caches, first = places[:, 0].tolist(), 0
    for end in range(1, len(caches) + 1):
        if (
            end == len(caches)
            or caches[end] != caches[first]
            or end - first == attention.LONGEST_RUN
        ):
            places[first, 3], first = end - first, end
    return int(places[:, 3].max())
