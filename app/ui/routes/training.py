"""The Train tab's runs."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from app.api.transport import Body
from app.ui.routes.replies import Say, checked, reply
from app.ui.training import Trainer
from mpu_compat.messages import with_template


class Run(BaseModel):
    name: str


def routes(trainer: Trainer) -> APIRouter:
    router = APIRouter(prefix="/training")

    @router.get("")
    def status(say: Say, name: str = "") -> Response:
        run = trainer.status(name)
        end = run.get("end") or {}
        logged = with_template(end.get("error") or "", end.get("error_template"))
        run["error"] = say.message(run.get("error") or logged)
        run["notices"] = list(map(say.message, run.get("notices", [])))
        if stage := run.get("stage"):
            run["doing"] = say.message(stage[0])
        return reply(run)

    @router.post("/{action}")
    def steer(action: Literal["stop", "resume"], body: Body) -> Response:
        if action == "stop":
            trainer.stop()
        else:
            trainer.resume(checked(Run, body).name)
        return reply()

    return router
