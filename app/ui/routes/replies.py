"""What the page's routes share: checked bodies, and replies in the page's language."""

import json
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from app.ui.translations import Words, preferred
from model import ModelError
from model.errors import SettingError
from model.report import ReadAs
from mpu_compat.messages import Message

Form = TypeVar("Form", bound=BaseModel)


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
    return {"message": say.message(str(error)), "setting": setting}


def encoding_in(notices: list[str]) -> str | None:
    """Returns the detected encoding if a notice says that a file was not Unicode, else None."""
    return next((notice.encoding for notice in notices if isinstance(notice, ReadAs)), None)
