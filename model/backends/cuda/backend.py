"""The GPT network on the CUDA kernels.

A step of up to 16 tokens, from any texts, is one CUDA graph. The sampler writes its tokens to that
graph's input buffer, so the next step is queued before the host has seen them and overlaps with the
host's work. If the scheduler then asks for a different step, the queued one has only written past
the ends of the texts, which does no harm.
"""

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from mpu_compat.messages import Message

from ...networks.config import Config, GPTConfig
from ...networks.gpt import GPT
from .. import Backend, Feed, Limits, chunks_for
from ..draws import Choice, Draw
from ..kv_cache import copy_tokens, make_room, rounded_length
from . import crashes, tuning
from .attention import LARGEST_HEAD, padded_size
from .gpu import CudaGpu
from .kernels import PLACE_FIELDS
from .sampler import MOST_ALTERNATIVES, NOWHERE, Place, Sampler
from .step import Step

ROW_COUNTS = [1, 2, 4, 8, 16]  # the batch sizes that have a CUDA graph
_MOST_ROWS = ROW_COUNTS[-1]
_OPTIONS = """
    activation eps sparsity norm positions gated query_groups channels_per_head biases
    embedding_norm qk_norm parallel_residual shared_norm output_norms embedding_scale
    position_offset rotary_override attention_scale attention_cap logit_cap
""".split()  # noqa: SIM905


