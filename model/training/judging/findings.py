"""The figures of a report, as `report.json` stores them. Losses are in nats per token."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

VERSION = 1
FILE = "report.json"
NEGLIGIBLE = 0.01  # a smaller difference of losses means nothing to a reader
Verdict = Literal["better", "same", "worse", "unmeasured"]


class Learned(BaseModel):
    verdict: Verdict = "unmeasured"
    base_loss: float | None = None
    loss: float | None = None
    margin: float | None = None  # a smaller difference of the losses may be chance
    tokens: int = 0
    held_out: bool = True  # False if the model may have been trained on the measured text


class Forgot(BaseModel):
    """The losses on text that the base itself wrote."""

    base_loss: float
    loss: float
    margin: float
    tokens: int


class Copies(BaseModel):
    """How many of some passages a model continues word for word."""

    passages: int
    by_base: int
    by_model: int


class Copy(BaseModel):
    prompt: str  # the last words before the copy
    text: str
    words: int


class Copied(BaseModel):
    flagged: bool  # the model copies something that the base does not know
    share: float  # of the training text, that the passages make up
    training: Copies
    held_out: Copies
    longest: Copy | None  # of those that the base does not know


class Pair(BaseModel):
    prompt: str
    seed: int
    before: str | None  # None if there is no base
    after: str
    reply: bool  # then `prompt` is the user's last message


class Training(BaseModel):
    """The facts of a run that the advice depends on."""

    method: str
    adapter: bool
    learning_rate: float
    replay: float
    tokens: int
    steps: int
    best_step: int
    was_improving: bool  # the last evaluation was as good as the best
    conversations: bool
    base_strength: float  # if the base was an adapter


class Report(BaseModel):
    version: int = VERSION
    base: str | None  # None for a model that was trained from scratch
    model: str
    learned: Learned
    forgot: Forgot | None = None
    copied: Copied | None = None
    side_by_side: list[Pair] = []
    training: Training | None = None
    complete: bool = False  # False if only `learned` was measured
    thorough: bool = False  # it had no limit on its time

    @property
    def could_say_more(self) -> bool:
        """Whether measuring without a limit on the time would cover more."""
        return not self.thorough and (self.copied is None or self.copied.share < 0.9)


def read(folder: Path) -> Report | None:
    """Returns None if the report is missing, damaged or of a newer Solotron."""
    with suppress(OSError, ValidationError):
        if (report := Report.model_validate_json((folder / FILE).read_bytes())).version <= VERSION:
            return report
    return None
