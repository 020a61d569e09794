"""Generates a completion's chunks on the model's thread.

The generators yield None when they need the scheduler to take a step.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from app.api.logprobs import Aligned, Entry, as_typed, of_prompt
from app.api.request import Completion
from model.errors import SettingError
from model.window import window_start

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.chatting import Question
    from model.generation.request import Request

MAX_LOGPROBS_IN_REPLY = 1_000_000


@dataclass
class Chunk:
    index: int
    text: str
    logprobs: list[Entry] = field(default_factory=list)
    finish_reason: str | None = None  # this and the later fields are set in a sample's last chunk
    seed: int | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    stopped: bool = False  # whether a stop string ended the sample
    left_out: int = 0  # prompt tokens that did not fit in the context
    reasoning: str = ""  # of a chat's reply; this field may be set in any chunk


def check_reply_size(asked: Completion, prompt_tokens: int = 0) -> None:
    """Refuses a request for too many log-probabilities.

    A stream's new tokens do not count, since generation pauses until the client reads them.
    """
    new = 0 if asked.stream else len(asked.prompts) * asked.settings.max_new_tokens
    count = (prompt_tokens + new) * asked.settings.num_samples * ((asked.logprobs or 0) + 1)
    if count > MAX_LOGPROBS_IN_REPLY:
        raise SettingError(
            f"The reply would be past the limit of {MAX_LOGPROBS_IN_REPLY:,} log-probabilities. "
            "Ask for fewer logprobs, samples or tokens at a time.",
            "logprobs",
        )


def chunks(
    loaded: "Model", asked: Completion, cancelled: Callable[[], bool]
) -> Iterator[Chunk | None]:
    requests: Iterable[Request] = _requests(loaded, asked)
    if asked.echo:
        requests = yield from _echoes(loaded, asked, requests, cancelled)
    yield from written(loaded, asked, requests, cancelled)


def _requests(loaded: "Model", asked: Completion) -> Iterator["Request"]:
    requests = loaded.requests(asked.prompts, asked.settings, asked.logprobs)
    check_reply_size(asked)
    stop_ids = tuple(token for token in asked.stop_ids if 0 <= token < loaded.vocab)
    return (replace(request, stop_ids=stop_ids) for request in requests)


def reply_chunks(
    loaded: "Model", asked: Completion, question: "Question", cancelled: Callable[[], bool]
) -> Iterator[Chunk | None]:
    """Yields the chunks of a chat's replies. Log-probabilities cover the reasoning too."""
    splitters = [question.splitter() for _ in range(asked.settings.num_samples)]
    for chunk in written(loaded, asked, question.asked(_requests(loaded, asked)), cancelled):
        if chunk is not None:
            ends = chunk.finish_reason is not None
            chunk.reasoning, chunk.text = splitters[chunk.index].push(chunk.text, ends)
            chunk.left_out += question.prompt.left_out_tokens * ends
        yield chunk


def _echoes(
    loaded: "Model", asked: Completion, requests: Iterable["Request"], cancelled: Callable[[], bool]
) -> Generator[Chunk | None, None, list["Request"]]:
    """Yields each sample's prompt as a chunk, and returns the consumed `requests` as a list."""
    scored: list[list[int]] = []  # unlike a request's ids, these keep a prompt's trailing spaces
    for prompt in asked.prompts if asked.logprobs is not None else ():
        scored.append(loaded.encode(prompt) if isinstance(prompt, str) else prompt)
        check_reply_size(asked, sum(map(len, scored)))
        yield None  # lets other jobs run between long prompts
        if cancelled():
            return []
    listed: list[Request] = []
    entries: list[Entry] = []
    for index, request in enumerate(requests):
        number, sample = divmod(index, asked.settings.num_samples)
        if not sample:
            yield None
        if scored and not sample:
            entries = yield from of_prompt(loaded, scored[number], asked.logprobs, cancelled)
            entries = as_typed(entries, request.prompt)
        if cancelled():
            return []
        listed.append(request)
        yield Chunk(index, request.prompt, entries)
    return listed


def written(
    loaded: "Model", asked: Completion, requests: Iterable["Request"], cancelled: Callable[[], bool]
) -> Iterator[Chunk | None]:
    failure, aligned = None, defaultdict[int, Aligned](Aligned)
    for update in loaded.follow(requests, cancelled):
        if update is None:
            yield None
            continue
        failure = failure or update.error
        chunk = Chunk(update.index, update.text)
        if asked.logprobs is not None:
            chunk.text, chunk.logprobs = aligned[update.index].push(update)
        if sample := update.sample:
            is_whole = sample.finish_reason != "length" and not sample.cut_off
            chunk.finish_reason = "stop" if is_whole else "length"
            chunk.seed, chunk.completion_tokens = sample.seed, len(sample.ids)
            chunk.stopped = sample.finish_reason == "stop"
            chunk.left_out = window_start(len(sample.prompt_ids), loaded.context)
            if update.index % asked.settings.num_samples == 0:
                chunk.prompt_tokens = len(sample.prompt_ids)
        if len(chunk.logprobs) > 1:  # clients expect one token per chunk
            *earlier, last = chunk.logprobs
            yield from (Chunk(update.index, entry.text, [entry]) for entry in earlier)
            chunk.text, chunk.logprobs = last.text, [last]
        yield chunk
    if failure:  # raised last, so that a stream delivers the other samples in full
        raise failure
