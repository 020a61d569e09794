"""Beam search, as transformers defines it with `early_stopping=False`.

In each round, every beam asks the scheduler for one row of logits. A beam continues in its parent's
KV cache, or in a copy of it, so no token is computed twice. Only the winning beams are turned into
samples.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .. import report
from ..backends import host_sampling
from ..backends.draws import LEAST_TEMPERATURE, Choice, Floats
from ..errors import ModelError
from ..tokenization.continuation import Continuation
from ..window import window_start
from .penalties import Penalties
from .request import Request, Update, Vocabulary
from .scheduler import Scheduler
from .scoring import Scoring
from .slots import Slot
from .task import Priority, Task
from .writing import Writing, random_stream

_FILTERED_OUT = -1e9  # such a token is taken only when there would be too few beams without it


@dataclass(eq=False)
class Beam:
    choices: list[Choice]
    score: float  # the sum of its tokens' log-probabilities, after penalties
    penalties: Penalties
    text: Continuation | None  # only to find stop strings
    parent: int = 0  # the parent's index in the previous round

    def with_token(self, choice: Choice, score: float, parent: int = 0) -> "Beam":
        text = self.text and self.text.fork()
        child = Beam([*self.choices, choice], score, self.penalties.fork(), text, parent)
        child.penalties.append(choice.token)
        if text:
            text.push(choice.token)
        return child


class BeamRow(Scoring):
    """Gets the logits after a beam's last token."""

    logits: Floats
    used_slot: Slot | None = None

    def __init__(self, window: list[int]) -> None:
        super().__init__(window, len(window) - 1)
        self.keeps_cache = True

    def advance(self, logits: Tensor) -> None:
        self.logits, self.used_slot, self.done = logits[0].cpu().numpy(), self.slot, True


class Candidate(NamedTuple):
    rank: float  # the score, with noise if it is sampled
    score: float
    beam: int
    token: int


