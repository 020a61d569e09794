"""Routes that stream continuations as JSON lines, and that report the context's usage."""

import json
import math
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response

from app.api.fields import MAX_TOKENS
from app.api.transport import Body, JobStream
from app.job import Job
from app.ui import continuing
from app.ui.continuing import Token, shown
from app.ui.controls import MAX_COMPARED, settings_from
from app.ui.routes.replies import Say, checked, fault, reply
from app.ui.translations import Words
from app.worker import Worker
from model import ModelError
from model.report import WindowSlid

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Update

_PAUSE = 0.25  # seconds between updates; the browser's rendering competes with the model for cores


class Asked(BaseModel):
    text: str  # only the end of a long text is sent
    lead: list[Token] = Field([], max_length=4 * MAX_TOKENS)  # generated tokens that follow `text`
    pick: Token | None = None  # an alternative to take next
    not_first: list[int] = Field([], max_length=10_000)
    settings: dict[str, Any] = {}
    samples: int = Field(1, ge=1, le=MAX_COMPARED)


def _event(update: "Update", end_ids: tuple[int, ...], say: Words) -> dict[str, Any]:
    event: dict[str, Any] = {"row": update.index, "text": shown(update.text)}
    if (choice := update.choice) and choice.logprob is not None:
        own, *pieces = map(shown, update.pieces)
        others = [
            [token, None if token in end_ids else piece, round(math.exp(logprob), 4)]
            for (token, logprob), piece in zip(choice.alternatives, pieces)
        ]
        p = round(math.exp(choice.logprob), 4)
        event["token"] = {"id": choice.token, "text": own, "p": p, "others": others}
    if update.sample:
        event["end"] = update.sample.finish_reason
    if update.error:
        event["error"] = fault(update.error, say)
    return event


def _write(loaded: "Model", job: Job, asked: Asked, say: Words) -> Iterator[dict[str, Any] | None]:
    from model.generation.task import Priority

    settings = settings_from(asked.settings | {"num_samples": asked.samples})
    requests, picked = continuing.requests(loaded, asked.text, asked.lead, asked.pick, settings)
    not_first = tuple(token for token in asked.not_first if 0 <= token < loaded.vocab)
    requests = [replace(request, not_first=not_first) for request in requests]
    seeds = [str(request.seed) for request in requests]
    yield {"seeds": seeds, "tokens": len(requests[0].ids), "picked": picked}
    for update in loaded.follow(requests, job.cancelled.is_set, Priority.INTERACTIVE):
        yield None if update is None else _event(update, loaded.tokenizer.end_ids, say)
    for notice in job.notices:
        if not isinstance(notice, WindowSlid):  # the page shows that in its own way
            yield {"notice": say.message(notice)}


def routes(worker: Worker) -> APIRouter:
    router = APIRouter()

    @router.post("/write")
    async def write(body: Body, say: Say) -> Response:
        asked = checked(Asked, body)
        job = worker.submit(lambda loaded, job: _write(loaded, job, asked, say))

        async def lines() -> AsyncIterator[str]:
            try:
                async for events in job.follow(_PAUSE):
                    yield json.dumps(events) + "\n"
            except (ModelError, RuntimeError) as error:
                yield json.dumps([{"error": fault(error, say)}]) + "\n"

        return JobStream(job, lines(), "application/x-ndjson")

    @router.post("/usage")
    def usage(body: Body) -> Response:
        loaded = worker.model  # only its tokenizer is used, which is thread-safe
        asked = checked(Asked, body)
        memory = str(asked.settings.get("memory", ""))
        return reply(loaded and continuing.usage(loaded, asked.text, memory))

    return router
