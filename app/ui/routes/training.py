"""The Train tab's sources and runs."""

from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, UploadFile
from pydantic import BaseModel
from starlette.responses import Response

from app import files
from app.api.transport import Body
from app.ui.routes.replies import Say, checked, reply
from app.ui.training import notes, sources
from app.ui.training.preview import preview
from app.ui.training.trainer import Trainer
from app.ui.translations import Words
from model.training.options import parse_options

Action = Literal[
    "stop", "resume", "further", "again", "report", "rename", "delete", "restore", "erase"
]


class Reading(BaseModel):
    """The fields of the form that decide what is read, as the user typed them."""

    speaker: str = ""
    text_column: list[str] = []
    encoding: str = ""
    line_by_line: bool = False
    as_is: bool = False

    def options(self) -> dict[str, Any]:
        typed = {k: v.strip() if isinstance(v, str) else v for k, v in self if k != "name"}
        return {name: value for name, value in typed.items() if value}


class Form(Reading):
    name: str = ""
    method: str = ""
    epochs: str = ""
    learning_rate: str = ""
    replay: str = ""


class Place(BaseModel):
    kind: sources.Kind = "path"
    place: str


class Asked(BaseModel):
    id: str
    value: str = ""  # a new name, or a number of epochs


def _translated(value: Any, say: Words) -> Any:
    return (
        [_translated(one, say) for one in value]
        if isinstance(value, list | tuple)
        else say.message(value)
    )


def _source_routes() -> APIRouter:
    router = APIRouter(prefix="/sources")

    @router.get("")
    def listed() -> Response:
        chosen = sources.listed()
        others = [one.model_dump() for one in sources.saved() if one not in chosen]
        known = [one.model_dump() | {"missing": not sources.is_there(one)} for one in chosen]
        return reply({"sources": known, "saved": others})

    @router.post("/upload")
    def upload(file: UploadFile) -> Response:
        name = file.filename or ""
        sources.add_upload(name, files.within_limit(file.file, name))
        return reply()

    @router.post("/add")
    def add(body: Body) -> Response:
        asked = checked(Place, body)
        if asked.kind != "upload":
            sources.add(asked.kind, asked.place)
        return reply()

    @router.post("/remove")
    def remove(body: Body) -> Response:
        asked = checked(Place, body)
        sources.remove(asked.kind, asked.place)
        return reply()

    @router.post("/preview")
    def previewed(say: Say, body: Body) -> Response:
        chosen = sources.Files(sources.listed())
        found = preview(
            parse_options(checked(Reading, body).options() | {"data": chosen.paths}), chosen
        )
        return reply(found | {key: _translated(found[key], say) for key in ("error", "notices")})

    return router


def routes(trainer: Trainer) -> APIRouter:
    router = APIRouter(prefix="/training")
    router.include_router(_source_routes())

    @router.get("")
    def status(say: Say, id: str = "") -> Response:
        state = trainer.status(id)
        if run := state["run"]:
            run |= {key: _translated(run[key], say) for key in ("error", "notices")}
            run["doing"] = run.get("stage") and say.message(run["stage"][0])
            if report := run["report"]:
                report |= {
                    k: _translated(report[k], say) for k in ("headline", "findings", "advice")
                }
        return reply(state)

    @router.post("/start")
    def start(body: Body) -> Response:
        form = checked(Form, body)
        return reply(trainer.start(form.name, form.options()))

    @router.post("/open")
    def open_run(body: Body) -> Response:
        return reply(notes.opened(checked(Place, body).place).id)

    @router.post("/{action}")
    def steer(action: Action, body: Body) -> Response:
        """Answers with the id of the run to show next."""
        asked = checked(Asked, body)
        actions: dict[str, Callable[[], str | None]] = {
            "stop": trainer.stop,
            "resume": lambda: trainer.resume(asked.id),
            "further": lambda: trainer.resume(asked.id, asked.value),
            "again": lambda: trainer.again(asked.id),
            "report": lambda: trainer.complete_report(asked.id),
            "rename": lambda: notes.rename(asked.id, asked.value),
            "delete": lambda: trainer.delete(asked.id),
            "restore": lambda: notes.restore(asked.id),
            "erase": lambda: trainer.erase(asked.id),
        }
        return reply(actions[action]() or asked.id)

    return router
