"""A loaded model. `encode`, `decode`, `logits`, `generate`, `stream` and `score` are public."""

import operator
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from model.backends import Backend
from model.errors import ModelError
from model.generation import scoring
from model.generation.scheduler import Predictor
from model.generation.sequence import Request, Sample, Update, write
from model.settings import MAX_PROMPT_CHARACTERS, Settings, parse_settings
from model.tokenization.base import Tokenizer

Prompt = str | list[int]
_MAX_SCORED_CHARACTERS = 32 << 20


class Model:
    def __init__(
        self, backend: Backend, tokenizer: Tokenizer, vocab: int, facts: dict[str, Any]
    ) -> None:
        self.predictor, self.tokenizer = Predictor(backend), tokenizer
        self.context, self.vocab, self.facts = backend.context, vocab, facts

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(_checked_text(text, _MAX_SCORED_CHARACTERS))

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self.checked_ids(ids))

    def logits(self, ids: Iterable[int]) -> Tensor:
        """Float32 [len(ids), embedding rows] on the CPU, before any masking or filter."""
        tokens = self.checked_ids(ids)
        if not 0 < len(tokens) <= self.context:
            raise ModelError(f"Give between 1 and {self.context} ids, the model's context.")
        return scoring.finite_logits(self.predictor, tokens, len(tokens)).to("cpu", copy=True)

    def generate(self, prompt: str | Sequence[str], **settings: Any) -> list[Sample]:
        """`num_samples` samples for each prompt, in the order of the prompts."""
        parsed = parse_settings(settings)
        prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        updates = self.run(self.requests(prompts, parsed), parsed)
        finished = {update.index: update.sample for update in updates if update.sample}
        return [finished[index] for index in sorted(finished)]

    def stream(self, prompt: str, **settings: Any) -> Iterator[str]:
        """The text of one sample, piece by piece."""
        parsed = parse_settings(settings)
        if parsed.num_samples > 1 or not isinstance(prompt, str):
            raise ModelError("`stream` writes one sample of one text. Use `generate` for more.")
        updates = self.run(self.requests([prompt], parsed), parsed)
        return (update.text for update in updates if update.text)

    def score(self, text: str, stride: int | None = None) -> scoring.Score:
        """Mean loss and perplexity. Windows overlap by half unless `stride` says otherwise."""
        stride = scoring.check_stride(stride, self.context)
        return scoring.score(self.predictor, self.encode(text), stride)

    def checked_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, ids.tolist() if torch.is_tensor(ids) else ids))
        except TypeError:
            raise ModelError("Ids must be a list of whole numbers, as `encode` gives.") from None
        if not all(0 <= token < self.vocab for token in tokens):
            raise ModelError(f"Ids must lie between 0 and {self.vocab - 1} for this model.")
        return tokens

    def prompt_ids(self, prompt: str) -> list[int]:
        """Tokens carry their space in front, so a space left at the end would derail the model."""
        return self.tokenizer.encode(_checked_text(prompt, MAX_PROMPT_CHARACTERS).rstrip(" "))

    def requests(self, prompts: Sequence[Any], settings: Settings) -> Iterator[Request]:
        """Sample i of a prompt has seed + i; a repeated prompt counts on from its last one."""
        for prompt in prompts:  # every fault shows before the first token
            if isinstance(prompt, list):
                self.checked_ids(prompt)
            else:
                _checked_text(prompt, MAX_PROMPT_CHARACTERS)
        seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        used: Counter[str] = Counter()

        def of(prompt: Prompt) -> Iterator[Request]:
            text = prompt if isinstance(prompt, str) else self.decode(prompt).rstrip("\ufffd")
            ids = self.prompt_ids(prompt) if isinstance(prompt, str) else prompt
            for _ in range(settings.num_samples):
                yield Request(text, ids, seed + used[text])
                used[text] += 1

        return (request for prompt in prompts for request in of(prompt))

    def run(
        self,
        requests: Iterable[Request],
        settings: Settings,
        alternatives: int | None = None,
        cancelled: Callable[[], bool] = bool,
    ) -> Iterator[Update]:
        parts = (self.predictor, self.tokenizer, self.vocab)
        return write(*parts, requests, settings, alternatives, cancelled)


def _checked_text(text: object, limit: int) -> str:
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
