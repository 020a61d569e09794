"""What a run stores about itself, and reading such files back."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mpu_compat.messages import Message

from ...checkpoints.options import read_json
from ...errors import ModelError
from ..options import Options
from .staging import Result

FORMAT = 1
Stored = TypeVar("Stored", bound=BaseModel)


class Record(BaseModel):
    """`finetune.json`. The defaults describe a run that commit 1f76f71 began."""

    format: int = FORMAT
    options: Options  # with the choices that a resumed run must repeat
    layout: dict[str, Any]  # the options that reproduce the memory layout
    model_fingerprint: str
    weights_digest: str | None = None
    data_digest: str
    full_lora: bool = False  # a LoRA also trains experts, and special tokens that the model had
    chat_tokens: tuple[str, ...] = ()  # the special tokens that were added for conversations
    measures_on_training: bool = False  # --eval-data is the training text
    result: Result | None = None
    result_files: list[str] = []


def saved_by_a_newer_release(path: Path) -> ModelError:
    return ModelError(
        Message("{} was saved by a newer Solotron. Update Solotron to resume it.", path)
    )


def read_versioned(path: Path, form: type[Stored], newest: int = FORMAT) -> Stored:
    try:
        stored = read_json(path)
        if stored["format"] > newest:
            raise saved_by_a_newer_release(path)
        return form.model_validate(stored)
    except (ValidationError, KeyError, TypeError):
        raise ModelError(
            Message("{} is damaged. Copy it again, or begin a new run.", path)
        ) from None
