"""The backend for transformers models. It runs one row at a time, with a cache object per slot."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from ..networks.config import PLANNED_TOKENS, Config
from ..networks.foreign import store_in_format
from ..networks.formats import FP32
from . import Backend, Feed, Limits, chunks_for

_CACHE_ARGUMENTS = ("cache", "past_key_values", "state")


class Transformers(Backend):
    name = "transformers"

    def __init__(
        self, network: Any, config: Config, arithmetic: torch.dtype, limits: Limits
    ) -> None:
        """Runs the network on a few tokens, so that a wrongly assembled model fails at load."""
        per_token = config.cache_values // min(config.context, PLANNED_TOKENS)
        super().__init__(config.context, limits, per_token)
        self.network, self.arithmetic = network, arithmetic
        self.device = next(network.parameters()).device
        arguments = inspect.signature(network.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
        self._trims = "logits_to_keep" in arguments
        self._slots: dict[int, tuple[Any, int]] = {}  # a cache, and the tokens in it
        self._resumes_singly = False
        with torch.inference_mode():
            self._resumes_singly = not self._resumes_in_chunks(config.vocab)
        self.chunk, self.shared_chunk = chunks_for(self.device)
        if self._resumes_singly or self._cache_argument is None:  # only the first chunk is fast
            self.chunk = self.shared_chunk = PLANNED_TOKENS

    def _resumes_in_chunks(self, vocab: int) -> bool:
        """Tests whether the network can continue from a cache with several tokens at once.

        Some recurrent layers use their state only when they are given a single token.
        """
        tokens = [vocab // n for n in range(2, 6)]
        cache = self._run(self._run(None, tokens[:2], 1)[1], tokens[2:3], 1)[1]
        if all("Dynamic" in type(layer).__name__ for layer in getattr(cache, "layers", ())):
            return True
        whole = self._run(None, tokens, 2)[0]
        try:
            resumed = self._run(self._run(None, tokens[:2], 1)[1], tokens[2:], 2)[0]
        except (RuntimeError, ValueError, AssertionError):
            return False
        return resumed.shape == whole.shape and torch.allclose(resumed, whole, rtol=0, atol=1e-4)

    def reset(self) -> None:
        self._slots.clear()

    def use_float32(self) -> bool:
        if self.arithmetic == torch.float32:
            return False
        self.reset()
        self.arithmetic = torch.float32
        # Matrices keep their stored type, since the planned VRAM has no room for float32 copies.
        store_in_format(self.network, FP32, torch.float32)
        try:
            self._run(None, [0], 1)
        except (AttributeError, RuntimeError, TypeError):  # the model uses its weights directly
            self.network.float()
        return True

    def can_rewind(self, slot: int) -> bool:
        """Sliding-window and recurrent layers discard earlier tokens, so they cannot rewind."""
        layers = getattr(self._slots[slot][0], "layers", ())
        return bool(layers) and all(type(layer).__name__ == "DynamicLayer" for layer in layers)

    def keep(self, slot: int, source: int, length: int) -> None:
        if not length:
            self._slots[slot] = None, 0
            return
        cache, held = self._slots[source]
        if slot != source:
            cache = copy.deepcopy(cache)
        if length < held:
            cache.crop(length - held)
        self._slots[slot] = cache, length

    def drop(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def forward(self, feeds: list[Feed]) -> Tensor:
        logits = []
        for slot, start, tokens, wanted in feeds:
            rows, cache = self._run(self._slots[slot][0], tokens, wanted or 1)
            self._slots[slot] = cache, start + len(tokens)
            logits.append(rows[:wanted])
        with self._cores_for(1):
            return torch.cat(logits)

    def _run(self, cache: Any, tokens: list[int], last: int) -> tuple[Tensor, Any]:
        """Returns logits [last, vocab], and the cache with `tokens` added."""
        key = self._cache_argument
        if key is None:  # the model has no KV cache, so keep the ids and run them all again
            text = (cache or []) + tokens
            return self._call(text, last).logits[0, -last:].float(), text
        if self._resumes_singly and cache is not None and len(tokens) > 1:
            steps = [self._run(cache, [token], 1)[0] for token in tokens]
            return torch.cat(steps[-last:]), cache
        output = self._call(tokens, last, use_cache=True, **{key: cache})
        return output.logits[0, -last:].float(), output[key]

    def _call(self, tokens: list[int], last: int, **arguments: Any) -> Any:
        if self._trims:
            arguments["logits_to_keep"] = last
        ids = torch.tensor([tokens]).to(self.device, non_blocking=True)
        with self._cores_for(len(tokens)):
            return self.network(input_ids=ids, **arguments)
