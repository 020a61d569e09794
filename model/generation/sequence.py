"""The token loop: rows join as others finish, and each has its own random stream and window."""

import random
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from model import report
from model.backends.sampling import NO_IDS, Choice, Draw, choose, repeating_ids
from model.generation.scheduler import Predictor
from model.settings import Settings
from model.tokenization.base import Tokenizer
from model.tokenization.continuation import Continuation

FinishReason = Literal["eos", "stop", "length", "cancelled"]
END_PIECE = "<|endoftext|>"
PENALTY_WINDOW = 4096  # keeps a token's cost flat for networks with no context limit


@dataclass(frozen=True)
class Request:
    prompt: str
    ids: list[int]  # may be empty
    seed: int
    forced: tuple[int, ...] = ()  # tokens that the continuation must begin with


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation only
    prompt_ids: list[int]
    ids: list[int]  # an end token included
    finish_reason: FinishReason
    seed: int
    tokens_per_second: float


@dataclass(frozen=True)
class Update:
    """One token of sample number `index`, or its end, or both."""

    index: int
    text: str
    choice: Choice | None = None
    pieces: tuple[str, ...] = ()  # the text of the choice, then of each of its alternatives
    sample: Sample | None = None


def window_start(length: int, context: int) -> int:
    """Positions are absolute, so each slide voids the cache: slide a quarter at a time."""
    step = max(1, context // 4)
    return max(0, -(-(length - context) // step) * step)


class _Row:
    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, settings: Settings
    ) -> None:
        self.index, self._request, self._settings = index, request, settings
        self._end_ids = tokenizer.end_ids
        self.ids = list(request.ids or [tokenizer.start_id])
        self._prompt_length = len(self.ids)
        # With the prompt mixed in, different prompts under one seed get unrelated streams.
        mark = zlib.crc32(np.array(self.ids, "<i8").tobytes())
        self._random = random.Random(f"{request.seed}/{mark}")
        self._text = Continuation(
            tokenizer, request.prompt, request.ids, settings.stop, settings.tidy_spaces
        )
        self._array = np.array(self.ids + [0] * (len(request.forced) + settings.max_new_tokens))
        self._limit = len(self._array)
        self._began = time.perf_counter()
        self.done = False

    def draw(self, start: int, never: np.ndarray, vocab: int) -> Draw:
        settings, end = self._settings, len(self.ids)
        start = max(start, end - PENALTY_WINDOW)
        seen, written = self._array[start:end], self._array[max(start, self._prompt_length) : end]
        early = end - self._prompt_length < settings.min_new_tokens
        banned = np.concatenate([never, np.array(self._end_ids, np.int64) if early else NO_IDS])
        repeats = np.concatenate([banned, repeating_ids(seen, settings.banned_run)])
        if len(repeats) < vocab or len(np.unique(repeats)) < vocab:  # else nothing would be left
            banned = repeats
        return Draw(seen, written, banned, self._random.random())

    def opening(self) -> Iterator[Update]:
        for token in self._request.forced:
            if not self.done:
                yield self.advance(Choice(token))
        if not self.done and len(self.ids) == self._limit:
            yield self.finish("length")

    def advance(self, choice: Choice) -> Update:
        rivals = [
            END_PIECE if token in self._end_ids else self._text.preview(token)
            for token, _ in choice.alternatives
        ]
        self._array[len(self.ids)] = choice.token
        self.ids.append(choice.token)
        ended = choice.token in self._end_ids
        text, sample = "" if ended else self._text.push(choice.token), None
        if ended or self._text.stopped or len(self.ids) == self._limit:
            last = self.finish("eos" if ended else "length")
            text, sample = text + last.text, last.sample
        pieces = (END_PIECE if ended else self._text.piece, *rivals)
        return Update(self.index, text, choice, pieces, sample)

    def finish(self, reason: FinishReason) -> Update:
        self.done, rest = True, self._text.finish()
        ids = self.ids[self._prompt_length :]
        sample = Sample(
            prompt=self._request.prompt,
            text=self._text.text,
            prompt_ids=self.ids[: self._prompt_length],
            ids=ids,
            finish_reason="stop" if self._text.stopped else reason,
            seed=self._request.seed,
            tokens_per_second=round(len(ids) / max(time.perf_counter() - self._began, 1e-6), 2),
        )
        return Update(self.index, rest, sample=sample)


def write(
    predictor: Predictor,
    tokenizer: Tokenizer,
    vocab: int,
    requests: Iterable[Request],
    settings: Settings,
    alternatives: int | None = None,
    cancelled: Callable[[], bool] = bool,
) -> Iterator[Update]:
    """Once `cancelled()` is true, the samples under way end with what they have."""
    backend = predictor.backend
    padding = set(range(tokenizer.size, vocab)) - set(tokenizer.end_ids)
    never = np.array([*padding, *tokenizer.banned_ids], np.int64)
    waiting = enumerate(requests)
    rows: list[_Row] = []
    told_of_sliding = False
    while not cancelled():
        holes = [place for place, row in enumerate(rows) if row.done]
        while (holes or len(rows) < backend.max_rows) and (entry := next(waiting, None)):
            row = _Row(*entry, tokenizer, settings)
            yield from row.opening()
            if not row.done and holes:
                rows[holes.pop()] = row
            elif not row.done:
                rows.append(row)
        for hole in reversed(holes):  # moving a row copies its cache, so move as few as possible
            rows[hole] = rows[-1]
            rows.pop()
        if not rows:
            return

        starts = [window_start(len(row.ids), backend.context) for row in rows]
        if any(starts) and not told_of_sliding:
            told_of_sliding = True
            report.notice(
                f"The text is longer than the model's context of {backend.context} tokens, "
                "so it sees only the latest part."
            )
        windows = [row.ids[start:] for row, start in zip(rows, starts)]
        draws = [row.draw(start, never, vocab) for row, start in zip(rows, starts)]
        while not (
            choices := choose(predictor.predict(windows)[:, 0], draws, settings, alternatives)
        ):
            predictor.recover()
        yield from [row.advance(choice) for row, choice in zip(rows, choices)]
    yield from [row.finish("cancelled") for row in rows if not row.done]
