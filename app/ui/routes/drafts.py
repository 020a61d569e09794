"""Routes for drafts, and for reading the text of an uploaded file."""

from fastapi import APIRouter, UploadFile
from pydantic import BaseModel, Field
from starlette.responses import Response

from app import files
from app.api.transport import Body
from app.ui import drafts
from app.ui.routes.replies import Say, checked, encoding_in, reply
from model import report
from model.readers.reader import Choices, read_texts
from model.readers.sources import Source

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
def decode(file: UploadFile, say: Say, encoding: str = "") -> Response:
    name = file.filename or ""
    source = Source.in_memory(name, files.within_limit(file.file, name))
    with report.held_back() as notices:
        texts = read_texts(source, Choices(encoding=encoding or None), files.MAX_FILE_BYTES)
    drafts.check_length(text := "\n\n".join(texts))
    notes = [say.message(notice) for notice in notices if not isinstance(notice, report.ReadAs)]
    return reply({"text": text, "encoding": encoding or encoding_in(notices), "notes": notes})
