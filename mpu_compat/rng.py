"""Named random streams, and activation checkpointing that replays them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

_DEFAULT_STREAM = "model-parallel-rng"
_STREAM_SEED_OFFSET = 2718  # Megatron's, so that a seed names the same stream


def _generator() -> torch.Generator:
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator


class CudaRNGStatesTracker:
    """Streams of the GPU's generator once a GPU is in use, and of the CPU's otherwise."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._states: dict[str, Tensor] = {}
        self._seeds: dict[str, int] = {}

    def get_states(self) -> dict[str, Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self._states or seed in self._seeds.values():
            raise ValueError(f"A stream named {name!r} or seeded with {seed} exists already.")
        self._seeds[name] = seed
        self._states[name] = torch.Generator(_generator().device).manual_seed(seed).get_state()

    @contextmanager
    def fork(self, name: str = _DEFAULT_STREAM) -> Iterator[None]:
        """Draw from the named stream inside the block, leaving the default one untouched."""
        if name not in self._states:
            raise ValueError(f"There is no stream named {name!r}. Add it first.")
        generator = _generator()
        outer = generator.get_state()
        try:
            generator.set_state(self._states[name])
        except RuntimeError:  # saved by another kind of device, or by an older torch
            generator.manual_seed(self._seeds.get(name, _STREAM_SEED_OFFSET))
        try:
            yield
        finally:
            self._states[name] = generator.get_state()
            generator.set_state(outer)


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    torch.manual_seed(seed)
    _tracker.reset()
    _tracker.add(_DEFAULT_STREAM, seed + _STREAM_SEED_OFFSET)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, and call it again in the backward pass instead of keeping activations."""
    if not torch.is_grad_enabled():
        return function(*args)
    at_first_call = _tracker.get_states()
    calls = 0

    def replayable(*inputs: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return function(*inputs)
        current = _tracker.get_states()
        _tracker.set_states(at_first_call)
        try:
            return function(*inputs)
        finally:
            _tracker.set_states(current)

    return torch.utils.checkpoint.checkpoint(replayable, *args, use_reentrant=False)
