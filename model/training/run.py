"""From options to a finished run: open, tokenise, plan, load, train, report."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import report
from ..backends import is_out_of_memory
from ..checkpoints import identity
from ..errors import ModelError, NotFinite, OutOfMemory, SettingError
from ..files.faults import file_faults
from ..files.paths import as_path
from ..load_options import DEFAULT_MODEL
from ..loading.placement import check_choices, find_gpu
from ..machine import vram, windows
from ..machine.interrupts import gentle_interrupt
from ..networks.config import TransformersConfig
from . import wording
from .checkpointing import reopening, resuming, trial
from .checkpointing.disk import check_disk
from .checkpointing.saving import Saver
from .conclusion import Conclusion
from .data import digests
from .data.corpus import Corpus
from .data.selection import Selection
from .judging import stored
from .learners.for_chat import chat_format_in
from .learners.learner import Learner
from .learners.origin import Origin
from .learners.own_learner import OwnLearner
from .loop import Loop, Outcome
from .options import Options
from .planning.memory import Layout
from .planning.placement import Plan, plan
from .preparation import Preparation
from .steps import heap
from .steps.optimiser import Optimiser
from .steps.previews import Previews
from .steps.replay import Replay
from .steps.stepping import Stepper
from .stopping import Stopped, stop_check
from .storage.journal import Event, Journal
from .storage.records import Record
from .storage.run_folder import RunFolder


def finetune(
    options: Options,
    output: str | os.PathLike[str],
    resume: bool = False,
    overwrite: bool = False,
    listener: Callable[[Event], object] = lambda event: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Runs or resumes training in `output`.

    After Ctrl-C or an exception from `listener`, it saves the run and then raises the exception.
    """
    raised: list[Exception] = []

    def listen(event: Event) -> None:
        try:
            if not raised:
                listener(event)
        except Exception as error:
            raised.append(error)

    if not os.fspath(output):
        raise SettingError("Give --output, a new folder for the result.", "output")
    folder = RunFolder(Path(os.path.abspath(as_path(output))))
    given = resuming.with_whole_paths(options)
    try:
        with windows.staying_awake():
            outcome = _run(
                folder, given, resume, overwrite, listen, lambda: bool(raised) or should_stop()
            )
    finally:
        if torch.cuda.is_initialized():  # reference cycles keep the run's tensors alive
            vram.release_unused()
    if raised:
        raise raised[0]
    return outcome


def _run(
    folder: RunFolder,
    given: Options,
    resume: bool,
    overwrite: bool,
    listener: Callable[[Event], object],
    should_stop: Callable[[], bool],
) -> Outcome:
    with file_faults(), folder.claimed():
        record = resuming.earlier_run(folder, given, resume, overwrite)
        run = _Run(folder, record.options if record else given, listener, should_stop)
        try:
            with run:
                return run.conclude(run.resume(record, given) if record else run.begin())
        except Stopped:
            return Outcome(folder.path, "stopped", 0, None, None, None)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(
                "Memory ran out. Close other programs, or give a lower --max-memory. "
                "If anything was saved, add --resume."
            ) from None


