"""Running the page's batches, one at a time, behind the page and the API."""

import os
import secrets
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import IO, TYPE_CHECKING, Any

from filelock import Timeout

from app.batches.forms import record_of
from app.batches.prompts import Prompts
from app.job import Job
from app.model_choice import ModelChoice
from app.ui.batch_records import About, Batch
from app.ui.storage import absolute
from app.worker import ModelChanged, NoModel, Worker
from model import ModelError
from model.errors import SettingError
from model.files.faults import file_faults
from model.files.whole_files import json_line
from model.settings import Settings, parse_settings
from mpu_compat.messages import Message

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Request, Update

MAX_SAMPLES = 100_000
_LISTED = ("file", "total", "state", "error", "blames_setting", "notices", "settings")
_ONE_AT_A_TIME = Message("A batch is running. Stop it first.")
_MODEL_CHANGED = Message(
    "The model has changed since this batch began, and one file must not mix two models. "
    "Put the earlier model back, or run a new batch."
)


def _same_model(one: ModelChoice | None, other: ModelChoice | None) -> bool:
    """Returns whether two choices name the same model, ignoring device, precision and backend."""
    if one is None or other is None:
        return False
    running = {"device": one.device, "precision": one.precision, "backend": one.backend}
    return vars(absolute(one)) == vars(absolute(other)) | running


def _is_gone(choice: ModelChoice | None) -> bool:
    """A stored path is absolute, which a hub id never is. It may lead into a zip."""
    if choice is None or not os.path.isabs(choice.model) or os.path.exists(choice.model):
        return False
    return not any(map(os.path.isfile, PurePath(choice.model).parents))


