"""What the page's routes share: checked bodies, and replies in the page's language."""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from app.api.transport import JobStream
from app.job import Job
from app.ui.shelf import Unusable
from app.ui.translations import Words, preferred
from model import ModelError
from model.errors import SettingError
from model.report import ReadAs
from mpu_compat.messages import Message

Form = TypeVar("Form", bound=BaseModel)
_PAUSE = 0.25  # seconds between updates; the browser's rendering competes with the model for cores


def words_for(request: Request) -> Words:
    return Words(preferred(request.headers.get("accept-language", "")))


Say = Annotated[Words, Depends(words_for)]


def checked(form: type[Form], body: Any) -> Form:
    try:
        return form.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise ModelError(
            Message("The request is malformed ({}). Reload the page.", cause)
        ) from None


def reply(value: Any = None, status: int = 200) -> Response:
    return Response(json.dumps(value), status, {"Cache-Control": "no-store"}, "application/json")


def fault(error: Exception, say: Words) -> dict[str, Any]:
    setting = error.setting if isinstance(error, SettingError) else None
    retry = {"away": True} if isinstance(error, Unusable) else {}
    return {"message": say.message(str(error)), "setting": setting} | retry


def json_lines(job: Job, say: Words) -> Response:
    """Streams a job's results. Each line is a list of them, and a failure is the last."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for events in job.follow(_PAUSE):
                yield json.dumps(events) + "\n"
        except (ModelError, RuntimeError) as error:
            yield json.dumps([{"error": fault(error, say)}]) + "\n"

    return JobStream(job, lines(), "application/x-ndjson")


def encoding_in(notices: list[str]) -> str | None:
    """Returns the detected encoding if a notice says that a file was not Unicode, else None."""
    return next((notice.encoding for notice in notices if isinstance(notice, ReadAs)), None)