class BeamSearch:
    def __init__(
        self,
        requests: list[Request],
        vocabulary: Vocabulary,
        scheduler: Scheduler,
        notified: set[str],
    ) -> None:
        """Takes one request per result. `notified` holds the notices already shown."""
        self._notified = notified
        self._requests, self._vocabulary, self._scheduler = requests, vocabulary, scheduler
        self._request, self._settings = requests[0], requests[0].settings
        tokenizer, settings = vocabulary.tokenizer, self._settings
        self._prompt = self._request.ids or [tokenizer.start_id]
        self._width = settings.num_beams * max(2, 1 + len(tokenizer.end_ids))  # candidates kept
        self._limit = settings.max_new_tokens
        self._noise = np.random.default_rng(
            random_stream(self._request.seed, self._prompt).getrandbits(64)
        )
        text = self._request.continuation(tokenizer) if settings.stop else None
        root = Beam([], 0, Penalties(self._request, vocabulary), text)
        self._running: list[Beam] = [] if self._has_ended(root) else [root]
        self._finished: list[Beam] = [] if self._running else [root]

    def updates(
        self, first_index: int, cancelled: Callable[[], bool], priority: Priority
    ) -> Iterator[Update | None]:
        """Yields the results' updates, the best beam first, and None whenever a step is needed."""
        context = self._scheduler.backend.context
        results = [
            Writing(index, request, self._vocabulary, context)
            for index, request in enumerate(self._requests, first_index)
        ]
        try:
            while self._running and (
                rows := (yield from self._compute_logits(cancelled, priority))
            ):
                self._advance(rows)
        except ModelError as error:
            yield from (Update(first_index + i, "", error=error) for i in range(len(results)))
            return
        best = sorted(self._finished + self._running, key=self._ranked_by, reverse=True)
        for place, result in enumerate(results):
            beam = best[min(place, len(best) - 1)]
            result.take(beam.choices)
            if not result.done:
                result.finish("cancelled" if self._running else "length")
            result.output[-1].score = self._ranked_by(beam)
            for item in result.output:
                if isinstance(item, report.Notice):
                    self._notify(item)
                else:
                    yield item

    def _notify(self, notice: str) -> None:
        if notice not in self._notified:
            self._notified.add(notice)
            report.notice(notice)

    def _start(self, beam: Beam) -> int:
        return window_start(len(self._prompt) + len(beam.choices), self._scheduler.backend.context)

    def _compute_logits(
        self, cancelled: Callable[[], bool], priority: Priority
    ) -> Generator[None, None, list[BeamRow]]:
        """Computes each running beam's next-token logits. Returns an empty list if cancelled."""
        start, pinned = self._start(self._running[0]), self._request.pinned
        if start:
            self._notify(report.WindowSlid.at(self._scheduler.backend.context))
        rows = []
        for beam in self._running:
            ids = self._prompt + [choice.token for choice in beam.choices]
            rows.append(BeamRow(ids[:pinned] + ids[start + pinned :]))
        yield from self._scheduler.follow(Task(rows, cancelled, priority))
        if error := next((row.error for row in rows if row.error), None):
            raise error
        return rows if all(row.used_slot for row in rows) else []

    def _advance(self, rows: list[BeamRow]) -> None:
        beams, wanted = self._running, self._settings.num_beams
        candidates = [
            candidate
            for number, row in enumerate(rows)
            for candidate in self._candidates(number, row.logits)
        ]
        candidates.sort(key=lambda candidate: -candidate.rank)
        chosen = sorted(candidates[: self._width], key=lambda candidate: -candidate.score)
        running: list[Beam] = []
        for place, (_, score, number, token) in enumerate(chosen):
            if len(running) == wanted:
                break
            choice, row = Choice(token), rows[number]
            if self._request.alternatives is not None:
                choice = host_sampling.with_logprobs(row.logits, token, self._request.alternatives)
            child = beams[number].with_token(choice, score, number)
            if not self._has_ended(child):
                running.append(child)
            elif place < wanted:
                self._finished.append(child)
        self._finished = sorted(self._finished, key=self._ranked_by, reverse=True)[:wanted]
        full = len(self._finished) == wanted
        if running and full and self._ranked_by(running[0]) <= self._ranked_by(self._finished[-1]):
            running = []

        # Beams that share a parent go first, while the parent's KV cache is still there to copy.
        children = Counter(beam.parent for beam in running)
        self._running = sorted(running, key=lambda beam: (-children[beam.parent], beam.parent))
        for number, row in enumerate(rows):
            if row.used_slot:
                row.used_slot.disposable = not children[number]

    def _candidates(self, number: int, logits: Floats) -> Iterator[Candidate]:
        """Yields the best candidates for one beam's next token."""
        beam, settings = self._running[number], self._settings
        scores = logits - np.float32(host_sampling.log_total(logits))
        host_sampling.apply_edits(scores, beam.penalties.edits(self._start(beam)))
        tokens = host_sampling.largest(scores, min(self._width, len(scores)))
        tokens = tokens[np.isfinite(scores[tokens])]
        if settings.takes_likeliest:
            ranks = totals = scores[tokens] + np.float32(beam.score)
        else:
            passing = host_sampling.passing(scores, settings)
            places = np.minimum(np.searchsorted(passing, tokens), len(passing) - 1)
            spare = tokens[passing[places] != tokens]
            tokens = np.concatenate([passing, spare])
            totals = scores[tokens].astype(np.float64) / max(
                settings.temperature, LEAST_TEMPERATURE
            )
            totals[len(passing) :] += _FILTERED_OUT
            totals += beam.score
            ranks = totals + self._gumbel_noise(len(tokens))  # samples without replacement
        for at in host_sampling.largest(ranks, min(self._width, len(ranks))):
            yield Candidate(float(ranks[at]), float(totals[at]), number, int(tokens[at]))

    def _gumbel_noise(self, size: int) -> NDArray[np.float64]:
        """Returns the same values as `Generator.gumbel`, but with vectorised logarithms."""
        return -np.log(-np.log(1 - self._noise.random(size)))

    def _has_ended(self, beam: Beam) -> bool:
        last = beam.choices[-1].token if beam.choices else None
        stopped = beam.text is not None and beam.text.stopped
        return (
            stopped
            or len(beam.choices) == self._limit
            or last in self._request.end_ids(self._vocabulary.tokenizer)
            or beam.penalties.is_complete
        )

    def _ranked_by(self, beam: Beam) -> float:
        length = max(1, len(beam.choices))
        return float(beam.score / length**self._settings.length_penalty)
