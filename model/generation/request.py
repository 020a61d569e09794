"""The types of generation requests and their results."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, Self, TypeVar

import numpy as np

from ..backends.draws import Choice, Ids
from ..settings import Settings
from ..tokenization.base import Tokenizer
from ..tokenization.continuation import Continuation

if TYPE_CHECKING:
    from .constraints.matching import Constraint, Constraints

FinishReason = Literal["eos", "stop", "length", "cancelled"]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    rows: int  # of the embedding
    never: Ids  # the tokens that are never sampled

    @classmethod
    def of(cls, tokenizer: Tokenizer, rows: int) -> Self:
        padding = set(range(tokenizer.size, rows)) - set(tokenizer.end_ids)
        return cls(tokenizer, rows, np.array([*padding, *tokenizer.banned_ids], np.int64))

    @cached_property
    def _constraints(self) -> "Constraints":
        from .constraints.matching import Constraints

        return Constraints(self.tokenizer, self.rows, self.never.tolist())

    def constraint(self, settings: Settings) -> "Constraint | None":
        """Returns the settings' constraint at the start of a text. An unusable one raises."""
        return self._constraints.start(*settings.constraint) if settings.constraint else None


class Part(NamedTuple):
    """The tokens from `start` to `end` of a prompt, which a setting has added to it."""

    setting: str
    name: str  # of a world info entry
    start: int
    end: int


@dataclass(frozen=True)
class Request:
    """A request for one sample."""

    prompt: str
    ids: list[int]  # may be empty
    seed: int
    settings: Settings
    alternatives: int | None = None  # if set, return log-probabilities and this many top tokens
    pinned: int = 0  # how many of `ids` stay when the window slides, as the memory does
    not_first: tuple[int, ...] = ()  # tokens that the sample may not begin with
    begun: Continuation | None = None  # the decoding state, if `ids` end in an earlier sample's
    stop_ids: tuple[int, ...] = ()  # tokens that end the sample, beside the tokenizer's end tokens
    parts: tuple[Part, ...] = ()  # the world info and the author's note in `ids`
    left_out: tuple[str, ...] = ()  # the names of the entries that were over the token budget

    def end_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        return tokenizer.end_ids + self.stop_ids

    def continuation(self, tokenizer: Tokenizer) -> Continuation:
        if self.begun:
            return self.begun.fork()
        stops, tidied = self.settings.stop, self.settings.tidy_spaces
        return Continuation(tokenizer, self.prompt, self.ids, stops, tidied)


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the continuation only
    prompt_ids: list[int]
    ids: list[int]  # an end token included
    finish_reason: FinishReason
    seed: int
    tokens_per_second: float
    cut_off: bool = False  # it ended before its schema, regex or grammar was satisfied


@dataclass(slots=True)
class Update:
    """Reports a new token of sample number `index`, the end of that sample, or both."""

    index: int
    text: str
    choice: Choice | None = None
    pieces: tuple[str, ...] = ()  # with log-probabilities: the choice's, then each alternative's
    sample: Sample | None = None
    error: Exception | None = None  # set if the sample failed
    reasoning: str = ""  # in a chat, the new reasoning, which is not part of `text`
    score: float | None = None  # in beam search, the score that the sample was ranked by

    @property
    def ends(self) -> bool:
        return self.sample is not None or self.error is not None


UpdateOrWait = TypeVar("UpdateOrWait", bound=Update | None)  # None asks for a scheduler step