class _Run(ExitStack):
    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        listener: Callable[[Event], object],
        should_stop: Callable[[], bool],
    ) -> None:
        super().__init__()
        check_choices(options.device, options.precision)
        self._folder, self._options = folder, options
        self._listener, self._should_stop = listener, should_stop
        self._check_stop = stop_check(should_stop)

    def begin(self) -> Outcome:
        if not self._options.data:
            raise SettingError("There is nothing to train on. Give --data with your texts.", "data")
        if not (self._options.from_scratch or self._options.model):
            self._options = self._options.model_copy(update={"model": DEFAULT_MODEL})
        given, data = self._options, self._folder.new_data
        with Selection(given, self._folder.path, self._check_stop) as selection:
            selection.find_speaker()
            preparation = Preparation(self._folder, given, selection, self._check_stop)
            planned = preparation.plan()
        planned = preparation.with_replay(planned)
        origin, options = preparation.origin, preparation.options
        self._options = options
        layout, recipe = planned.layout, planned.recipe
        if options.line_by_line:
            wording.warn_of_long_lines(planned.samples.corpus, layout.block_size)
        learner = self._load(origin, layout)
        check_disk(self._folder.path, origin, learner, layout.method, options)
        trial.check_result_opens(origin, learner, data / "tokenizer", data / "trial")
        if layout.method == "lora":
            wording.warn_of_lora_limits(origin, learner, planned.samples.corpus)
        settled = {
            "method": layout.method,
            "block_size": layout.block_size,
            "batch_size": options.batch_size or recipe.batch_size,
            "learning_rate": recipe.learning_rate,
            "warmup_steps": recipe.warmup_steps,
            "replay": recipe.replay,
        }
        record = Record(
            options=options.model_copy(update=settled),
            layout=_as_options(layout),
            model_fingerprint=origin.fingerprint(),
            weights_digest=identity.digest_of_weights(origin.checkpoint) if origin.opened else None,
            data_digest=digests.of_selection(selection),
            full_lora=True,
            measures_on_training=selection.measures_on_training,
            chat_tokens=options.special_tokens[len(given.special_tokens) :],
        )
        stored.withdraw(self._folder)
        self._folder.begin(record)
        samples = replace(planned.samples, corpus=Corpus.open(self._folder.data))  # it has moved
        return self._train(record, origin, replace(planned, samples=samples), learner)

    def resume(self, record: Record, given: Options) -> Outcome:
        if (given.data or given.eval_data) and not digests.matches(
            record.data_digest, self._options, self._folder.path, self._check_stop
        ):
            raise ModelError(
                "These are not the texts that the run began with. Leave out --data and "
                "--eval-data to continue with those, or begin a new run with this one as --model."
            )
        named_anew = resuming.names_another_source(self._folder, given)
        origin, is_copy = reopening.reopen_origin(self._folder, record, named_anew)
        corpus, gpu = Corpus.open(self._folder.data), find_gpu(self._options.device)
        unchanged = {k: v for k, v in record.layout.items() if k not in given.model_fields_set}
        try:  # reuse the stored layout, so that the results stay bit-identical
            planned = plan(
                origin.checkpoint, corpus, gpu, self._options.model_copy(update=unchanged)
            )
        except ModelError:
            planned = plan(origin.checkpoint, corpus, gpu, self._options)
        record.layout = _as_options(planned.layout)
        learner = self._load(origin, planned.layout)
        self._folder.save_record(record)
        stored.withdraw(self._folder)
        return self._train(record, origin, planned, learner, is_copy)

    def _load(self, origin: Origin, layout: Layout) -> Learner:
        kind: Any = OwnLearner
        if isinstance(origin.checkpoint.config, TransformersConfig):
            from .learners.transformers_learner import TransformersLearner as kind
        with _own_random_numbers(layout):
            torch.manual_seed(self._options.seed)
            learner: Learner = kind(origin, layout, self._options)
        return learner

    def _train(
        self, record: Record, origin: Origin, planned: Plan, learner: Learner, is_copy: bool = False
    ) -> Outcome:
        options, layout, samples = record.options, planned.layout, planned.samples
        if layout.checkpointing and layout.device.type == "cpu":
            heap.keep_within(learner.network, planned.memory)
        optimiser = Optimiser(learner.weights(), options, decay_all=origin.fairseq is not None)
        replay = Replay.open(self._folder.data) if options.replay else None
        stepper = Stepper(learner, optimiser, samples, layout, options, origin.rows, replay)
        saver = Saver(self._folder, record, origin, learner, optimiser)
        if is_copy and not saver.reproduces_latest():  # a copy may order its rows differently
            raise ModelError(reopening.ANOTHER_MODEL)
        chat = chat_format_in(self._folder.data / "tokenizer", origin)
        previews = Previews(learner, origin, samples, chat, options)
        start = wording.start_event(origin, planned, learner, options)
        with gentle_interrupt() as interrupted, _own_random_numbers(layout), torch.enable_grad():
            loop = Loop(
                stepper,
                samples,
                planned.recipe,
                saver,
                previews.write,
                lambda: interrupted.is_set() or self._should_stop(),
            )
            step = loop.progress.step
            folder = self._folder
            journal = Journal(folder.path, step, self._listener, folder.written)
            self.enter_context(closing(journal))
            self._ending = Conclusion(folder, record, layout, journal, self._should_stop)
            report.notice(report.Logged.of(wording.plan(start, step)))
            journal.add("start", step, **start)
            try:
                outcome = loop.run(journal)
            except NotFinite:
                self._ending.after_a_failure()
                raise
        self._ending.is_interrupted = interrupted.is_set()
        return outcome

    def conclude(self, outcome: Outcome) -> Outcome:
        """It is called once `_train` has returned, so that the network's memory is free."""
        return self._ending.of(outcome)


def _own_random_numbers(layout: Layout) -> Any:
    """Returns a context manager that restores the caller's random state on exit."""
    return torch.random.fork_rng([layout.device] if layout.device.type == "cuda" else [])


def _as_options(layout: Layout) -> dict[str, Any]:
    options = {
        "micro_batch_size": layout.rows,
        "checkpointing": "on" if layout.checkpointing else "off",
    }
    return options | ({"precision": layout.format.name} if layout.method == "lora" else {})
