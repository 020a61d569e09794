"""Sends a job's results over HTTP, and cancels the job however the response ends."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from app.job import Job
from model import ModelError

UNREAD_SECONDS = 30  # a client that reads nothing for this long is dropped
_SMALL = 1000  # tokens: such a reply is made in a few milliseconds


async def json_body(request: Request) -> Any:
    try:
        return json.loads(await request.body())
    except (ValueError, RecursionError):
        raise ModelError("The body is not valid JSON.") from None


Body = Annotated[Any, Depends(json_body)]


async def encoded(make: Callable[[], list[Any]], tokens: int, readable: bool = False) -> list[str]:
    """Returns the JSON of each value that `make` returns.

    Large replies are encoded in a thread and in pure Python, because the C encoder would hold the
    GIL and block the event loop.
    """
    encoder = json.JSONEncoder(ensure_ascii=not readable)
    if tokens <= _SMALL:
        return [encoder.encode(value) for value in make()]
    return await run_in_threadpool(lambda: ["".join(encoder.iterencode(v)) for v in make()])


async def json_reply(make: Callable[[], Any], tokens: int) -> Response:
    [text] = await encoded(lambda: [make()], tokens, readable=True)
    return Response(text.encode(errors="backslashreplace"), media_type="application/json")


@contextmanager
def cancelled_on_disconnect(receive: Receive, job: Job) -> Iterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.cancelled.set()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


class JobStream(StreamingResponse):
    def __init__(self, job: Job, lines: AsyncIterator[str], media_type: str) -> None:
        super().__init__(lines, media_type=media_type, headers={"Cache-Control": "no-store"})
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        try:
            with cancelled_on_disconnect(receive, self._job):
                await self.stream_response(send_in_time)
        except OSError:
            pass  # the client has gone, or has timed out
        finally:
            self._job.cancelled.set()
