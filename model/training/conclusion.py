"""The end of a run: its verdict, its report, and the last event of its log."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError, cause_of, reason_of
from ..machine.interrupts import gentle_interrupt
from .judging import of_a_run, stored
from .judging.findings import Report
from .loop import Outcome
from .planning.memory import Layout
from .stopping import Stopped, stop_check
from .storage.journal import Journal
from .storage.records import Record
from .storage.run_folder import RunFolder


@dataclass
class Conclusion:
    """The result is safe by now, so a report that fails is a notice, and never ends the run."""

    folder: RunFolder
    record: Record
    layout: Layout
    journal: Journal
    should_stop: Callable[[], bool]
    is_interrupted: bool = False

    def of(self, outcome: Outcome) -> Outcome:
        """Someone who has stopped a run is not kept waiting: it gets only the verdict."""
        if found := of_a_run.from_the_log(self.folder, self.record):
            outcome = replace(outcome, verdict=found.learned.verdict)
        if found and self.record.options.report:
            if outcome.ending != "stopped" and not self.is_interrupted:
                found = self._completed(found)
            self._save(found)
            outcome = replace(outcome, report=stored.as_json(found))
        self.journal.add(
            "end",
            outcome.steps,
            ending=outcome.ending,
            best_step=outcome.best_step,
            best_eval_loss=outcome.eval_loss,
            verdict=outcome.verdict,
            report=outcome.report,
        )
        if self.is_interrupted:
            raise KeyboardInterrupt
        return outcome

    def after_a_failure(self) -> None:
        if self.record.options.report and (
            found := of_a_run.from_the_log(self.folder, self.record)
        ):
            self._save(found)

    def _completed(self, begun: Report) -> Report:
        running = self.layout.for_inference()
        with gentle_interrupt() as interrupted:
            check_stop = stop_check(lambda: interrupted.is_set() or self.should_stop())
            try:
                return of_a_run.completed(begun, self.folder, self.record, *running, check_stop)
            except Stopped:
                pass
            except (ModelError, OSError, RuntimeError, MemoryError) as error:
                why = str(error) if isinstance(error, ModelError) else cause_of(error)
                report.notice(
                    Message("The result is saved, but its report is not complete: {}", why)
                )
            finally:
                self.is_interrupted = interrupted.is_set()
        return begun

    def _save(self, found: Report) -> None:
        try:
            stored.save(self.folder, found)
        except OSError as error:
            report.notice(Message("The report cannot be saved: {}.", reason_of(error)))
