"""Routes for drafts, and for decoding an uploaded text file."""

from fastapi import APIRouter, UploadFile
from pydantic import BaseModel, Field
from starlette.responses import Response

from app import files
from app.api.transport import Body
from app.ui import drafts
from app.ui.routes.replies import checked, encoding_in, reply
from model import report

router = APIRouter()


class Seen(BaseModel):
    id: str
    revision: int


class Renamed(Seen):
    name: str = Field(min_length=1, max_length=drafts.MAX_NAME)


def _receipt(draft: drafts.Draft) -> Response:
    return reply({"id": draft.id, "name": draft.name, "revision": draft.revision})


@router.get("/drafts")
def listed() -> Response:
    lists = {"kept": drafts.listed(), "deleted": drafts.deleted()}
    return reply({name: [one._asdict() for one in entries] for name, entries in lists.items()})


@router.get("/draft")
def load(id: str) -> Response:
    return reply(dict(drafts.load(id)))


@router.post("/draft")
def save(body: Body) -> Response:
    return _receipt(drafts.save(checked(drafts.Draft, body)))


@router.post("/draft/rename")
def rename(body: Body) -> Response:
    asked = checked(Renamed, body)
    return _receipt(drafts.rename(asked.id, asked.revision, asked.name))


@router.post("/draft/delete")
def delete(body: Body) -> Response:
    asked = checked(Seen, body)
    return reply({"id": drafts.delete(asked.id, asked.revision), "revision": asked.revision})


@router.post("/draft/restore")
def restore(body: Body) -> Response:
    asked = checked(Seen, body)
    return _receipt(drafts.restore(asked.id, asked.revision))


@router.post("/decode")
def decode(file: UploadFile, encoding: str = "") -> Response:
    with report.held_back() as notices:
        text = files.read_stream(file.file, file.filename or "", encoding or None)
    drafts.check_length(text)
    return reply({"text": text, "encoding": encoding or encoding_in(notices)})
