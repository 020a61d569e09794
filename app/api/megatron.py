"""`PUT /api`, as Megatron-LM's text generation server answers it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import Field

from app.api import completions
from app.api.completions import Chunk
from app.api.fields import MAX_TOKENS, UNFILTERED, names_of
from app.api.logprobs import as_typed, of_prompt
from app.api.replies import by_sample, remarks
from app.api.request import MAX_SAMPLES, Completion, Form, Switch, checked
from model.errors import SettingError
from model.settings import parse_settings

if TYPE_CHECKING:
    from model.engine import Model

_THEIR_NAMES = {"seed": "random_seed", "num_beams": "beam_width"}


class _Body(Form):
    prompts: list[str] = Field(
        min_length=1, max_length=MAX_SAMPLES, description=f"a list of 1 to {MAX_SAMPLES} texts"
    )
    tokens_to_generate: int = Field(
        64, ge=0, le=MAX_TOKENS, description=f"a whole number from 0 to {MAX_TOKENS}"
    )
    logprobs: Switch = False
    add_BOS: Switch = False
    stop_on_eol: Switch = False
    stop_on_double_eol: Switch = False
    prevent_newline_after_colon: Switch = False
    temperature: Any = 1
    top_k: Any = 0
    top_p: Any = 0
    random_seed: Any = -1
    beam_width: Any = None
    length_penalty: Any = 1
    no_log: Any = None  # nothing is logged in any case


class Generation:
    def __init__(self, body: Any) -> None:
        self._form = form = checked(_Body, body)
        values = {
            "max_new_tokens": form.tokens_to_generate,
            "seed": None if form.random_seed == -1 else form.random_seed,
            "stop": "\n\n" if form.stop_on_double_eol else "\n" if form.stop_on_eol else (),
            "ban": ":\n" if form.prevent_newline_after_colon else (),
            **form.model_dump(include={"temperature", "top_k", "top_p", "length_penalty"}),
        }
        if form.beam_width is not None:
            values |= {"num_beams": form.beam_width, "num_samples": form.beam_width, "greedy": True}
        try:
            settings = parse_settings(values, UNFILTERED)
        except SettingError as error:
            raise error.renamed(_THEIR_NAMES) from None
        # The new tokens' texts come with their log-probabilities.
        self._asked = Completion(list(form.prompts), settings, logprobs=0)

    def chunks(self, loaded: "Model", cancelled: Callable[[], bool]) -> Iterator[Chunk | None]:
        asked, start, requests = self._asked, loaded.tokenizer.start_id, []
        top = 0 if self._form.logprobs else None
        for index, request in enumerate(loaded.requests(asked.prompts, asked.settings, 0)):
            if not request.ids or (self._form.add_BOS and request.ids[0] != start):
                request = replace(request, ids=[start, *request.ids])
            requests.append(request)
            completions.check_reply_size(
                asked, sum(len(r.ids) for r in requests) // asked.settings.num_samples
            )
            yield None  # lets other jobs run between long prompts
            entries = yield from of_prompt(loaded, request.ids, top, cancelled)
            if cancelled():
                return
            yield Chunk(index, request.prompt, as_typed(entries, request.prompt))
        yield from completions.written(loaded, asked, requests, cancelled)

    def reply(self, chunks: list[Chunk], notices: list[str]) -> dict[str, Any]:
        texts, segments, logprobs, scores = [], [], [], []
        for prompt, *new in by_sample(chunks):
            written = [entry for chunk in new for entry in chunk.logprobs]
            entries = prompt.logprobs + written
            segments.append([entry.text for entry in entries])
            if new and new[-1].stopped:  # Megatron keeps the line break
                segments[-1][-1] += self._asked.settings.stop[0]
            texts.append("".join(segments[-1]))
            logprobs.append([entry.logprob for entry in entries[1:]])
            total = sum(entry.logprob or 0 for entry in written)
            scores.append(total / max(1, len(written)) ** self._asked.settings.length_penalty)
        reply: dict[str, Any] = {"text": texts, "segments": segments}
        if self._form.beam_width is None:
            reply["logprobs"] = logprobs if self._form.logprobs else None
        else:
            reply["scores"] = scores
        return reply | remarks(names_of(self._form.model_extra or {}), notices)
