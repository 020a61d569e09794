"""Measures a base and a tuned model on the same passages, with one of them in memory at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from ... import report
from ...chat.messages import Turn
from ...engine import Model
from ...settings import CHAT_DEFAULTS, parse_settings
from ..steps import heap
from ..steps.replay import own_samples
from . import copying, verdict
from .findings import Copied, Forgot, Learned, Pair
from .passages import Passage, Text, transcript
from .reading import Reading, read

Load = Callable[[], Model]
Prompt = str | list[Turn]
GENERAL_LENGTH = 64  # tokens in each text that the base writes
_SAMPLE_TOKENS = 40


@dataclass(frozen=True)
class Exam:
    training: Sequence[Passage]
    held_out: Sequence[Passage]
    prompts: Sequence[Prompt]
    general_texts: int  # how many the base writes
    share: float  # of the training text, that its passages make up
    seed: int = 0


@dataclass
class _Answers:
    training: list[Reading] = field(default_factory=list)
    held_out: list[Reading] = field(default_factory=list)
    general: list[Reading] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)


class Measurements:
    def __init__(
        self, exam: Exam, base: Load | None, tuned: Load, check_stop: Callable[[], None]
    ) -> None:
        self._exam, self._check_stop, self._general = exam, check_stop, list[Text]()
        each = len(exam.training) + len(exam.held_out) + exam.general_texts
        self._done, self._total = 0, each * (2 if base else 1) + 1
        self._base = self._answers(base, is_base=True) if base else _Answers()
        self._tuned = self._answers(tuned, is_base=False)
        report.progress(report.Stage.JUDGING, self._total, self._total)

    def _answers(self, load: Load, is_base: bool) -> _Answers:
        heap.make_room()
        self._check_stop()
        model, exam = load(), self._exam
        report.progress(report.Stage.JUDGING, self._done, self._total)
        if is_base:
            length = max(1, min(GENERAL_LENGTH, model.context - 1))
            written = own_samples(model, exam.general_texts, length, 0, self._check_stop)
            self._general = [Text(sample.text) for sample in written]
        answers = _Answers(self._read(model, exam.training), self._read(model, exam.held_out))
        if not any(model.tokenizer.unknown_characters(one.text) for one in self._general):
            answers.general = self._read(model, self._general)
        with report.held_back():
            answers.samples = self._write(model)
        return answers

    def _read(self, model: Model, passages: Sequence[Passage]) -> list[Reading]:
        readings = []
        for passage in passages:
            self._check_stop()
            readings.append(read(model, passage))
            self._done += 1
            report.progress(report.Stage.JUDGING, self._done, self._total)
        return readings

    def _write(self, model: Model) -> list[str]:
        settings = {"max_new_tokens": _SAMPLE_TOKENS, "seed": self._exam.seed}
        texts = [prompt for prompt in self._exam.prompts if isinstance(prompt, str)]
        continuations = iter(model.generate(texts, **settings) if texts else [])

        def reply(turns: list[Turn]) -> str:
            self._check_stop()
            if not model.chat_template:
                return model.generate(transcript(turns), stop="\nUser:", **settings)[0].text.strip()
            [one] = model.replies_to(model.question(turns, parse_settings(settings, CHAT_DEFAULTS)))
            return one.text or one.reasoning

        return [
            next(continuations).text if isinstance(prompt, str) else reply(prompt)
            for prompt in self._exam.prompts
        ]

    def learned(self) -> Learned:
        """Uses the held-out passages if there are any, and else the others."""
        held_out = bool(self._exam.held_out)
        base, tuned = (a.held_out if held_out else a.training for a in (self._base, self._tuned))
        losses = _losses(base, tuned)
        return verdict.judged(*losses, held_out) if losses else Learned(held_out=held_out)

    def forgot(self) -> Forgot | None:
        losses = _losses(self._base.general, self._tuned.general)
        return losses and Forgot(
            base_loss=losses[0], loss=losses[1], margin=losses[2], tokens=losses[3]
        )

    def copied(self) -> Copied:
        base, tuned = self._base, self._tuned
        return copying.copied(
            base.training, tuned.training, base.held_out, tuned.held_out, self._exam.share
        )

    def side_by_side(self) -> list[Pair]:
        exam = self._exam
        return [
            Pair(
                prompt=prompt if isinstance(prompt, str) else prompt[-1]["content"],
                seed=exam.seed,
                before=old,
                after=new,
                reply=not isinstance(prompt, str),
            )
            for prompt, old, new in zip_longest(
                exam.prompts, self._base.samples, self._tuned.samples
            )
        ]


def _losses(base: list[Reading], tuned: list[Reading]) -> tuple[float, float, float, int] | None:
    """Returns both mean losses, their margin, and the base's number of tokens.

    The tuned model's loss is taken per byte, and then per token of the base, so that it compares
    across tokenizers.
    """
    pairs = [(old, new) for old, new in zip(base, tuned) if sum(old.sizes) and sum(new.sizes)]
    if not pairs:
        return None
    tokens = sum(len(old.losses) for old, _ in pairs)
    sizes = [list(chain.from_iterable(one.sizes for one in side)) for side in zip(*pairs)]
    before = [loss for old, _ in pairs for loss in old.losses]
    after = [loss * sum(old.sizes) / sum(new.sizes) for old, new in pairs for loss in new.losses]
    count = verdict.count_of_parts(tokens)
    parts = verdict.in_parts(before, count, sizes[0]), verdict.in_parts(after, count, sizes[1])
    return sum(before) / tokens, sum(after) / tokens, verdict.margin_of(*parts, tokens), tokens
