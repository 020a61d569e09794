"""The routes that the page's script calls. They are not part of the public API."""

from pathlib import Path

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from app.api.errors import error_response, status_of
from app.job import Failed
from app.ui.batches import Batches
from app.ui.routes import batches, chat, exports, models, shelves, training, writing
from app.ui.routes.replies import fault, reply, words_for
from app.ui.training.trainer import Trainer
from app.worker import Worker
from model import ModelError

STATIC = Path(__file__).parents[1] / "static"


class _Scripts(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"  # or an update could mix old and new scripts
        return response


def application(worker: Worker) -> FastAPI:
    routes, runner, trainer = FastAPI(openapi_url=None), Batches(worker), Trainer(worker)

    @routes.exception_handler(ModelError)
    @routes.exception_handler(Failed)
    async def refuse(request: Request, error: Exception) -> Response:
        return reply({"error": fault(error, words_for(request))}, status_of(error))

    @routes.exception_handler(HTTPException)
    async def refuse_http(request: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail)

    routes.include_router(writing.routes(worker))
    routes.include_router(chat.routes(worker))
    routes.include_router(shelves.router)
    routes.include_router(models.routes(worker, runner, trainer))
    routes.include_router(batches.routes(runner))
    routes.include_router(training.routes(trainer))
    routes.include_router(exports.routes(worker))
    routes.mount("/assets", _Scripts(directory=STATIC))
    return routes
