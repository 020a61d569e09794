"""A loaded model. `encode`, `decode`, `logits`, `generate`, `stream` and `score` are public."""

import operator
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .errors import ModelError
from .generation import scoring
from .generation.scheduler import Scheduler
from .generation.task import Priority, Task, never
from .generation.writing import Request, Sample, Update, Writing, never_written
from .settings import MAX_PROMPT_CHARACTERS, Settings, parse_settings
from .tokenization.base import Tokenizer

Prompt = str | list[int]
_MAX_SCORED_CHARACTERS = 32 << 20


class Model:
    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, vocab: int, facts: dict[str, Any]
    ) -> None:
        self.scheduler, self.tokenizer = Scheduler(backend), tokenizer
        self.context, self.vocab, self.facts = backend.context, vocab, facts
        self._never = never_written(tokenizer, vocab)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(self._checked_text(text, _MAX_SCORED_CHARACTERS))

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self.checked_ids(ids))

    def logits(self, ids: Iterable[int]) -> Tensor:
        """Float32 [len(ids), embedding rows] on the CPU, before any masking or filter."""
        tokens = self.checked_ids(ids)
        if not 0 < len(tokens) <= self.context:
            raise ModelError(f"Give between 1 and {self.context} ids, the model's context.")
        logits = torch.empty(len(tokens), self.vocab, dtype=torch.float32, device="cpu")
        for first, table in self.scheduler.drive(scoring.logit_tables(self.scheduler, tokens)):
            logits[first : first + len(table)] = table
        return logits

    def generate(self, prompt: str | Sequence[str], **settings: Any) -> list[Sample]:
        """`num_samples` samples for each prompt, in the order of the prompts.

        If some fail, the others are finished first, and are in the error's `samples`.
        """
        parsed = parse_settings(settings)
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        ends = [update for update in self.run(self.requests(prompts, parsed)) if update.ends]
        ends.sort(key=lambda update: update.index)
        samples = [update.sample for update in ends if update.sample]
        if error := next((update.error for update in ends if update.error), None):
            vars(error)["samples"] = samples
            raise error
        return samples

    def stream(self, prompt: str, **settings: Any) -> Iterator[str]:
        """The text of one sample, piece by piece."""
        parsed = parse_settings(settings)
        if parsed.num_samples > 1 or not isinstance(prompt, str):
            raise ModelError("`stream` writes one sample of one text. Use `generate` for more.")
        return _texts(self.run(self.requests([prompt], parsed)))

    def score(self, text: str, stride: int | None = None) -> scoring.Score:
        """Mean loss and perplexity. Windows overlap by half unless `stride` says otherwise."""
        stride = scoring.check_stride(stride, self.context)
        return scoring.score(self.scheduler, self.encode(text), stride)

    def checked_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, ids.tolist() if torch.is_tensor(ids) else ids))
        except TypeError:
            raise ModelError("Ids must be a list of whole numbers, as `encode` gives.") from None
        if not all(0 <= token < self.vocab for token in tokens):
            raise ModelError(f"Ids must lie between 0 and {self.vocab - 1} for this model.")
        return tokens

    def _checked_text(self, given: object, limit: int) -> str:
        text = _as_text(given, limit)
        if unknown := sorted(self.tokenizer.unknown_characters(text)):
            raise ModelError(
                f"The model knows only the {self.tokenizer.size} characters that it was trained "
                f"on, and not {', '.join(map(repr, unknown[:10]))}. Write the text without them."
            )
        return text

    def prompt_ids(self, prompt: str) -> list[int]:
        """Where tokens carry their space in front, one left at the end would derail the model."""
        text = self._checked_text(prompt, MAX_PROMPT_CHARACTERS)
        return self.tokenizer.encode(text.rstrip(" ") if self.tokenizer.spaces_lead else text)

    def requests(
        self, prompts: Sequence[Any], settings: Settings, alternatives: int | None = None
    ) -> Iterator[Request]:
        """Sample i of a prompt has seed + i; a repeated prompt counts on from its last one."""
        for prompt in prompts:  # every fault shows before the first token
            if isinstance(prompt, list):
                self.checked_ids(prompt)
            else:
                self._checked_text(prompt, MAX_PROMPT_CHARACTERS)
        seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        used: Counter[str] = Counter()

        def of(prompt: Prompt) -> Iterator[Request]:
            text = prompt if isinstance(prompt, str) else self.decode(prompt).rstrip("\ufffd")
            ids = self.prompt_ids(prompt) if isinstance(prompt, str) else prompt
            for _ in range(settings.num_samples):
                yield Request(text, ids, seed + used[text], settings, alternatives)
                used[text] += 1

        return (request for prompt in prompts for request in of(prompt))

    def follow(
        self,
        requests: Iterable[Request],
        cancelled: Callable[[], bool] = never,
        priority: Priority = Priority.NORMAL,
    ) -> Iterator[Update | None]:
        """The requests' updates, and None whenever `scheduler.step()` must be called first."""
        parts = self.tokenizer, self._never, self.vocab, self.context
        sequences = (Writing(index, request, *parts) for index, request in enumerate(requests))
        return self.scheduler.follow(Task(sequences, cancelled, priority))

    def run(
        self, requests: Iterable[Request], cancelled: Callable[[], bool] = never
    ) -> Iterator[Update]:
        """`follow`, for a caller that takes the steps itself."""
        return self.scheduler.drive(self.follow(requests, cancelled))


def _texts(updates: Iterator[Update]) -> Iterator[str]:
    for update in updates:
        if update.error:
            raise update.error
        if update.text:
            yield update.text


def _as_text(text: object, limit: int) -> str:
    if not isinstance(text, str):
        raise ModelError(f"A prompt must be text, not {type(text).__name__}.")
    if len(text) > limit:
        raise ModelError(f"The text is past the limit of {limit:,} characters. Give a part of it.")
    try:
        text.encode("utf-8")
    except UnicodeEncodeError:
        raise ModelError(
            "The text holds bytes that are not characters. Give it in a file saved as UTF-8."
        ) from None
    return text
