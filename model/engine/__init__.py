"""A loaded model.

`encode`, `decode`, `logits`, `generate`, `chat`, `stream` and `score` are public.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, cast, overload

import torch
from torch import Tensor

from mpu_compat.messages import Message

from .. import inputs
from ..backends import Backend
from ..chat.format import ChatFormat
from ..chat.messages import checked
from ..errors import ModelError, SettingError
from ..generation import scoring
from ..generation.chatting import Question, Reply
from ..generation.request import Request, Sample, Update, Vocabulary
from ..generation.scheduler import Scheduler
from ..generation.task import Priority, Task, never
from ..generation.writing import Writing
from ..settings import CHAT_DEFAULTS, MAX_PROMPT_CHARACTERS, Settings, parse_settings
from ..tokenization import long_texts
from ..tokenization.base import Tokenizer
from ..tokenization.chat_template import ChatTemplate
from . import prompting

if TYPE_CHECKING:
    from ..generation.story import Story

Texts = str | Iterable[str]


class Model:
    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        vocab: int,
        facts: dict[str, Any],
        chat_template: ChatTemplate | None = None,
    ) -> None:
        self.scheduler, self.tokenizer = Scheduler(backend), tokenizer
        self.context, self.vocab, self.facts = backend.context, vocab, facts
        self.chat_template, self._vocabulary = chat_template, Vocabulary.of(tokenizer, vocab)
        self.files_digest = ""  # changes when the checkpoint's files change

    def encode(self, text: str) -> list[int]:
        return long_texts.encode(
            self.tokenizer, self.checked_text(text, prompting.MAX_SCORED_CHARACTERS)
        )

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self.checked_ids(ids))

    def logits(self, ids: Iterable[int]) -> Tensor:
        """Returns float32 [len(ids), embedding rows] on the CPU, before any masking or filter."""
        tokens = self.checked_ids(ids)
        if not 0 < len(tokens) <= self.context:
            raise ModelError(
                Message("Give between 1 and {} ids, the model's context.", self.context)
            )
        logits = torch.empty(len(tokens), self.vocab, dtype=torch.float32, device="cpu")
        for first, table in self.scheduler.drive(scoring.logit_tables(self.scheduler, tokens)):
            logits[first : first + len(table)] = table
        return logits

    def generate(self, prompt: str | Iterable[str], **settings: Any) -> list[Sample]:
        """Returns `num_samples` samples for each prompt, in the order of the prompts.

        If a sample fails, the others still finish and are in the raised error's `samples`.
        """
        parsed, prompts = parse_settings(settings), inputs.as_list(prompt)
        return _samples(self.run(self.requests(prompts, parsed)))

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **settings: Any) -> list[Reply]:
        """Returns `num_samples` replies to messages that each have a `role` and a `content`.

        A last message of the assistant is continued. A reply's `reasoning` is not in its `text`.
        The setting `chat_template_kwargs` gives further variables to the template.
        """
        return self.replies_to(self._question(messages, settings))

    def stream(self, prompt: str | Sequence[Mapping[str, Any]], **settings: Any) -> Iterator[str]:
        """Yields the text of one sample, or of the reply to a list of messages, as it comes."""
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        question = self._question(prompt, settings) if is_chat else None
        parsed = question.settings if question else parse_settings(settings)
        if parsed.num_samples > 1 or not (question or isinstance(prompt, str)):
            raise ModelError("`stream` writes one sample of one text. Use `generate` for more.")
        if question:
            return _texts(self._replies(question))
        return _texts(self.run(self.requests([prompt], parsed)))

    def _question(self, messages: Any, settings: dict[str, Any]) -> Question:
        values = settings.pop("chat_template_kwargs", None)
        return self.question(messages, parse_settings(settings, CHAT_DEFAULTS), values=values)

    def replies_to(self, question: Question) -> list[Reply]:
        return cast(list[Reply], _samples(self._replies(question)))

    def _replies(self, question: Question) -> Iterator[Update]:
        requests = self.requests([question.prompt.ids], question.settings)
        return question.replies(self.run(question.asked(requests)))

    @cached_property
    def chat_format(self) -> ChatFormat:
        if self.chat_template is None:
            raise SettingError(
                "This is a base model: it continues text, and has no chat template. Load a model "
                "that was tuned to chat, or tune this one on conversations.",
                "model",
            )
        return ChatFormat(self.chat_template, self.tokenizer)

    def question(
        self,
        messages: Any,
        settings: Settings,
        continues: bool = True,
        values: dict[str, Any] | None = None,
    ) -> Question:
        """Renders a conversation. This is safe on any thread, as it takes no model step."""
        turns = checked(messages)
        self.checked_text("".join(turn["content"] for turn in turns), MAX_PROMPT_CHARACTERS)
        if settings.has_story:
            preface = self.story(settings).preface("\n".join(turn["content"] for turn in turns))
            if asked := next((turn for turn in reversed(turns) if turn["role"] == "user"), None):
                asked["content"] = preface + asked["content"]
            settings = settings.without_story()
        return Question(self.chat_format, turns, settings, self.context, continues, values)

    def should_chat_instead(self, sample: Sample) -> bool:
        """Whether this is a chat model that has ended a plain prompt at once."""
        is_empty = sample.finish_reason == "eos" and not sample.text.strip()
        return self.chat_template is not None and is_empty

    @overload
    def score(  # type: ignore[overload-overlap]
        self, text: str, stride: int | None = None, *, context: str | None = None
    ) -> scoring.Score: ...

    @overload
    def score(
        self, text: Iterable[str], stride: int | None = None, *, context: Texts | None = None
    ) -> list[scoring.Score]: ...

    def score(
        self, text: Texts, stride: int | None = None, *, context: Texts | None = None
    ) -> scoring.Score | list[scoring.Score]:
        """Returns the loss and perplexity of a text, or of each text in a list.

        A text longer than the model's context is scored in sliding windows, which overlap by half
        unless `stride` is given. The model is conditioned on `context`, which is not scored; give
        one for all the texts or one for each.
        """
        stride, texts = scoring.check_stride(stride, self.context), inputs.as_list(text)
        shared = context is None or isinstance(context, str)
        contexts: list[Any] = [context] * len(texts) if shared else inputs.as_list(context)
        if len(contexts) != len(texts):
            raise ModelError("Give one context, or as many as there are texts.")
        prepared = [prompting.to_score(self, *pair) for pair in zip(texts, contexts)]
        scores = [scoring.score(self.scheduler, ids, stride, *rest) for ids, *rest in prepared]
        return scores[0] if isinstance(text, str) else scores

    def checked_ids(self, ids: Iterable[int]) -> list[int]:
        tokens = inputs.as_ids(ids.tolist() if torch.is_tensor(ids) else ids)
        if not all(0 <= token < self.vocab for token in tokens):
            raise ModelError(
                Message("Ids must lie between 0 and {} for this model.", self.vocab - 1)
            )
        return tokens

    def checked_text(self, given: object, limit: int) -> str:
        text = inputs.as_text(given, limit)
        inputs.check_known(self.tokenizer.unknown_characters(text), self.tokenizer.size)
        return text

    def prompt_ids(self, prompt: str) -> list[int]:
        """Encodes a prompt. Trailing spaces are stripped if tokens carry their leading space.

        With such a tokenizer, a trailing space would become a token that rarely precedes a word in
        training, which degrades the output.
        """
        text = self.checked_text(prompt, MAX_PROMPT_CHARACTERS)
        text = text.rstrip(" ") if self.tokenizer.spaces_lead else text
        return self.tokenizer.with_one_start(long_texts.encode(self.tokenizer, text))

    def requests(
        self, prompts: Sequence[Any], settings: Settings, alternatives: int | None = None
    ) -> Iterator[Request]:
        """Validates the prompts and the settings, and returns a request for each sample."""
        prompting.check(self, prompts, settings)
        self._vocabulary.constraint(settings)  # refuses an unusable one before generating
        return prompting.requests(self, prompts, settings, alternatives)

    def story(self, settings: Settings) -> "Story":
        """Checks the settings' world info and author's note, and returns what adds them."""
        return prompting.story_of(self, settings)

    def follow(
        self,
        requests: Iterable[Request],
        cancelled: Callable[[], bool] = never,
        priority: Priority = Priority.NORMAL,
    ) -> Iterator[Update | None]:
        """Yields the requests' updates, and None whenever `scheduler.step()` must be called."""
        requests = iter(requests)
        if (first := next(requests, None)) is None:
            return
        requests, settings = chain([first], requests), first.settings
        if settings.num_beams == 1:
            parts = self._vocabulary, self.context
            sequences = (Writing(index, request, *parts) for index, request in enumerate(requests))
            yield from self.scheduler.follow(Task(sequences, cancelled, priority))
            return
        from ..generation.beams import BeamSearch

        index, notified = 0, set[str]()
        while not cancelled() and (results := list(islice(requests, settings.num_samples))):
            search = BeamSearch(results, self._vocabulary, self.scheduler, notified)
            yield from search.updates(index, cancelled, priority)
            index += len(results)

    def run(
        self, requests: Iterable[Request], cancelled: Callable[[], bool] = never
    ) -> Iterator[Update]:
        """Yields the requests' updates, running scheduler steps on the calling thread."""
        return self.scheduler.drive(self.follow(requests, cancelled))


def _samples(updates: Iterator[Update]) -> list[Sample]:
    ends = sorted((update for update in updates if update.ends), key=lambda update: update.index)
    samples = [update.sample for update in ends if update.sample]
    if error := next((update.error for update in ends if update.error), None):
        vars(error)["samples"] = samples
        raise error
    return samples


def _texts(updates: Iterator[Update]) -> Iterator[str]:
    for update in updates:
        if update.error:
            raise update.error
        if update.text:
            yield update.text
