"""The training loop: optimiser steps, with evaluation, sampling and saving between them."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mpu_compat.messages import Message, as_message

from .. import report
from ..errors import ModelError, NotFinite, OutOfMemory
from ..perplexity import perplexity_of
from . import wording
from .checkpointing.saving import Saver
from .data.samples import Samples, Spans
from .judging import verdict
from .judging.findings import NEGLIGIBLE, Verdict
from .planning.recipe import Recipe
from .steps.optimiser import learning_rate
from .steps.previews import Preview
from .steps.stepping import Stepper
from .stopping import Stopped, stop_check
from .storage.journal import Journal
from .storage.progress import Evaluation, Mean
from .storage.staging import Result

Ending = Literal["finished", "early stop", "stopped"]
_LONGEST_UNSAVED_SECONDS = 15 * 60  # unless --save-every is given
_SURE_OF_SPEED_SECONDS = 5


@dataclass(frozen=True)
class Outcome:
    output: Path
    ending: Ending
    steps: int
    best_step: int | None  # of the model in `output`; None if there is none yet
    eval_loss: float | None  # the held-out loss of that model; None if nothing was held out
    first_eval_loss: float | None  # before the first update
    verdict: Verdict = "unmeasured"  # of the result against the model before training
    report: dict[str, Any] | None = None  # as in `report.json`


class Loop:
    def __init__(
        self,
        stepper: Stepper,
        samples: Samples,
        recipe: Recipe,
        saver: Saver,
        write_sample: Callable[[], list[Preview]],
        should_stop: Callable[[], bool],
    ) -> None:
        self._stepper, self._samples, self._recipe, self._saver = stepper, samples, recipe, saver
        self._write_sample, self._check_stop = write_sample, stop_check(should_stop)
        self._options = saver.record.options
        self.progress = saver.restore()
        self._saved_at, self._saved_step = time.monotonic(), saver.latest
        self._logged_checkpoint = saver.latest
        self._updating, self._pace = Mean(), Mean()  # seconds for each step, and for each token
        self._pauses: dict[str, float] = {}  # seconds per step to evaluate, sample and save

    def run(self, journal: Journal) -> Outcome:
        """Trains to the end. The caller logs that end, unless it is a failure."""
        self._journal = journal
        try:
            try:
                self._saver.keep_base()
                ending = self._train()
            except Stopped:
                ending = "stopped"
            except OutOfMemory:
                with suppress(ModelError, RuntimeError):
                    self._save()
                raise
            self._save()
            self._saver.finish()
            self._log_checkpoint()
        except (NotFinite, OutOfMemory, OSError) as error:
            failure = wording.failure(error, self._saver.folder.path, self._saver.latest)
            with suppress(OSError):
                said = as_message(str(failure))
                details: dict[str, Any] = {"error": said, "error_template": said.to_json()}
                details["diverged"] = isinstance(error, NotFinite)
                journal.add("end", self.progress.step, ending="failed", **details)
            raise failure from None
        result, first = self._saver.record.result, self.progress.evaluations[:1]
        return Outcome(
            self._saver.folder.path,
            ending,
            self.progress.step,
            result.step if result else None,
            result.eval_loss if result else None,
            first[0].eval_loss if first else None,
        )

    def _train(self) -> Ending:
        recipe, progress, epoch = self._recipe, self.progress, -1
        while True:
            self._do_what_is_due()
            if progress.step >= recipe.steps:
                return "finished"
            if recipe.patience and self._evaluations_since_best() >= recipe.patience:
                return "early stop"
            if progress.step // recipe.steps_per_epoch != epoch:
                epoch = progress.step // recipe.steps_per_epoch
                order = self._samples.shuffled(self._options.seed, epoch, recipe.batch_size)
            first = progress.step % recipe.steps_per_epoch * recipe.batch_size
            self._update(order[first : first + recipe.batch_size])

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.progress.step % every == 0

    def _update(self, spans: Spans) -> None:
        recipe, progress, began = self._recipe, self.progress, time.monotonic()
        rate = learning_rate(
            self._options, recipe.learning_rate, recipe.warmup_steps, recipe.steps, progress.step
        )
        update = self._stepper.update(spans, rate, progress, self._check_stop)
        progress.step += 1
        progress.since_log.add(update.total_loss, update.tokens)
        progress.since_evaluation.add(update.total_loss, update.tokens)
        seconds = time.monotonic() - began
        unannounced = self._updating.count < 3 and self._updating.total < _SURE_OF_SPEED_SECONDS
        self._updating.add(seconds, 1)
        self._pace.add(seconds, update.tokens)
        left = (recipe.steps - progress.step) * (self._updating.value + sum(self._pauses.values()))
        sure = self._updating.count == 3 or self._updating.total >= _SURE_OF_SPEED_SECONDS
        if unannounced and sure and left:
            report.notice(report.Logged.of(Message("This will take {}.", wording.duration(left))))
        report.progress(report.Stage.TRAINING, progress.step, recipe.steps)
        if self._is_due(recipe.log_every) or progress.step == recipe.steps:
            self._journal.add(
                "train",
                progress.step,
                epoch=round(progress.step / recipe.steps_per_epoch, 4),
                loss=progress.since_log.value,
                learning_rate=rate,
                grad_norm=update.grad_norm,
                tokens_per_second=round(self._pace.count / max(self._pace.total, 1e-6), 1),
                seconds_left=round(left),
            )
            progress.since_log = Mean()

    def _do_what_is_due(self) -> None:
        """Evaluates, samples and saves if due.

        It is idempotent, so a resumed run starts with it.
        """
        recipe, progress = self._recipe, self.progress
        last = progress.step >= recipe.steps
        measured = progress.evaluations and progress.evaluations[-1].step == progress.step
        due = self._is_due(recipe.eval_every) or last or not progress.step
        if due and len(self._samples.held_out) and not measured:
            self._timed(self._evaluate, recipe.eval_every)
        due = self._is_due(recipe.sample_every) or (last and recipe.sample_every > 0)
        if due and progress.sampled_at != progress.step:
            self._timed(self._sample, recipe.sample_every)
        overdue = time.monotonic() > self._saved_at + _LONGEST_UNSAVED_SECONDS
        if self._is_due(recipe.save_every) or (overdue and self._options.save_every is None):
            self._timed(self._save, recipe.save_every)

    def _timed(self, work: Callable[[], None], every: int) -> None:
        began = time.monotonic()
        work()
        self._pauses[work.__name__] = (time.monotonic() - began) / (every or self._recipe.steps)

    def _evaluate(self) -> None:
        progress, result = self.progress, self._saver.best
        losses = self._stepper.token_losses(self._samples.held_out, self._check_stop)
        loss = losses.mean().item()
        trained = progress.since_evaluation.value if progress.since_evaluation.count else None
        progress.evaluations.append(
            Evaluation(step=progress.step, eval_loss=loss, training_loss=trained)
        )
        progress.since_evaluation = Mean()
        parts = verdict.in_parts(losses.numpy(), verdict.count_of_parts(len(losses)))
        if not progress.step:
            progress.first_losses = parts
        elif not result or result.eval_loss is None or loss < result.eval_loss:
            margin = verdict.margin_of(progress.first_losses, parts, len(losses))
            self._saver.save_result(Result(step=progress.step, eval_loss=loss, margin=margin))
        self._journal.add("eval", progress.step, eval_loss=loss, perplexity=perplexity_of(loss))
        self._warn_if_worsening()

    def _evaluations_since_best(self) -> int:
        result = self._saver.best
        return sum(e.step > result.step for e in self.progress.evaluations) if result else 0

    def _warn_if_worsening(self) -> None:
        progress, waited = self.progress, self._evaluations_since_best()
        if progress.warned or waited < 2 or waited >= len(progress.evaluations):
            return
        best, latest = progress.evaluations[-waited - 1], progress.evaluations[-1]
        if latest.eval_loss > best.eval_loss + NEGLIGIBLE:
            progress.warned = True
            learning = (latest.training_loss or 0) < (best.training_loss or 0)
            has_gained = best.eval_loss < progress.evaluations[0].eval_loss
            warning = wording.worsening(best.step, learning, has_gained)
            report.notice(report.Logged.of(warning) if learning else warning)
            self._journal.add(
                "overfit" if learning else "diverging", latest.step, best_step=best.step
            )

    def _sample(self) -> None:
        self._check_stop()
        previews = self._write_sample()
        self.progress.sampled_at = self.progress.step
        for prompt, text, is_reply in previews:
            kind = {"reply": True} if is_reply else {}
            self._journal.add("sample", self.progress.step, prompt=prompt, text=text, **kind)

    def _save(self) -> None:
        """Saves a checkpoint, and also the result if no evaluation has chosen a best model yet."""
        saver, step = self._saver, self.progress.step
        if not step:
            return
        if step != self._saved_step:
            self._stepper.token_losses(self._samples.training[:1], lambda: None)  # raises at NaN
            saver.save_checkpoint(self.progress)
            self._saved_at, self._saved_step = time.monotonic(), step
            self._log_checkpoint()
        result = saver.best
        if not result or (result.eval_loss is None and result.step != step):
            saver.save_result(Result(step=step, eval_loss=None))

    def _log_checkpoint(self) -> None:
        """Logs the latest checkpoint once it is in place, which a locked file can delay."""
        if (step := self._saver.latest) is not None and step != self._logged_checkpoint:
            self._logged_checkpoint = step
            self._journal.add("save", step, path=str(self._saver.folder.checkpoints()[step]))
