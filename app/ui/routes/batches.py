"""Routes to preview a prompt file, to start, stop and list batches, and to download results."""

import json
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Form, UploadFile
from starlette.responses import Response

from app import files
from app.api.transport import Body
from app.batches.prompts import Prompts, parse_prompts
from app.ui.batch_records import Batch
from app.ui.batches import Batches
from app.ui.controls import settings_from, summary_of
from app.ui.routes.replies import Say, encoding_in, reply
from model import ModelError, report
from model.files.faults import file_faults
from model.readers.tables.columns import UnclearColumn
from model.report import ReadAs

_ROWS_SHOWN, _COLUMNS_SHOWN, _CHARACTERS_SHOWN = 5, 6, 200


def _read(file: UploadFile, column: str, encoding: str) -> Prompts:
    name = file.filename or ""
    return parse_prompts(files.within_limit(file.file, name), name, column, encoding or None)


def _preview(prompts: Prompts) -> dict[str, Any]:
    columns = list({name: 0 for row in prompts.rows for name in row["columns"]})
    rows = []
    for number, text in enumerate(prompts.texts[:_ROWS_SHOWN]):
        others = prompts.carried(number).get("columns", {})
        cells = [text, *(others.get(name, "") for name in columns[:_COLUMNS_SHOWN])]
        rows.append([str(cell)[:_CHARACTERS_SHOWN] for cell in cells])
    return {"count": len(prompts.texts), "columns": columns, "rows": rows}


def routes(batches: Batches) -> APIRouter:
    router = APIRouter(prefix="/batches")

    @router.post("/preview")
    def preview(say: Say, file: UploadFile, column: str = "", encoding: str = "") -> Response:
        with report.held_back() as notices:
            try:
                found = _preview(_read(file, column, encoding))
            except ModelError as error:
                columns = error.names if isinstance(error, UnclearColumn) else []
                found = {"error": say.message(str(error)), "columns": columns}
        notes = [say.message(note) for note in notices if not isinstance(note, ReadAs)]
        return reply(found | {"notices": notes, "encoding": encoding or encoding_in(notices)})

    @router.post("")
    def start(
        file: UploadFile, settings: Annotated[str, Form()], column: str = "", encoding: str = ""
    ) -> Response:
        chosen = settings_from(json.loads(settings))
        with report.held_back() as notices:
            prompts = _read(file, column, encoding)
        notes = [str(note) for note in notices if not isinstance(note, ReadAs)]
        return reply(batches.start(file.filename or "", prompts, chosen, notes).id)

    @router.get("")
    def listed(say: Say) -> Response:
        with file_faults():
            found = list(batches.listed())
        for batch in found:
            batch["error"] = say.message(batch["error"])
            batch["notices"] = list(map(say.message, batch["notices"]))
            batch["settings"] = summary_of(batch["settings"], say)
        return reply(found)

    @router.post("/stop")
    def stop() -> Response:
        batches.stop()
        return reply()

    @router.post("/{name}/resume")
    def resume(name: str) -> Response:
        batches.resume(name)
        return reply()

    @router.post("/{name}/again")
    def again(name: str, body: Body) -> Response:
        return reply(batches.again(name, settings_from(body)).id)

    @router.post("/{name}/delete")
    def delete(name: str) -> Response:
        Batch.named(name).delete()
        return reply()

    @router.get("/{name}/results.{kind}")
    def results(name: str, kind: Literal["txt", "jsonl", "csv", "xlsx"]) -> Response:
        batch = Batch.named(name)
        stem = batch.about().file.rpartition(".")[0] or name
        saved_as = quote(f"{stem}-results.{kind}", safe="")
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{saved_as}",
            "Cache-Control": "no-store",
        }
        return Response(batch.export(kind), media_type="application/octet-stream", headers=headers)

    return router
