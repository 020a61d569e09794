"""Routes that stream continuations as JSON lines, and that report the context's usage."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, UploadFile
from pydantic import BaseModel, Field
from starlette.responses import Response

from app import files
from app.api.fields import MAX_TOKENS
from app.api.transport import Body
from app.job import Job
from app.ui import continuing, seen_prompt
from app.ui.continuing import Token, shown
from app.ui.controls import MAX_COMPARED, STORY, settings_from
from app.ui.routes.replies import Say, checked, fault, json_lines, reply
from app.ui.translations import Words
from app.worker import Worker
from model import lorebook, report
from model.errors import SettingError
from model.report import WindowSlid
from mpu_compat.messages import Message

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Update


class Asked(BaseModel):
    text: str  # only the end of a long text is sent
    lead: list[Token] = Field([], max_length=4 * MAX_TOKENS)  # generated tokens that follow `text`
    pick: Token | None = None  # an alternative to take next
    not_first: list[int] = Field([], max_length=10_000)
    settings: dict[str, Any] = {}
    samples: Any = 1  # as typed into its control
    with_parts: bool = False  # asks `usage` for the prompt's parts too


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

    if asked.samples not in range(1, MAX_COMPARED + 1):
        message = Message("Compare writes a whole number of continuations, up to {}.", MAX_COMPARED)
        raise SettingError(message, "num_samples")
    settings = settings_from(asked.settings | {"num_samples": asked.samples})
    requests, picked = continuing.requests(loaded, asked.text, asked.lead, asked.pick, settings)
    not_first = tuple(token for token in asked.not_first if 0 <= token < loaded.vocab)
    requests = [replace(request, not_first=not_first) for request in requests]
    seeds = [str(request.seed) for request in requests]
    yield {"seeds": seeds, "tokens": len(requests[0].ids), "picked": picked}
    ended_at_once = False
    for update in loaded.follow(requests, job.cancelled.is_set, Priority.INTERACTIVE):
        yield None if update is None else _event(update, loaded.tokenizer.end_ids, say)
        if update and update.sample and loaded.should_chat_instead(update.sample):
            # After the model's own words, an end is only the end of its text.
            ended_at_once |= not (asked.lead or asked.pick or settings.constraint)
    if ended_at_once:
        yield {"notice": say("This is a chat model, and it ended at once. Ask it on the Chat tab.")}
    for notice in job.notices:
        if not isinstance(notice, WindowSlid):  # the page shows that in its own way
            yield {"notice": say.message(notice)}


def routes(worker: Worker) -> APIRouter:
    router = APIRouter()

    @router.post("/write")
    async def write(body: Body, say: Say) -> Response:
        asked = checked(Asked, body)
        return json_lines(worker.submit(lambda loaded, job: _write(loaded, job, asked, say)), say)

    @router.post("/usage")
    def usage(body: Body, say: Say) -> Response:
        loaded = worker.model  # only its tokenizer is used, which is thread-safe
        asked = checked(Asked, body)
        if loaded is None:
            return reply()
        settings = settings_from({name: asked.settings.get(name) for name in STORY})
        with report.held_back():
            [request], _ = continuing.requests(loaded, asked.text, asked.lead, None, settings)
        parts = list(seen_prompt.parts(loaded, request)) if asked.with_parts else []
        for part in parts:
            part["label"] = say("Text") if part["kind"] == "text" else say.setting(part["kind"])[0]
        return reply(
            seen_prompt.usage(loaded, request) | {"parts": parts, "left_out": request.left_out}
        )

    @router.post("/world-info")
    def import_lorebook(file: UploadFile, say: Say) -> Response:
        text = files.read_stream(file.file, file.filename or "", None)
        book = lorebook.parse(settings_from({"world_info": text or " "}).world_info)
        return reply({"book": book.stored, "notice": say.message(book.notice or "")})

    return router
