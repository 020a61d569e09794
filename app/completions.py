"""A completion's chunks, made on the model's thread. None means that a step is needed first."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from app.completion_request import Completion
    from model.engine import Model

Logprob = tuple[str, float | None, dict[str, float] | None]  # a piece, its own, its alternatives'


@dataclass
class Chunk:
    index: int
    text: str
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    seed: int | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


def _entry(pieces: tuple[str, ...], own: float, alternatives: Any) -> Logprob:
    """Half a character has no text of its own, so such a alternative goes by its id."""
    top = {}
    for piece, (token, logprob) in zip(pieces[1:], alternatives):
        readable = piece and "\ufffd" not in piece and piece not in top
        top[piece if readable else f"token_id:{token}"] = logprob
    return pieces[0], own, top


def _prompt_logprobs(
    loaded: "Model", ids: list[int], top: int, cancelled: Callable[[], bool]
) -> Generator[None, None, list[Logprob]]:
    from model.generation.scoring import check_stride, logprob_tables
    from model.tokenization.continuation import Continuation

    text = Continuation(loaded.tokenizer, "", [])
    entries: list[Logprob] = [(text.push(token), None, None) for token in ids[:1]]
    stride = check_stride(None, loaded.context)
    for scored in logprob_tables(loaded.scheduler, ids, stride, cancelled):
        if scored is None:
            yield None
            continue
        first, table = scored
        for token, row in zip(ids[first:], table.cpu()):
            best = row.topk(min(top, len(row)))
            alternatives = list(zip(best.indices.tolist(), best.values.tolist()))
            others = [text.preview(alternative) for alternative, _ in alternatives]
            entries.append(_entry((text.push(token), *others), row[token].item(), alternatives))
    return entries


def chunks(
    loaded: "Model", asked: "Completion", cancelled: Callable[[], bool]
) -> Iterator[Chunk | None]:
    requests = loaded.requests(asked.prompts, asked.settings, asked.logprobs)
    n, failure = asked.settings.num_samples, None
    if asked.echo:
        listed = []
        echoed: list[Logprob] = []
        for index, request in enumerate(requests):
            listed.append(request)
            if index % n == 0:
                yield None  # others go on between the encoding of long prompts
                if asked.logprobs is not None:
                    echoed = yield from _prompt_logprobs(
                        loaded, request.ids, asked.logprobs, cancelled
                    )
            yield Chunk(index, request.prompt, list(echoed))
        requests = iter(listed)
    for update in loaded.follow(requests, cancelled):
        if update is None:
            yield None
            continue
        failure = failure or update.error
        chunk, choice = Chunk(update.index, update.text), update.choice
        if choice and choice.logprob is not None:
            chunk.logprobs.append(_entry(update.pieces, choice.logprob, choice.alternatives))
        if sample := update.sample:
            chunk.finish_reason = "length" if sample.finish_reason == "length" else "stop"
            chunk.seed, chunk.completion_tokens = sample.seed, len(sample.ids)
            chunk.prompt_tokens = 0 if update.index % n else len(sample.prompt_ids)
        yield chunk
    if failure:  # only now, so that a stream has the other samples whole
        raise failure
