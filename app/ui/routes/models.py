"""Routes for the server's status, and for choosing and loading a model."""

import math
import re
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from app import facts
from app.api.transport import Body
from app.model_choice import ModelChoice
from app.ui import folders, storage
from app.ui.batches import Batches
from app.ui.routes.replies import Say, checked, reply
from app.ui.training.trainer import Trainer
from app.ui.translations import Words
from app.worker import Worker
from model import ModelError
from model.load_options import DEFAULT_MODEL, check_adapter_strength

SUGGESTED = (
    DEFAULT_MODEL,
    "distilbert/distilgpt2",
    *(f"ai-forever/rugpt3{size}_based_on_gpt2" for size in ("small", "medium", "large")),
    "ai-forever/rugpt3xl",
)
_RELABELLED = {"Precision": "Stored as"}  # "Precision" is also the label of a field in the form
_NOT_PROSE = ("Model", "Files")


class Typed(BaseModel):
    """The Model tab's form, with its fields as the user typed them."""

    model: str
    tokenizer: str = ""
    num_attention_heads: str = ""
    device: str = "auto"
    precision: str = "auto"
    base: str = ""
    backend: str = "auto"
    adapter_strength: str = ""
    sure: bool = False  # the user has confirmed that loading may end a batch or a training run

    def choice(self) -> ModelChoice:
        heads = self.num_attention_heads.strip()
        if heads and not re.fullmatch("[0-9]{1,6}", heads):
            raise ModelError("--num-attention-heads must be a whole number.")
        tokenizer, base = self.tokenizer.strip() or None, self.base.strip() or None
        count = int(heads) if heads else None
        try:
            strength = float(self.adapter_strength.replace(",", ".").strip() or 1)
        except ValueError:
            strength = math.nan
        check_adapter_strength(strength)
        return ModelChoice(
            self.model.strip(),
            tokenizer=tokenizer,
            num_attention_heads=count,
            device=self.device,
            precision=self.precision,
            base=base,
            backend=self.backend,
            adapter_strength=strength,
        )


def _described(worker: Worker, say: Words) -> dict[str, Any]:
    loaded, job = worker.model, worker.loading
    rows = facts.table(loaded.facts) if loaded else []
    notes = [text for label, text in rows if label == "Note"] + (job.notices if job else [])
    return {
        "facts": [
            (say(_RELABELLED.get(label, label)), text if label in _NOT_PROSE else say.message(text))
            for label, text in rows
            if label != "Note"
        ],
        "notices": [say.message(note) for note in dict.fromkeys(notes)],
        "error": say.message(str(job.error)) if job and job.error else "",
    }


def routes(worker: Worker, batches: Batches, trainer: Trainer) -> APIRouter:
    router = APIRouter()

    @router.get("/status")
    async def status(say: Say) -> Response:
        loaded, job = worker.model, worker.loading
        stage = job and job.stage
        return reply(
            {
                "state": worker.state,
                "choice": worker.choice and asdict(worker.choice),
                "wanted": worker.wanted and asdict(worker.wanted),
                "loads": worker.loads,
                "context": loaded and loaded.context,
                "chats": bool(loaded and loaded.chat_template),
                "stage": stage and (say.message(stage[0]), *stage[1:]),
                "cancelled": bool(job and job.cancelled.is_set()),
                "batch": batches.running,
            }
        )

    @router.get("/model")
    def described(say: Say) -> Response:
        recent = storage.recent_models()
        suggested = [name for name in SUGGESTED if name not in (one.model for one in recent)]
        known = {"recent": list(map(asdict, recent)), "suggested": suggested}
        return reply(_described(worker, say) | known)

    @router.post("/model")
    def load(body: Body) -> Response:
        asked = checked(Typed, body)
        choice = asked.choice()
        ends = "training" if worker.state == "training" else "batch" if batches.running else None
        if ends and not asked.sure:
            return reply({"would_end": ends})
        trainer.stop()
        worker.load(choice)
        return reply({})

    @router.post("/model/cancel")
    def cancel() -> Response:
        if worker.loading and not worker.loading.done.is_set():
            worker.loading.cancelled.set()
        return reply()

    @router.get("/folder")
    def folder(path: str = "") -> Response:
        return reply(folders.listing(path))

    return router
