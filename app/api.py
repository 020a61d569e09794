"""The OpenAI-compatible routes, and /health."""

import asyncio
import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from app import completion_request, completions
from app.completion_request import Completion
from app.completions import Chunk
from app.job import Job
from app.worker import Busy, NoModel, Worker
from model import ModelError

_PAUSE = 0.1  # between collections of a job's results: each takes a core from the model


def _error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = (
        "server_error"
        if status >= 500
        else "rate_limit_error"
        if status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(status: int, message: str, code: str | None = None) -> Response:
    return Response(
        json.dumps(_error_body(status, message, code)), status, media_type="application/json"
    )


def status_of(error: Exception) -> int:
    kinds = ((Busy, 429), (NoModel, 503), (ModelError, 400))
    return next((status for kind, status in kinds if isinstance(error, kind)), 500)


async def json_body(request: Request) -> Any:
    try:
        return json.loads(await request.body())
    except (ValueError, RecursionError):
        raise ModelError("The body is not valid JSON.") from None


class JobStream(StreamingResponse):
    """However the response ends, its job does too."""

    def __init__(self, job: Job, lines: AsyncIterator[str], media_type: str) -> None:
        super().__init__(lines, media_type=media_type, headers={"Cache-Control": "no-store"})
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, self._job))
        try:
            await self.stream_response(send)
        except OSError:
            pass  # the client has gone
        finally:
            watcher.cancel()
            self._job.cancelled.set()


async def _cancel_on_disconnect(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.cancelled.set()


class _Reply:
    def __init__(self, asked: Completion, name: str) -> None:
        self._asked = asked
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self._offsets: Counter[int] = Counter()
        self._usage: Counter[str] = Counter(prompt_tokens=0, completion_tokens=0)

    def choice(self, chunks: list[Chunk]) -> dict[str, Any]:
        """Consecutive chunks of one sample, as one."""
        last, logprobs = chunks[-1], None
        self._usage.update(
            prompt_tokens=last.prompt_tokens, completion_tokens=last.completion_tokens
        )
        if self._asked.logprobs is not None:
            entries = [entry for chunk in chunks for entry in chunk.logprobs]
            columns = ("tokens", "token_logprobs", "top_logprobs")
            logprobs = {name: [entry[i] for entry in entries] for i, name in enumerate(columns)}
            logprobs["text_offset"] = offsets = []
            for piece, _, _ in entries:
                offsets.append(self._offsets[last.index])
                self._offsets[last.index] += len(piece)
        return {
            "index": last.index,
            "text": "".join(chunk.text for chunk in chunks),
            "logprobs": logprobs,
            "finish_reason": last.finish_reason,
            "seed": last.seed,
        }

    def body(self, choices: list[dict[str, Any]], usage: bool) -> dict[str, Any]:
        counts = {**self._usage, "total_tokens": self._usage.total()}
        return self._head | {"choices": choices, "usage": counts if usage else None}


def _event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


async def _events(
    reply: _Reply, first: list[Chunk], rest: AsyncIterator[list[Chunk]], usage: bool
) -> AsyncIterator[str]:
    def batch(chunks: list[Chunk]) -> str:
        return "".join(_event(reply.body([reply.choice([chunk])], False)) for chunk in chunks)

    try:
        yield batch(first)
        async for chunks in rest:
            yield batch(chunks)
        if usage:
            yield _event(reply.body([], True))
    except (ModelError, RuntimeError) as error:
        yield _event(_error_body(status_of(error), str(error)))
    yield "data: [DONE]\n\n"


def routes(worker: Worker) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def name() -> str:
        choice = worker.choice or worker.wanted
        return choice.model if choice else ""

    @router.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "model": worker.state})

    @router.get("/v1/models")
    async def models() -> Response:
        entry = {"id": name(), "object": "model", "created": started, "owned_by": "solotron"}
        return JSONResponse({"object": "list", "data": [] if worker.state == "none" else [entry]})

    @router.post("/v1/completions")
    async def complete(request: Request) -> Response:
        asked = completion_request.parse(await json_body(request))
        job = worker.submit(
            lambda loaded, job: completions.chunks(loaded, asked, job.cancelled.is_set)
        )
        reply, batches = (
            _Reply(asked, name()),
            job.follow(_PAUSE),
        )
        watcher = asyncio.create_task(_cancel_on_disconnect(request.receive, job))
        try:
            if asked.stream:  # a bad prompt shows before the first chunk, and gets its own status
                first: list[Chunk] = await anext(batches, [])
                events = _events(reply, first, batches, asked.stream_usage)
                return JobStream(job, events, "text/event-stream")
            samples: dict[int, list[Chunk]] = {}
            async for chunks in batches:
                for chunk in chunks:
                    samples.setdefault(chunk.index, []).append(chunk)
        except RuntimeError as error:
            return error_response(500, str(error))
        finally:
            watcher.cancel()
        return JSONResponse(reply.body([reply.choice(samples[i]) for i in sorted(samples)], True))

    @router.api_route("/v1/{rest:path}", methods=["GET", "POST"])
    async def unknown(rest: str) -> Response:
        return error_response(404, "This server has GET /v1/models and POST /v1/completions only.")

    return router
