"""The API's routes."""

import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response

from app.api import chat, completions, errors, megatron, tokens
from app.api.replies import Reply, all_chunks
from app.api.request import parse_text
from app.api.transport import Body, json_body, json_reply
from app.job import Job
from app.worker import Worker
from model import ModelError

if TYPE_CHECKING:
    from model.engine import Model

PATHS = re.compile(r"/(v1/.*|health|api|tokenize|detokenize|tokenizer_info)")


def routes(worker: Worker) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def name() -> str:
        choice = worker.choice or worker.wanted
        return choice.model if choice else ""

    def listed() -> list[dict[str, Any]]:
        entry = {"id": name(), "object": "model", "created": started, "owned_by": "solotron"}
        return [] if worker.state == "none" else [entry]

    async def loaded_model() -> "Model":
        """Returns the model, waiting for any load. Use only its tokenizer, which is thread-safe."""
        job = worker.submit(lambda loaded, job: [loaded])
        [[found]] = [batch async for batch in job.follow()]
        return cast("Model", found)

    @router.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "model": worker.state})

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": listed()})

    @router.get("/v1/models/{id:path}")
    async def one_model(id: str) -> Response:
        if found := [entry for entry in listed() if entry["id"] == id]:
            return JSONResponse(found[0])
        return errors.error_response(404, "That model is not loaded. See GET /v1/models.")

    @router.post("/v1/completions")
    async def complete(request: Request) -> Response:
        asked = parse_text(await json_body(request))
        job = worker.submit(
            lambda loaded, job: completions.chunks(loaded, asked, job.cancelled.is_set)
        )
        return await Reply(asked, job, name(), chat=False).response(request.receive)

    @router.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        form = chat.parse_chat(await json_body(request))
        model, loads = await loaded_model(), worker.loads
        question, asked = await run_in_threadpool(form.question, model), form.completion
        asked.prompts, asked.settings = [question.prompt.ids], question.settings
        del model  # or a long reply would keep it in memory through a change of model

        def work(loaded: "Model", job: Job) -> Iterator[completions.Chunk | None]:
            if worker.loads != loads:
                raise ModelError("The model was changed meanwhile. Ask again.")
            return completions.reply_chunks(loaded, asked, question, job.cancelled.is_set)

        reply = Reply(asked, worker.submit(work), name(), chat=True, calls=bool(form.demanded))
        return await reply.response(request.receive)

    @router.put("/api")
    async def generate(request: Request) -> Response:
        asked = megatron.Generation(await json_body(request))
        job = worker.submit(lambda loaded, job: asked.chunks(loaded, job.cancelled.is_set))
        chunks, size = await all_chunks(job, request.receive)
        return await json_reply(lambda: asked.reply(chunks, job.notices), size)

    @router.post("/tokenize")
    async def tokenize(body: Body) -> Response:
        return JSONResponse(await run_in_threadpool(tokens.tokenize, await loaded_model(), body))

    @router.post("/detokenize")
    async def detokenize(body: Body) -> Response:
        return JSONResponse(await run_in_threadpool(tokens.detokenize, await loaded_model(), body))

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(tokens.describe(await loaded_model()))

    @router.api_route("/v1/{rest:path}", methods=["GET", "POST"])
    async def unknown(rest: str) -> Response:
        known = "GET /v1/models, POST /v1/completions and POST /v1/chat/completions"
        return errors.error_response(404, f"Under /v1, this server has {known} only.")

    return router
