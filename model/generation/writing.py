"""The sequence that writes a sample, with its own settings, random stream and window."""

import random
import time
import zlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..backends.sampling import Choice, Draw, Ids
from ..report import WindowSlid
from ..settings import Settings
from ..tokenization.base import Tokenizer
from ..tokenization.continuation import Continuation
from .penalties import Penalties
from .sequence import Sequence

FinishReason = Literal["eos", "stop", "length", "cancelled"]
END_PIECE = "<|endoftext|>"


@dataclass(frozen=True)
class Request:
    """For one sample."""

    prompt: str
    ids: list[int]  # may be empty
    seed: int
    settings: Settings
    alternatives: int | None = None  # asks for log-probabilities, and this many likeliest tokens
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


@dataclass(slots=True)
class Update:
    """One token of sample number `index`, or its end, or both."""

    index: int
    text: str
    choice: Choice | None = None
    pieces: tuple[str, ...] = ()  # with log-probabilities: the choice's, then each alternative's
    sample: Sample | None = None
    error: Exception | None = None  # it ends without a sample

    @property
    def ends(self) -> bool:
        return self.sample is not None or self.error is not None


def window_start(length: int, context: int) -> int:
    """Positions are absolute, so each slide voids the cache: slide a quarter at a time."""
    step = max(1, context // 4)
    return max(0, -(-(length - context) // step) * step)


def never_written(tokenizer: Tokenizer, vocab: int) -> Ids:
    padding = set(range(tokenizer.size, vocab)) - set(tokenizer.end_ids)
    return np.array([*padding, *tokenizer.banned_ids], np.int64)


class Writing(Sequence):
    samples = True

    def __init__(
        self,
        index: int,
        request: Request,
        tokenizer: Tokenizer,
        never: Ids,
        vocab: int,
        context: int,
    ) -> None:
        super().__init__(list(request.ids or [tokenizer.start_id]))
        settings = request.settings
        self._index, self._request, self._context = index, request, context
        self._end_ids, self._prompt_length = tokenizer.end_ids, len(self.ids)
        self._limit = len(self.ids) + len(request.forced) + settings.max_new_tokens
        self._penalties = Penalties(settings, self.ids, never, tokenizer.end_ids, vocab)
        self._text = Continuation(
            tokenizer, request.prompt, request.ids, settings.stop, settings.tidy_spaces
        )
        # With the prompt mixed in, different prompts under one seed get unrelated streams.
        mark = zlib.crc32(np.array(self.ids, "<i8").tobytes())
        self._random = random.Random(f"{request.seed}/{mark}").random
        self._draw = Draw(settings, self._penalties.no_history, 0, request.alternatives)
        self._began = time.perf_counter()

    def begin(self) -> None:
        for token in self._request.forced:
            if not self.done:
                self._append(Choice(token))
        self._draw.uniform = self._random()
        if not self.done and len(self.ids) == self._limit:
            self.output.append(self._finish("length"))
        elif not self.done:
            self._slide()

    def reusable(self) -> int:
        return len(self.ids) - self.start - 1

    def draw(self) -> Draw:
        """The same until a choice is taken, so a step can be tried again."""
        self._draw.edits = self._penalties.edits(self.start)
        return self._draw

    def advance(self, choice: Choice) -> None:
        """Take the token that was drawn."""
        self._append(choice)
        self._draw.uniform = self._random()
        if len(self.ids) - self.start > self._context and not self.done:
            self._slide()

    def _append(self, choice: Choice) -> None:
        token, text = choice.token, self._text
        others = self._previews(choice) if choice.alternatives else ()
        self.ids.append(token)
        self._penalties.append(token)
        ended = token in self._end_ids
        update = Update(self._index, "" if ended else text.push(token), choice)
        if ended or text.stopped or len(self.ids) == self._limit:
            last = self._finish("eos" if ended else "length")
            update.text, update.sample = update.text + last.text, last.sample
        if choice.logprob is not None:
            update.pieces = (END_PIECE if ended else text.piece, *others)
        self.output.append(update)

    def _previews(self, choice: Choice) -> list[str]:
        tokens = (token for token, _ in choice.alternatives)
        return [END_PIECE if t in self._end_ids else self._text.preview(t) for t in tokens]

    def _slide(self) -> None:
        if start := window_start(len(self.ids), self._context):
            self.start = start
            self.notify(WindowSlid.at(self._context))

    def cancel(self) -> None:
        self.output.append(self._finish("cancelled"))

    def fail(self, error: Exception) -> None:
        self.done = True
        self.output.append(Update(self._index, "", error=error))

    def _finish(self, reason: FinishReason) -> Update:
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
        return Update(self._index, rest, sample=sample)
