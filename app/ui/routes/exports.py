"""Routes for exporting the loaded model, or the result of a training run."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from app.api.transport import Body
from app.model_choice import ModelChoice
from app.ui.exports import Exporter
from app.ui.routes.replies import Say, checked, reply
from app.ui.training import notes
from app.worker import Worker
from model import ModelError


class Asked(BaseModel):
    run: str = ""  # a run's id; without one, the loaded model is meant
    name: str
    format: Literal["gguf", "folder"]
    weights: Literal["auto", "fp32", "fp16", "bf16", "int8", "int4"]


def routes(worker: Worker) -> APIRouter:
    router, exporter = APIRouter(prefix="/export"), Exporter(worker)

    @router.get("")
    def status(say: Say) -> Response:
        state = exporter.status()
        stage = state.get("stage")
        translated = {
            "stage": stage and (say.message(stage[0]), *stage[1:]),
            "notices": list(map(say.message, state["notices"])),
            "error": say.message(state.get("error", "")),
        }
        return reply(state | translated)

    @router.post("")
    def start(body: Body) -> Response:
        asked = checked(Asked, body)
        choice = ModelChoice(str(notes.find(asked.run).folder)) if asked.run else worker.choice
        worker.refuse_if_training()
        if choice is None:
            raise ModelError("Load the model to export first.")
        exporter.start(choice, asked.name, asked.format == "gguf", asked.weights)
        return reply()

    @router.post("/cancel")
    def cancel() -> Response:
        exporter.cancel()
        return reply()

    return router
