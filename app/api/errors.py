"""Errors in OpenAI's shape."""

import json
from typing import Any

from starlette.responses import Response

from app.worker import Busy, NoModel
from model import ModelError
from model.errors import SettingError

_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "model_not_loaded",
}


def status_of(error: Exception) -> int:
    kinds = ((Busy, 429), (NoModel, 503), (ModelError, 400))
    return next((status for kind, status in kinds if isinstance(error, kind)), 500)


def _body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    error = {
        "message": message,
        "type": "server_error" if status >= 500 else kind,
        "param": param,
        "code": "invalid_value" if param else _CODES.get(status, "failed"),
    }
    return {"error": error, "message": message}  # Megatron's clients read the latter


def body_of(error: Exception) -> dict[str, Any]:
    return _body(
        status_of(error), str(error), error.setting if isinstance(error, SettingError) else None
    )


def error_response(status: int, message: str) -> Response:
    return Response(json.dumps(_body(status, message)), status, media_type="application/json")


def refusal(error: Exception) -> Response:
    return Response(json.dumps(body_of(error)), status_of(error), media_type="application/json")