class Run:
    """Generates the samples that a batch still lacks. An interrupted sample is not stored."""

    def __init__(self, worker: Worker, batch: Batch, about: About) -> None:
        self.batch, self.latest, self.running = batch, "", True
        self._worker, self._prompts = worker, batch.prompts()
        self._settings = parse_settings(about.settings)
        self.about = about.model_copy(
            update={"state": "running", "error": "", "blames_setting": False}
        )
        self._numbers: list[int] = []  # maps an update's index to its sample number
        self._lock = batch.lock()
        try:
            self._lock.acquire()
        except Timeout:
            raise ModelError(_ONE_AT_A_TIME) from None
        try:
            with file_faults():
                self.done = batch.numbers()
                batch.save(self.about)
                self._job = worker.submit(self._endings, background=True)
        except ModelError:
            self._lock.release()
            raise
        threading.Thread(target=self._keep, name="batch", daemon=True).start()

    def stop(self) -> None:
        self._job.cancelled.set()

    def _missing(self, loaded: "Model") -> Iterator["Request"]:
        settings, done = self._settings, set(self.done)
        for number, request in enumerate(loaded.requests(self._prompts.texts, settings)):
            if not done.issuperset(settings.group_of(number)):
                self._numbers.append(number)
                yield request

    def _endings(self, loaded: "Model", job: Job) -> Iterator["Update | None"]:
        from model.generation.task import Priority

        if not _same_model(self._worker.choice, self.about.model):
            raise ModelError("The model of this batch could not be loaded. See the Model tab.")
        if self.done and self.about.model_digest != loaded.files_digest:
            if self.about.model_digest:
                raise ModelError(_MODEL_CHANGED)
            yield from self._write_one_again(loaded, job)
        if job.cancelled.is_set():
            return
        self.about.model_digest = loaded.files_digest
        with file_faults():
            self.batch.save(self.about)
        updates = loaded.follow(self._missing(loaded), job.cancelled.is_set, Priority.BACKGROUND)
        yield from (update for update in updates if update is None or update.ends)

    def _write_one_again(self, loaded: "Model", job: Job) -> Iterator[None]:
        """Checks the model of a batch that has no digest, by generating one sample again.

        The check is skipped on backends that do not repeat exactly.
        """
        from model.generation.task import Priority

        if not (stored := self.batch.longest()) or not loaded.scheduler.backend.repeats_exactly:
            return
        group = self._settings.group_of(stored["number"])
        place = group.index(stored["number"])
        requests = islice(
            loaded.requests(self._prompts.texts, self._settings), group.start, group.stop
        )
        differs = False
        for update in loaded.follow(requests, job.cancelled.is_set, Priority.BACKGROUND):
            if update is None:
                yield None
            elif update.index == place and update.sample and not job.cancelled.is_set():
                differs = update.sample.text != stored["text"]
        if differs:
            raise ModelError(_MODEL_CHANGED)

    def _keep(self) -> None:
        about, job = self.about, self._job
        try:
            with file_faults(), self.batch.results.open("a+b") as file:
                _cut_torn_line(file)
                while not job.done.wait(0.2) or job.results:
                    while job.results:
                        self._take(job.results.popleft(), file)
            if job.error:
                raise job.error
            about.state = "stopped" if job.cancelled.is_set() else "failed"
        except (ModelError, RuntimeError) as error:
            about.state = "stopped" if isinstance(error, ModelChanged) else "failed"
            about.error, about.blames_setting = str(error), isinstance(error, SettingError)
        finally:
            self._end()

    def _take(self, update: "Update", file: IO[bytes]) -> None:
        number, sample = self._numbers[update.index], update.sample
        if sample is None:
            self.about.error = Message("Sample {} failed. {}", number + 1, update.error)
        elif sample.finish_reason != "cancelled" and number not in self.done:
            carried = self._prompts.carried(number // self._settings.num_samples)
            file.write(json_line(record_of(sample, carried) | {"number": number}).encode())
            file.flush()
            self.done.add(number)
            self.latest = (sample.prompt + sample.text)[-2000:]

    def _end(self) -> None:
        about = self.about
        self.stop()
        about.notices = list(dict.fromkeys([*about.notices, *self._job.notices]))
        if len(self.done) == about.total:
            about.state, about.error = "finished", ""
        try:
            self.batch.save(about)
        except OSError:
            pass  # the batch will then be shown as interrupted
        finally:
            self._lock.release()
            self.running = False


def _cut_torn_line(file: IO[bytes]) -> None:
    file.seek(0)
    file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


class Batches:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._run: Run | None = None  # the latest
        self._starting = threading.Lock()

    @property
    def running(self) -> bool:
        return self._run is not None and self._run.running

    def start(self, file: str, prompts: Prompts, settings: Settings, notices: list[str]) -> Batch:
        if (total := len(prompts.texts) * settings.num_samples) > MAX_SAMPLES:
            raise ModelError(
                Message("A batch is limited to {:,} samples. Split the file.", MAX_SAMPLES)
            )
        with self._starting:
            self._refuse_if_busy()
            if (model := self._next_model()) is None:
                raise NoModel(Message("No model is loaded. Load one on the page's Model tab."))
            values = settings.model_dump(mode="json")
            if settings.seed is None:
                values["seed"] = secrets.randbelow(2**31)
            about = About(file=file, model=absolute(model), settings=values, total=total)
            about.state, about.notices = "stopped", notices
            self._run = Run(self._worker, Batch.create(prompts, about), about)
            return self._run.batch

    def resume(self, name: str) -> None:
        """Resumes a batch with the model that it began with, loading that model if necessary."""
        with self._starting:
            self._refuse_if_busy()
            about = (batch := Batch.named(name)).about()
            if about.model is None:
                raise ModelError(
                    about.error
                    or Message(
                        "This batch cannot be resumed, because its settings were not saved. Run "
                        "a new one."
                    )
                )
            if self._is_loaded_elsewhere(about) and self._worker.choice:
                about.model = absolute(self._worker.choice)
            elif not _same_model(self._next_model(), about.model):
                self._worker.load(about.model)
            self._run = Run(self._worker, batch, about)

    def again(self, name: str, settings: Settings) -> Batch:
        """Starts a new batch on the prompts of an earlier one."""
        batch = Batch.named(name)
        return self.start(batch.about().file, batch.prompts(), settings, [])

    def stop(self) -> None:
        if self._run:
            self._run.stop()

    def listed(self) -> Iterator[dict[str, Any]]:
        for batch in Batch.all():
            run = self._run if self._run and self._run.batch.id == batch.id else None
            about = run.about if run else batch.about()
            loaded = _same_model(self._next_model(), about.model) or self._is_loaded_elsewhere(
                about
            )
            yield {
                **{k: getattr(about, k) for k in _LISTED},
                "id": batch.id,
                "model": about.model and about.model.model,
                "loaded": loaded,
                "is_gone": not loaded and about.state != "finished" and _is_gone(about.model),
                "finished": len(run.done) if run else batch.finished(),
                "latest": run.latest if run else "",
            }

    def _is_loaded_elsewhere(self, about: About) -> bool:
        """Whether the loaded model has the very files of the batch's, under another path."""
        loaded, choice = self._worker.model, self._worker.choice
        if not (loaded and choice and about.model and self._worker.state == "ready"):
            return False
        same_heads = choice.num_attention_heads == about.model.num_attention_heads
        return same_heads and loaded.files_digest == about.model_digest

    def _next_model(self) -> ModelChoice | None:
        return self._worker.wanted if self._worker.state == "loading" else self._worker.choice

    def _refuse_if_busy(self) -> None:
        self._worker.refuse_if_training()
        if self.running:
            raise ModelError(_ONE_AT_A_TIME)
