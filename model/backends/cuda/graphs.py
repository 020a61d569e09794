"""torch's decode steps replayed as CUDA graphs, which removes the cost of launching kernels."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from mpu_compat.messages import Message

from ... import report
from ...errors import cause_of
from ...networks.gpt import GPT
from ...networks.lightconv import LightConv
from ...networks.rwkv import RWKV
from .. import Backend, Limits, is_out_of_memory
from ..eager import Eager
from ..kv_cache import rounded_length, rounded_rows
from ..recurrent import Recurrent
from .recorder import CudaRecorder, Recorder, Replay


def _give_up(backend: Backend, error: Exception, rows: int) -> None:
    """Reports a failed capture and the fallback to eager steps, or re-raises a batch's OOM."""
    if is_out_of_memory(error) and rows > 1:
        raise error  # the scheduler retries with fewer rows
    backend.name = Eager.name
    report.notice(
        Message(
            "CUDA graphs failed ({}). Continuing without them, which is slower.", cause_of(error)
        )
    )


def _check_replay(replayed: Tensor, expected: Tensor, arithmetic: torch.dtype) -> None:
    tolerance = max(1e-4, 4 * torch.finfo(arithmetic).eps)
    if not torch.allclose(replayed, expected, tolerance, tolerance, equal_nan=True):
        raise RuntimeError("a replay differed from the eager step")


class Graphed(Eager):
    """Captures a CUDA graph for each bucket of batch size and sequence length."""

    name = Message("CUDA graphs")

    def __init__(
        self,
        network: GPT,
        limits: Limits,
        new_recorder: Callable[[torch.device], Recorder] = CudaRecorder,
    ) -> None:
        self._new_recorder = new_recorder
        self._failed = False
        super().__init__(network, limits)

    def reset(self) -> None:
        super().reset()
        self._forget_graphs()

    def _forget_graphs(self) -> None:
        self._graphs: dict[tuple[int, int], tuple[Tensor, Replay]] = {}
        self._recorder: Recorder | None = None
        self._recorded_on = weakref.ref(self.cache.tensor)  # graphs point into it

    def _decode(self, tokens: list[int], positions: list[int]) -> Tensor:
        if self._failed:
            return super()._decode(tokens, positions)
        cache, count = self.cache.tensor, len(tokens)
        if self._recorded_on() is not cache:
            self._forget_graphs()
        rows = rounded_rows(count, cache.shape[2])
        span = min(rounded_length(max(positions) + 1), cache.shape[4])
        # Padding rows overwrite position 0 of other slots, so that position is saved and restored.
        spare, overwritten = [0] * (rows - count), cache[:, :, count:rows, :, 0]
        saved = overwritten.clone()
        logits = self._replay(torch.tensor([tokens + spare, positions + spare]), count, span)
        overwritten.copy_(saved)
        return super()._decode(tokens, positions) if logits is None else logits[:count]

    def _replay(self, inputs: Tensor, count: int, span: int) -> Tensor | None:
        """Returns logits that the next replay overwrites, or None if the capture failed."""
        key = inputs.shape[1], span
        if key not in self._graphs:
            try:
                self._graphs[key] = self._capture(inputs, count, span)
            except Exception as error:
                _give_up(self, error, count)
                self._failed = True
                self._forget_graphs()
                return None
        buffer, replay = self._graphs[key]
        buffer.copy_(inputs, non_blocking=True)
        return replay()

    def _capture(self, inputs: Tensor, count: int, span: int) -> tuple[Tensor, Replay]:
        """Captures and verifies on different inputs, to detect one baked into the graph."""
        decoy = inputs.clone()
        decoy[0] = (decoy[0] + 1) % self.network.config.vocab
        decoy[1, :count].add_(1).clamp_(max=span - 1)  # real steps overwrite these positions
        buffer = decoy.to(self.device)
        self._recorder = self._recorder or self._new_recorder(self.device)
        replay = self._recorder(lambda: self.decode(buffer, span))
        buffer.copy_(inputs)
        replayed = replay().clone()
        _check_replay(replayed, self.decode(buffer, span), self.arithmetic)
        return buffer, replay


class GraphedRecurrent(Recurrent):
    """Captures a CUDA graph for each bucket of batch size."""

    name = Graphed.name

    def __init__(
        self,
        network: RWKV | LightConv,
        limits: Limits,
        new_recorder: Callable[[torch.device], Recorder] = CudaRecorder,
    ) -> None:
        super().__init__(network, limits)
        self._new_recorder, self._failed = new_recorder, False
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._forget_graphs()

    def _forget_graphs(self) -> None:
        self._graphs: dict[int, tuple[Tensor, Tensor, Replay]] = {}  # with its inputs and states
        self._recorder: Recorder | None = None

    def _advance(self, inputs: Tensor, states: Tensor, wanted: int) -> Tensor:
        count, rows = len(inputs), rounded_rows(len(inputs), self.limits.rows)
        if self._failed or inputs.shape[1] > 2:
            return super()._advance(inputs, states, wanted)
        if rows not in self._graphs:
            try:
                self._graphs[rows] = self._capture(rows)
            except Exception as error:
                _give_up(self, error, count)
                self._failed = True
                self._forget_graphs()
                return super()._advance(inputs, states, wanted)
        own_inputs, own_states, replay = self._graphs[rows]
        own_inputs[:count], own_states[:count] = inputs, states
        logits = replay()[:count, :wanted].clone()
        states.copy_(own_states[:count])
        return logits

    def _capture(self, rows: int) -> tuple[Tensor, Tensor, Replay]:
        """Captures and verifies on different inputs, to detect one baked into the graph."""
        inputs = torch.zeros(rows, 2, dtype=torch.long, device=self.device)
        states, eager = self._empty.repeat(rows, 1), super()._advance
        self._recorder = self._recorder or self._new_recorder(self.device)
        replay = self._recorder(lambda: eager(inputs, states, 1))
        inputs.fill_(1)
        expected = eager(inputs, expected_states := states.clone(), 1)
        _check_replay(replay(), expected, self.network.arithmetic)
        _check_replay(states, expected_states, self.network.arithmetic)
        return inputs, states, replay
