"""Runs one optimiser step or one evaluation, in micro-batches that fit in memory."""

import gc
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import report
from ...backends import is_out_of_memory
from ...errors import NotFinite, OutOfMemory
from ...machine import vram
from ..data.samples import Batch, Samples, Spans
from ..learners.learner import Learner
from ..options import Options
from ..planning.memory import Layout
from ..storage.progress import Progress
from .losses import Loss
from .optimiser import Optimiser
from .replay import Replay, texts_in_an_update

_STEPS_BEFORE_DOUBLING = 1000  # of the loss scale
Result = TypeVar("Result")


class Update(NamedTuple):
    total_loss: float
    tokens: int
    grad_norm: float


class Stepper:
    def __init__(
        self,
        learner: Learner,
        optimiser: Optimiser,
        samples: Samples,
        layout: Layout,
        options: Options,
        vocab: int,
        replay: Replay | None = None,
    ) -> None:
        self._learner, self._optimiser, self._samples = learner, optimiser, samples
        self.layout, self._options, self._vocab = layout, options, vocab
        self._longest, self._replay = samples.longest, replay
        if layout.checkpointing:
            learner.use_checkpointing()

    def update(
        self, spans: Spans, rate: float, progress: Progress, check_stop: Callable[[], None]
    ) -> Update:
        """Runs one optimiser step on the mean loss over all the tokens of `spans`.

        If gradients overflow in float16, no weight changes, and the step is retried with a lower
        loss scale.
        """
        tokens = self._samples.targets(spans)
        while True:
            scaled = self.layout.arithmetic == torch.float16
            scale = progress.loss_scale if scaled else 1.0
            torch.manual_seed(zlib.crc32(f"{self._options.seed} {progress.step}".encode()))
            try:
                passes = partial(self._backpropagate, spans, progress.step, scale, check_stop)
                loss = self._within_memory(passes)
                self._learner.collect_gradients()
                norm = self._optimiser.step(rate, scale) if math.isfinite(loss) else None
            finally:
                self._learner.forget_gradients()
            if norm is not None:
                if scaled and progress.step >= progress.scaled_at + _STEPS_BEFORE_DOUBLING:
                    progress.loss_scale, progress.scaled_at = 2 * scale, progress.step
                return Update(loss, tokens, norm)
            if math.isfinite(loss) and scale > 1:
                progress.loss_scale, progress.scaled_at = scale / 2, progress.step
            else:
                self._use_float32_or_fail()

    def _backpropagate(
        self, spans: Spans, step: int, scale: float, check_stop: Callable[[], None]
    ) -> float:
        """Returns the loss summed over the data's tokens. The replayed ones are not in it."""
        tokens = self._samples.targets(spans)
        losses = self._passes(self._batches(spans), check_stop, scale / tokens)
        if replay := self._replay:
            texts = texts_in_an_update(tokens)
            weight = (self._options.replay or 0) / (texts * replay.counted)
            batches = replay.batches(step, texts, self._tokens_in_a_pass, self.layout.device)
            self._passes(batches, check_stop, scale * weight)
        return losses.sum().item()

    @torch.no_grad()
    def token_losses(self, spans: Spans, check_stop: Callable[[], None]) -> Tensor:
        """Returns each token's loss, in a fixed order, without dropout or label smoothing."""
        while True:
            losses = self._within_memory(
                lambda: self._passes(self._batches(spans), check_stop, gradient_scale=None)
            )
            if losses.isfinite().all():
                return losses.cpu()
            self._use_float32_or_fail()

    @property
    def _tokens_in_a_pass(self) -> int:
        return self.layout.rows * self._longest

    def _batches(self, spans: Spans) -> Iterator[Batch]:
        return self._samples.batches(spans, self._tokens_in_a_pass, self.layout.device)

    def _use_float32_or_fail(self) -> None:
        if self.layout.arithmetic != torch.float16:
            raise NotFinite("The loss or its gradient is no longer a number (NaN).")
        report.notice("This model overflows in float16. Continuing in float32, which is slower.")
        self.layout = replace(self.layout, arithmetic=torch.float32)

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """Repeats `work` with a leaner layout for as long as memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._learner.forget_gradients()
            gc.collect()
            if not vram.raise_caps():  # if another program has given up VRAM, nothing need change
                self._use_less_memory()

    def _use_less_memory(self) -> None:
        if self.layout.rows > 1:
            self.layout = replace(self.layout, rows=self.layout.rows // 2)
        elif not self.layout.checkpointing:
            self._learner.use_checkpointing()
            self.layout = replace(self.layout, checkpointing=True)
        else:
            raise OutOfMemory("Memory ran out. Close other programs.")
        report.notice(
            "Memory ran short. Continuing with smaller micro-batches; the result is not affected."
        )

    def _passes(
        self, batches: Iterator[Batch], check_stop: Callable[[], None], gradient_scale: float | None
    ) -> Tensor:
        layout, learner, training = self.layout, self._learner, gradient_scale is not None
        smoothing = self._options.label_smoothing if training else 0
        loss = Loss(
            learner.head,
            layout.loss_chunk(self._vocab),
            layout.arithmetic,
            smoothing,
            learner.logit_cap,
        )
        learner.network.train(training)
        losses = []
        for batch in batches:
            check_stop()
            mixed = layout.arithmetic != torch.float32
            with torch.autocast(layout.device.type, layout.arithmetic, enabled=mixed):
                hidden = learner.hidden_states(batch.inputs)[batch.real]
            losses.append(loss.of_each(hidden, batch.targets[batch.real], gradient_scale))
        return torch.cat(losses).double()
