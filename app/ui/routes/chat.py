"""The route that streams a chat's reply as JSON lines."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from app.api.transport import Body
from app.job import Job
from app.ui.controls import settings_from
from app.ui.routes.replies import Say, checked, json_lines
from app.ui.translations import Words
from app.worker import Worker
from model.settings import CHAT_DEFAULTS

if TYPE_CHECKING:
    from model.engine import Model


class Asked(BaseModel):
    messages: list[dict[str, Any]]
    settings: dict[str, Any] = {}


def _reply(loaded: "Model", job: Job, asked: Asked, say: Words) -> Iterator[dict[str, Any] | None]:
    from model.generation.task import Priority

    settings = settings_from(CHAT_DEFAULTS | asked.settings | {"num_samples": 1})
    question = loaded.question(asked.messages, settings)
    requests = question.asked(loaded.requests([question.prompt.ids], question.settings))
    updates = loaded.follow(requests, job.cancelled.is_set, Priority.INTERACTIVE)
    for update in question.replies(updates):
        if update is None:
            yield None
        elif update.error:
            raise update.error
        else:
            end = update.sample and update.sample.finish_reason
            yield {"text": update.text, "reasoning": update.reasoning, "end": end}
    for notice in job.notices:
        yield {"notice": say.message(notice)}


def routes(worker: Worker) -> APIRouter:
    router = APIRouter()

    @router.post("/reply")
    async def reply(body: Body, say: Say) -> Response:
        asked = checked(Asked, body)
        return json_lines(worker.submit(lambda loaded, job: _reply(loaded, job, asked, say)), say)

    return router
