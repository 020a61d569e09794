"""An OpenAI completion request, checked, and turned into chunks on the model's thread."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from model import ModelError
from model.settings import Settings, parse_settings

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.sequence import Request

MAX_PROMPT = 200_000  # characters or ids
MAX_TOKENS = 4096
MAX_SAMPLES = 128  # prompts times n
MAX_LOGPROBS = 20
_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "n": "num_samples"}
_DEFAULTS = {
    "max_new_tokens": 16,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "no_repeat_ngram_size": 0,
}
_OWN = ("model", "prompt", "stream", "stream_options", "logprobs", "echo", "user", "best_of")
Logprob = tuple[str, float | None, dict[str, float] | None]  # a piece, its own, its rivals'


@dataclass(frozen=True)
class Completion:
    prompts: list[Any]
    settings: Settings
    logprobs: int | None
    echo: bool
    stream: bool
    stream_usage: bool


@dataclass
class Chunk:
    index: int
    text: str
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    seed: int | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


def _prompts(value: Any) -> list[Any]:
    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and all(type(i) is int for i in item)

    prompts = [value] if isinstance(value, str) or is_ids(value) else value
    if not (
        isinstance(prompts, list)
        and prompts
        and all(isinstance(p, str) or is_ids(p) for p in prompts)
    ):
        raise ModelError("prompt must be a text, a list of ids, or a list of either.")
    if max(map(len, prompts)) > MAX_PROMPT:
        raise ModelError(f"prompt is past the limit of {MAX_PROMPT:,} characters or ids.")
    return prompts


def parse(body: Any) -> Completion:
    if not isinstance(body, dict):
        raise ModelError("The body must be a JSON object.")
    body = {key: value for key, value in body.items() if value is not None}
    for key in ("suffix", "logit_bias"):
        if body.pop(key, None):
            raise ModelError(f"{key} is not supported. Leave it out.")
    values = _DEFAULTS | {_RENAMED.get(k, k): v for k, v in body.items() if k not in _OWN}
    if values["top_p"] == 0:  # here it means the likeliest token alone, not "off"
        values["top_k"] = 1
    try:
        settings = parse_settings(values)
    except ModelError as error:
        message = str(error)
        for theirs, ours in _RENAMED.items():
            message = message.replace(ours, theirs)
        raise ModelError(message) from None

    prompts, logprobs = _prompts(body.get("prompt")), body.get("logprobs")
    options = body.get("stream_options", {})
    if settings.max_new_tokens > MAX_TOKENS:
        raise ModelError(f"max_tokens is past the limit of {MAX_TOKENS}.")
    if len(prompts) * settings.num_samples > MAX_SAMPLES:
        raise ModelError(f"n times the number of prompts is past the limit of {MAX_SAMPLES}.")
    if body.get("best_of", 1) not in (1, settings.num_samples):
        raise ModelError("best_of is not supported. Use n, and choose among the samples.")
    if logprobs is not None and (type(logprobs) is not int or not 0 <= logprobs <= MAX_LOGPROBS):
        raise ModelError(f"logprobs must be a whole number from 0 to {MAX_LOGPROBS}.")
    echo, stream = body.get("echo", False), body.get("stream", False)
    if not (isinstance(echo, bool) and isinstance(stream, bool) and isinstance(options, dict)):
        raise ModelError("echo and stream must be true or false, and stream_options an object.")
    return Completion(prompts, settings, logprobs, echo, stream, bool(options.get("include_usage")))


def _entry(pieces: tuple[str, ...], own: float, rivals: Any) -> Logprob:
    """Half a character has no text of its own, so such a rival goes by its id."""
    top = {}
    for piece, (token, logprob) in zip(pieces[1:], rivals):
        readable = piece and "\ufffd" not in piece and piece not in top
        top[piece if readable else f"token_id:{token}"] = logprob
    return pieces[0], own, top


def _prompt_logprobs(
    loaded: "Model", ids: list[int], top: int, cancelled: Callable[[], bool]
) -> list[Logprob]:
    from model.generation.scoring import check_stride, logprob_tables
    from model.tokenization.continuation import Continuation

    text = Continuation(loaded.tokenizer, "", [])
    entries: list[Logprob] = [(text.push(token), None, None) for token in ids[:1]]
    for first, table in logprob_tables(loaded.predictor, ids, check_stride(None, loaded.context)):
        if cancelled():
            break
        for token, row in zip(ids[first:], table.cpu()):
            best = row.topk(min(top, len(row)))
            rivals = list(zip(best.indices.tolist(), best.values.tolist()))
            others = [text.preview(rival) for rival, _ in rivals]
            entries.append(_entry((text.push(token), *others), row[token].item(), rivals))
    return entries


def chunks(loaded: "Model", asked: Completion, cancelled: Callable[[], bool]) -> Iterator[Chunk]:
    requests: list[Request] = list(loaded.requests(asked.prompts, asked.settings))
    n = asked.settings.num_samples
    echoed: list[Logprob] = []
    for index, request in enumerate(requests if asked.echo else []):
        if asked.logprobs is not None and index % n == 0:
            echoed = _prompt_logprobs(loaded, request.ids, asked.logprobs, cancelled)
        yield Chunk(index, request.prompt, list(echoed))
    for update in loaded.run(requests, asked.settings, asked.logprobs, cancelled):
        chunk, choice = Chunk(update.index, update.text), update.choice
        if choice and choice.logprob is not None:
            chunk.logprobs.append(_entry(update.pieces, choice.logprob, choice.alternatives))
        if sample := update.sample:
            chunk.finish_reason = "length" if sample.finish_reason == "length" else "stop"
            chunk.seed, chunk.completion_tokens = sample.seed, len(sample.ids)
            chunk.prompt_tokens = 0 if update.index % n else len(sample.prompt_ids)
        yield chunk
