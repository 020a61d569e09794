"""Routes for drafts and chats, and for reading the text of an uploaded file."""

from typing import Any

from fastapi import APIRouter, UploadFile
from pydantic import BaseModel, Field
from starlette.responses import Response

from app import files
from app.api.transport import Body
from app.ui import chats, drafts
from app.ui.routes.replies import Say, checked, encoding_in, reply
from app.ui.shelf import MAX_NAME, Item, Shelf
from model import report
from model.readers.reader import Choices, read_texts
from model.readers.sources import Source

router = APIRouter()


class Seen(BaseModel):
    id: str
    revision: int


class Renamed(Seen):
    name: str = Field(min_length=1, max_length=MAX_NAME)


def _receipt(item: Item) -> Response:
    return reply({"id": item.id, "name": item.name, "revision": item.revision})


def _add_routes(name: str, shelf: Shelf[Any]) -> None:
    @router.get(f"/{name}s")
    def listed() -> Response:
        lists = {"kept": shelf.listed(), "deleted": shelf.deleted()}
        return reply({key: [one._asdict() for one in entries] for key, entries in lists.items()})

    @router.get(f"/{name}")
    def load(id: str) -> Response:
        return reply(dict(shelf.load(id)))

    @router.post(f"/{name}")
    def save(body: Body) -> Response:
        return _receipt(shelf.save(checked(shelf.kind, body)))

    @router.post(f"/{name}/rename")
    def rename(body: Body) -> Response:
        asked = checked(Renamed, body)
        return _receipt(shelf.rename(asked.id, asked.revision, asked.name))

    @router.post(f"/{name}/delete")
    def delete(body: Body) -> Response:
        asked = checked(Seen, body)
        return reply({"id": shelf.delete(asked.id, asked.revision), "revision": asked.revision})

    @router.post(f"/{name}/restore")
    def restore(body: Body) -> Response:
        asked = checked(Seen, body)
        return _receipt(shelf.restore(asked.id, asked.revision))


_add_routes("draft", drafts.shelf)
_add_routes("chat", chats.shelf)


@router.post("/decode")
def decode(file: UploadFile, say: Say, encoding: str = "") -> Response:
    name = file.filename or ""
    source = Source.in_memory(name, files.within_limit(file.file, name))
    with report.held_back() as notices:
        texts = read_texts(source, Choices(encoding=encoding or None), files.MAX_FILE_BYTES)
    drafts.check_length(text := "\n\n".join(texts))
    notes = [say.message(notice) for notice in notices if not isinstance(notice, report.ReadAs)]
    return reply({"text": text, "encoding": encoding or encoding_in(notices), "notes": notes})
