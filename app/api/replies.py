"""Formats chunks as OpenAI's completion and chat responses, whole or as server-sent events."""

import json
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

from app.api import errors, tools
from app.api.completions import Chunk
from app.api.logprobs import Entry
from app.api.request import Completion
from app.api.transport import JobStream, cancelled_on_disconnect, encoded, json_reply
from app.job import Job
from model import ModelError

_PAUSE = 0.1  # seconds between collections of a job's results; each takes a core from the model


def _tokens_in(chunks: list[Chunk]) -> int:
    return sum(1 + len(chunk.logprobs) + len(chunk.text) // 100 for chunk in chunks)


def by_sample(chunks: list[Chunk]) -> list[list[Chunk]]:
    samples: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        samples.setdefault(chunk.index, []).append(chunk)
    return [samples[index] for index in sorted(samples)]


def remarks(ignored: list[str], notices: list[str]) -> dict[str, list[str]]:
    """Returns Solotron's extra response keys, leaving out the empty ones."""
    return {key: said for key, said in {"ignored": ignored, "notices": notices}.items() if said}


async def all_chunks(job: Job, receive: Receive) -> tuple[list[Chunk], int]:
    """Waits for all of a job's chunks, and returns them with a rough count of their tokens."""
    with cancelled_on_disconnect(receive, job):
        chunks = [chunk async for batch in job.follow(_PAUSE) for chunk in batch]
    return chunks, _tokens_in(chunks)


class Reply:
    def __init__(
        self, asked: Completion, job: Job, name: str, chat: bool, calls: bool = False
    ) -> None:
        """With `calls`, each sample is a tool call. A stream gives it whole, in its last event."""
        self._asked, self._job, self._chat = asked, job, chat
        self._calls = defaultdict[int, str](str) if calls else None  # each sample's text so far
        kind = "chat.completion" + ".chunk" * asked.stream if chat else "text_completion"
        self._head = {
            "id": f"{'chat' * chat}cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }
        self._ignored, self._notices_given = asked.ignored, 0
        self._offsets: dict[int, int] = {}  # the text offset so far of each sample that has begun
        self._usage: Counter[str] = Counter(prompt_tokens=0, completion_tokens=0)

    async def response(self, receive: Receive) -> Response:
        if not self._asked.stream:
            chunks, size = await all_chunks(self._job, receive)
            return await json_reply(lambda: self._body(by_sample(chunks), usage=True), size)
        batches = self._job.follow(_PAUSE)
        with cancelled_on_disconnect(receive, self._job):
            first: list[Chunk] = await anext(batches, [])  # a bad prompt gets its own status
        return JobStream(self._job, self._events(first, batches), "text/event-stream")

    async def _events(
        self, first: list[Chunk], rest: AsyncIterator[list[Chunk]]
    ) -> AsyncIterator[str]:
        async def batch(chunks: list[Chunk]) -> str:
            bodies = await encoded(
                lambda: [self._body([[chunk]], usage=False) for chunk in chunks], _tokens_in(chunks)
            )
            return "".join(f"data: {body}\n\n" for body in bodies)

        try:
            yield await batch(first)
            async for chunks in rest:
                yield await batch(chunks)
            if self._asked.stream_usage:
                yield f"data: {json.dumps(self._body([], usage=True))}\n\n"
        except (ModelError, RuntimeError) as error:
            yield f"data: {json.dumps(errors.body_of(error))}\n\n"
        yield "data: [DONE]\n\n"

    def _body(self, samples: list[list[Chunk]], usage: bool) -> dict[str, Any]:
        """Builds a response body. The ignored fields and each notice are sent only once."""
        choices = list(map(self._choice, samples))
        counts = {**self._usage, "total_tokens": self._usage.total()}
        extras = remarks(self._ignored, notices := self._job.notices[self._notices_given :])
        self._ignored, self._notices_given = [], self._notices_given + len(notices)
        return self._head | {"choices": choices, "usage": counts if usage else None} | extras

    def _choice(self, chunks: list[Chunk]) -> dict[str, Any]:
        """Merges consecutive chunks of one sample into one entry of `choices`."""
        last, text = chunks[-1], "".join(chunk.text for chunk in chunks)
        self._usage.update(
            prompt_tokens=last.prompt_tokens, completion_tokens=last.completion_tokens
        )
        begun, offset = last.index in self._offsets, self._offsets.get(last.index, 0)
        self._offsets[last.index] = offset + len(text)
        choice: dict[str, Any] = {"index": last.index}
        finish_reason = last.finish_reason
        if self._chat:
            message = ({} if begun else {"role": "assistant"}) | self._message(chunks, text)
            choice["delta" if self._asked.stream else "message"] = message
            if "tool_calls" in message and finish_reason == "stop":
                finish_reason = "tool_calls"
        else:
            choice["text"] = text
        choice |= {"logprobs": None, "finish_reason": finish_reason, "seed": last.seed}
        if self._asked.logprobs is not None:
            entries = [entry for chunk in chunks for entry in chunk.logprobs]
            choice["logprobs"] = _for_chat(entries) if self._chat else _for_text(entries, offset)
        if last.left_out:
            choice["prompt_tokens_left_out"] = last.left_out
        return choice

    def _message(self, chunks: list[Chunk], text: str) -> dict[str, Any]:
        last, reasoning = chunks[-1], "".join(chunk.reasoning for chunk in chunks)
        if self._calls is None:
            return {"content": text} | ({"reasoning_content": reasoning} if reasoning else {})
        self._calls[last.index] += text
        is_whole = last.finish_reason == "stop"
        call = tools.call_in(self._calls[last.index], is_whole) if last.finish_reason else None
        place = {"index": 0} if self._asked.stream else {}
        return {"content": None} | ({"tool_calls": [place | call]} if call else {})


def _for_text(entries: list[Entry], offset: int) -> dict[str, Any]:
    offsets = []
    for entry in entries:
        offsets.append(offset)
        offset += len(entry.text)
    return {
        "tokens": [entry.text for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [None if e.logprob is None else e.named_alternatives() for e in entries],
        "text_offset": offsets,
    }


def _for_chat(entries: list[Entry]) -> dict[str, Any]:
    def one(entry: Entry) -> dict[str, Any]:
        return {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.text.encode())}

    return {"content": [one(e) | {"top_logprobs": [*map(one, e.alternatives)]} for e in entries]}