class Fused(Backend):
    name = Message("CUDA kernels")

    def __init__(self, network: GPT, limits: Limits, arithmetic: torch.dtype, gpu: CudaGpu) -> None:
        """`network` has float32 vectors. KV caches and cuBLAS's inputs use `arithmetic`."""
        self.network, self.gpu, config = network, gpu, network.config
        padded = config.values_per_token // config.head_size * padded_size(config.head_size)
        super().__init__(config.context, limits, padded)
        self.chunk, self.shared_chunk = chunks_for(torch.device("cuda"))
        self._caches: dict[int, Tensor] = {}  # by slot: [layers, 2, 1, G, capacity, padded D]
        self._ahead: list[Feed] = []  # the step queued ahead, whose output goes to `logits`
        with gpu.active(), torch.inference_mode():
            self.places = gpu.empty(_MOST_ROWS, PLACE_FIELDS, dtype=torch.int64)
            self.logits = gpu.empty(_MOST_ROWS, config.vocab)
            self.sampler = Sampler(gpu, self.logits, self.places)
            self._compute_in(arithmetic)

    @classmethod
    def supports(cls, config: Config) -> bool:
        return (
            isinstance(config, GPTConfig)
            and config.options.issubset(_OPTIONS)
            and config.head_size <= LARGEST_HEAD
        )

    def _compute_in(self, arithmetic: torch.dtype) -> None:
        step, record = Step(self.gpu, self.network, arithmetic), self.gpu.recorder()
        tuning.tune(step.products, step.matrices, ROW_COUNTS)

        def decode(rows: int) -> Tensor:
            x = step.run_blocks(self.places[:rows], step.attention.of_rows)
            return step.logits(x, out=self.logits[:rows])

        self.places.zero_()  # capture runs a step, which must not write to a KV cache
        graphs = {rows: record(partial(decode, rows)) for rows in ROW_COUNTS}
        self._graphs, self.kernels, self.arithmetic = graphs, step, arithmetic

    def use_float32(self) -> bool:
        if self.arithmetic == torch.float32:
            return False
        self.reset()
        with self.gpu.active():
            self._compute_in(torch.float32)
        return True

    def reset(self) -> None:
        self._caches.clear()
        self._ahead = []
        with suppress(torch.AcceleratorError), self.gpu.active():  # `diagnose` reports a lost GPU
            self.gpu.mark()()  # an interrupted sampler may still be reading the host's memory

    def drop(self, slot: int) -> None:
        self._caches.pop(slot, None)
        self._ahead = []

    def keep(self, slot: int, source: int, length: int) -> None:
        self._ahead = []
        self._resize(slot, source, length, length)

    def diagnose(self, error: Exception) -> Exception:
        return crashes.loss_of(self.gpu) or error

    def _capacity_for(self, length: int) -> int:
        return min(self.context, rounded_length(max(1, length)))

    def _tokens_allocated(self, lengths: list[int]) -> int:
        return sum(map(self._capacity_for, lengths))

    def _resize(self, slot: int, source: int, held: int, needed: int) -> None:
        """Sizes `slot` for `needed` tokens, and fills it with the first `held` of `source`."""
        config, capacity, caches = self.network.config, self._capacity_for(needed), self._caches
        if slot not in caches or caches[slot].shape[4] != capacity:
            shape = *config.cache_shape(1, capacity)[:-1], padded_size(config.head_size)
            size = math.prod(shape) * self.arithmetic.itemsize
            if slot != source or not held:
                caches[slot] = self.gpu.empty(0)
            others = sum(cache.nbytes for number, cache in caches.items() if number != slot)
            old = make_room(caches.pop(slot), size, self.limits.cache_bytes - others)
            caches[slot] = self.gpu.empty(*shape, dtype=self.arithmetic)
            if held and slot == source:
                copy_tokens(old, caches[slot], held)
        if held and slot != source:
            copy_tokens(caches[source], caches[slot], held)

    def _place(self, slot: int, position: int) -> Place:
        cache = self._caches[slot]
        return cache.data_ptr(), cache.shape[4], position

    def _table(self, feeds: list[Feed], rows: int) -> Tensor:
        table = []
        for slot, start, tokens, _ in feeds:
            address, capacity, _ = self._place(slot, start)
            table += [(address, capacity, at, token) for at, token in enumerate(tokens, start)]
        return torch.tensor(table + [(*NOWHERE, 0)] * (rows - len(table)))

    def forward(self, feeds: list[Feed]) -> Tensor:
        """Batches the shortest feeds into one CUDA graph, and prefills the others one by one."""
        self._ahead = []
        together, room, logits = [], _MOST_ROWS, {}
        with self.gpu.active():
            for feed in sorted(feeds, key=lambda feed: len(feed.tokens)):
                end = feed.start + len(feed.tokens)
                if end > self.context:  # the kernels would write past the KV cache
                    raise IndexError(f"{end} tokens do not fit the context")
                self._resize(feed.slot, feed.slot, feed.start, end)
                if (room := room - len(feed.tokens)) >= 0:
                    together.append(feed)
                else:
                    logits[feed.slot] = self._prefill(feed)
            logits |= self._decode(together) if together else {}
            return torch.cat([logits[feed.slot] for feed in feeds])

    def _decode(self, feeds: list[Feed]) -> dict[int, Tensor]:
        counts = [len(feed.tokens) for feed in feeds]
        rows = _rounded(sum(counts))
        self.places[:rows].copy_(self._table(feeds, rows), non_blocking=True)
        parts = self._graphs[rows]()[: sum(counts)].split(counts)
        return {feed.slot: part[len(part) - feed.wanted :] for feed, part in zip(feeds, parts)}

    def _prefill(self, feed: Feed) -> Tensor:
        count, step = len(feed.tokens), self.kernels
        places = self.gpu.empty(count, PLACE_FIELDS, dtype=torch.int64)
        places.copy_(self._table([feed], count), non_blocking=True)
        attend = step.attention.of_prompt(self._caches[feed.slot], feed.start, feed.start + count)
        x = step.run_blocks(places, attend)
        return step.logits(x[-feed.wanted :]) if feed.wanted else self.logits[:0]

    def step(self, feeds: list[Feed], draws: list[Draw]) -> list[Choice | None]:
        if not draws or any((draw.alternatives or 0) > MOST_ALTERNATIVES for draw in draws):
            return super().step(feeds, draws)
        if feeds != self._ahead:
            self.logits[: len(draws)] = self.forward(feeds)
        self._ahead = []
        ends = [feed.start + len(feed.tokens) for feed in feeds]
        places = [self._place(feed.slot, end) for feed, end in zip(feeds, ends)]
        goes_on = len(draws) == len(feeds) and all(end < capacity for _, capacity, end in places)
        with self.gpu.active():
            wait = self.sampler.start(draws, places if goes_on else [NOWHERE] * len(draws))
            if goes_on:
                self._graphs[_rounded(len(feeds))]()
        choices = wait()
        if goes_on:
            self._ahead = [
                Feed(feed.slot, end, [choice.token if choice else 0], 1)
                for feed, end, choice in zip(feeds, ends, choices)
            ]
        return choices


def _rounded(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
