"""Tokenizers as `AutoTokenizer` builds them. No code from the folder is run."""

import re
from pathlib import Path
from typing import Any

from mpu_compat.messages import Message

from .. import report
from ..checkpoints.record import TextHints
from ..errors import ModelError, cause_of, on_one_line, some
from ..quiet import quiet_transformers
from .base import Tokenizer
from .declarations import Declarations
from .standard import StandardTokenizer


class CannotBuild(Exception):
    """The tokenizer's class is remote code, or the files are not what the class expects."""


def load(path: Path, declared: Declarations, rows: int, hints: TextHints) -> Tokenizer:
    from transformers import AutoTokenizer

    # In an adapter's folder, or a Megatron one, nothing else implies a class.
    implied = None if declared.class_name or declared.model_type else hints.model_type or "gpt2"
    try:
        with quiet_transformers():
            theirs = AutoTokenizer.from_pretrained(
                path.parent, tokenizer_type=implied, trust_remote_code=False, local_files_only=True
            )
    except ImportError as error:
        cause = on_one_line(error, 300)
        raise ModelError(
            Message(
                "The tokenizer in {} needs another package. Install it with pip: {}",
                path.parent,
                cause,
            )
        ) from None
    except Exception as error:  # the library's errors have no common base
        raise CannotBuild(on_one_line(error, 150)) from None
    name = f"{type(theirs).__name__}, {path.name}"
    if len(theirs) <= 2 * len(theirs.all_special_ids):  # some classes load without a vocabulary
        raise CannotBuild(f"{type(theirs).__name__} does not read {path.name}")
    moved = [
        t.content
        for i, t in declared.added.items()
        if i < rows and theirs.convert_tokens_to_ids(t.content) != i
    ]
    if moved:
        report.notice(
            Message(
                "transformers numbers the added tokens {} in another way than the files in "
                "the tokenizer's folder do. Keep them out of your prompts.",
                some(moved),
            )
        )
    if hasattr(theirs, "backend_tokenizer"):
        try:
            return StandardTokenizer(name, theirs.backend_tokenizer, declared, rows, hints)
        except Exception as error:  # its class was built over another family's vocabulary
            raise CannotBuild(cause_of(error)) from None
    return PythonTokenizer(name, theirs, rows)


class PythonTokenizer(Tokenizer):
    """One of transformers' classes that the `tokenizers` library does not run."""

    def __init__(self, name: str, theirs: Any, rows: int) -> None:
        self.name, self._theirs = name, theirs
        self.size = min(len(theirs), max(rows, theirs.vocab_size))
        self.end_ids = tuple(i for i in [theirs.eos_token_id] if i is not None and i < rows)
        self.special_ids = tuple(theirs.all_special_ids)
        self.spaces_trail = any(name.endswith(("@@", "</w>")) for name in theirs.get_vocab())
        with_special = theirs.build_inputs_with_special_tokens([-1])
        self._prefix = with_special[: with_special.index(-1)]
        starts = [i for i in [theirs.bos_token_id, *self.end_ids] if i is not None and i < rows]
        self.start_id = (starts or [0])[0]

    def encode(self, text: str) -> list[int]:
        ids = self._theirs.encode(text, add_special_tokens=False, verbose=False)
        if past := [i for i in ids if i >= self.size]:
            piece = self._theirs.convert_ids_to_tokens(past[0])
            raise ModelError(Message("The model has no row for the token {}. Leave it out.", piece))
        return [*self._prefix, *ids]

    def decode(self, ids: list[int]) -> str:
        known = [token for token in ids if token < self.size]
        return str(self._theirs.decode(known, clean_up_tokenization_spaces=False))

    def unsettled(self, text: str) -> int:
        joiner = re.search("@@$", text)  # it is removed once the rest of the word follows
        return len(joiner[0]) if joiner else super().unsettled(text)

    def save(self, folder: Path) -> None:
        self._theirs.save_pretrained(folder)
