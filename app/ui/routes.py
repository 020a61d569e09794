"""The routes behind the page's script. They are private to it."""

import io
import json
import math
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, ValidationError
from starlette.responses import Response

from app import facts, files
from app.api.fields import MAX_TOKENS
from app.api.transport import Body, JobStream
from app.job import Job
from app.ui import drafts
from app.ui.batch import Batch
from app.ui.controls import MAX_COMPARED, settings_from
from app.ui.training import Trainer
from app.worker import Worker
from model import ModelError
from model.errors import SettingError
from model.report import WindowSlid

if TYPE_CHECKING:
    from model.engine import Model
    from model.generation.request import Update

Form = TypeVar("Form", bound=BaseModel)
_ALTERNATIVES = 8
_PAUSE = 0.15  # between updates: the browser's drawing competes with the model for the cores


class Writing(BaseModel):
    text: str
    settings: dict[str, Any] = {}
    samples: int = Field(1, ge=1, le=MAX_COMPARED)
    forced: list[int] = Field([], max_length=2 * MAX_TOKENS)


class Run(BaseModel):
    name: str


def _checked(form: type[Form], body: Any) -> Form:
    try:
        return form.model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None


def _json(value: Any) -> Response:
    return Response(
        json.dumps(value), media_type="application/json", headers={"Cache-Control": "no-store"}
    )


def _event(update: "Update") -> dict[str, Any]:
    event: dict[str, Any] = {"row": update.index, "text": update.text}
    if choice := update.choice:
        event["id"] = choice.token
    if choice and choice.logprob is not None:
        alternatives = zip(choice.alternatives, update.pieces[1:])
        event["p"] = round(math.exp(choice.logprob), 5)
        event["alternatives"] = [
            {"id": i, "p": round(math.exp(p), 5), "text": t} for (i, p), t in alternatives
        ]
    if sample := update.sample:
        event["end"] = sample.finish_reason
    if update.error:
        event |= _error_event(update.error)
    return event


def _error_event(error: Exception) -> dict[str, Any]:
    return {
        "error": str(error),
        "setting": error.setting if isinstance(error, SettingError) else None,
    }


def _write(
    loaded: "Model", job: Job, asked: Writing, loads: int
) -> Iterator[dict[str, Any] | None]:
    from model.generation.task import Priority

    settings = settings_from(asked.settings | {"num_samples": asked.samples})
    forced = tuple(loaded.checked_ids(asked.forced))
    requests = [
        replace(r, forced=forced) for r in loaded.requests([asked.text], settings, _ALTERNATIVES)
    ]
    yield {"seeds": [str(r.seed) for r in requests], "tokens": len(requests[0].ids), "loads": loads}
    for update in loaded.follow(requests, job.cancelled.is_set, Priority.INTERACTIVE):
        yield None if update is None else _event(update)
    # The page shows a slid window in its own way.
    yield from ({"notice": notice} for notice in job.notices if not isinstance(notice, WindowSlid))


def _usage(loaded: "Model", text: str, memory: str) -> dict[str, int]:
    """How much of the text the model sees. `cut` is where that begins, in a browser's units."""
    from model.generation.writing import window_start

    remembered = len(loaded.prompt_ids(memory + "\n")) if memory.strip() else 0
    own = len(loaded.prompt_ids(text))
    tokens = own + min(remembered, loaded.context // 2)
    slid = window_start(tokens, loaded.context)
    cut = 0
    if slid:
        first = max(0, len(text) - 50 * loaded.context)
        fits = lambda at: len(loaded.prompt_ids(text[at:])) <= own - slid  # noqa: E731
        cut = bisect_left(range(len(text)), True, lo=first, key=fits)
    return {"tokens": tokens, "slid": slid, "cut": len(text[:cut].encode("utf-16-le")) // 2}


def routes(worker: Worker, batches: list[Batch], trainer: Trainer) -> APIRouter:
    """`batches` holds the latest batch, once there is one."""
    router = APIRouter(prefix="/ui")

    @router.get("/status")
    async def status() -> Response:
        loaded, job = worker.model, worker.loading
        return _json(
            {
                "state": worker.state,
                "name": worker.choice and worker.choice.model,
                "wanted": worker.wanted and worker.wanted.model,
                "loads": worker.loads,
                "context": loaded and loaded.context,
                "facts": facts.table(loaded.facts) if loaded else [],
                "stage": job and job.stage,
                "notices": job.notices if job else [],
                "error": str(job.error) if job and job.error else "",
                "batch": batches[0].status() if batches else None,
            }
        )

    @router.post("/write")
    async def write(body: Body) -> Response:
        asked = _checked(Writing, body)
        job = worker.submit(lambda loaded, job: _write(loaded, job, asked, worker.loads))

        async def lines() -> AsyncIterator[str]:
            try:
                async for events in job.follow(_PAUSE):
                    yield json.dumps(events) + "\n"
            except (ModelError, RuntimeError) as error:
                yield json.dumps([_error_event(error)]) + "\n"

        return JobStream(job, lines(), "application/x-ndjson")

    @router.post("/usage")
    def usage(body: Body) -> Response:
        loaded = worker.model  # only its tokenizer is used, which any thread may do
        asked = _checked(Writing, body)
        return _json(loaded and _usage(loaded, asked.text, str(asked.settings.get("memory", ""))))

    @router.post("/decode")
    async def decode(request: Request) -> Response:
        return _json(files.read_stream(io.BytesIO(await request.body()), "The file", None))

    @router.get("/drafts")
    def list_drafts() -> Response:
        return _json(drafts.names())

    @router.get("/draft")
    def load_draft(name: str) -> Response:
        return _json(dict(drafts.load(name)))

    @router.post("/draft")
    def save_draft(body: Body) -> Response:
        return _json({"name": drafts.save(_checked(drafts.Draft, body)).name})

    @router.delete("/draft")
    def discard_draft(name: str) -> Response:
        drafts.discard(name)
        return _json(None)

    @router.get("/results.{kind}")
    def results(kind: Literal["txt", "jsonl", "csv", "xlsx"]) -> Response:
        if not batches or (content := batches[0].results(kind)) is None:
            raise ModelError("There are no results yet. Run a batch first.")
        headers = {
            "Content-Disposition": f'attachment; filename="results.{kind}"',
            "Cache-Control": "no-store",
        }
        media_type = "application/octet-stream" if kind == "xlsx" else "text/plain"
        return Response(content, media_type=media_type, headers=headers)

    @router.get("/training")
    def training(name: str = "") -> Response:
        return _json(trainer.status(name))

    @router.post("/training/{action}")
    def steer_training(action: Literal["stop", "resume", "write"], body: Body) -> Response:
        if action == "stop":
            trainer.stop()
        else:
            (trainer.resume if action == "resume" else trainer.write_with)(_checked(Run, body).name)
        return _json(None)

    return router
