"""Recognises GGUF files, finds the parts of a split one, and chooses among quantisations."""

import os
import re
from pathlib import Path, PurePath

from mpu_compat.messages import Message

from .. import report
from ..errors import Unsupported, some

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?([IT]?Q[1-8](?:_[0-9KSMLXN]+)*|BF16|FP?16|FP?32|MXFP4)(?![a-z0-9])",
    re.IGNORECASE,
)
# Q4_K_M is the usual choice, and most of its weights keep their four bits here. The types of five
# and six bits take as much memory as Q8_0 once they are loaded.
_BEST_FIRST = (
    "Q4_K_M",
    "Q4_K",
    "Q8_0",
    "Q6",
    "Q5",
    "Q4",
    "F16",
    "FP16",
    "BF16",
    "IQ4",
    "F32",
    "Q3",
)


def is_gguf(path: Path) -> bool:
    """Goes by the first bytes, since Ollama's files have no extension."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def has_gguf_ending(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """Returns the names of all the parts of a split file, or else just `name`."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    stem, _, count, ending = found.groups()
    return [f"{stem}-{part:05}-of-{count}{ending}" for part in range(1, int(count) + 1)] or [name]


def models_among(paths: list[PurePath]) -> list[PurePath]:
    """Returns the GGUF models among `paths`. A split one is represented by its first part."""
    models = (p for p in paths if has_gguf_ending(p.name) and not _NOT_A_MODEL.search(p.name))
    return sorted({path.with_name(parts_of(path.name)[0]) for path in models})


def sensible_one(models: list[PurePath]) -> PurePath | None:
    """Chooses among the quantisations of one model. Returns None for several different models."""
    if len(models) == 1:
        return models[0]
    names = [_PART.sub(r"\1\4", path.name) for path in models]
    if len({re.sub(r"[\W_]", "", _QUANTISATION.sub("", name)).lower() for name in names}) > 1:
        return None
    kinds = [(_QUANTISATION.findall(name) or ["?"])[-1].upper() for name in names]

    def rank(kind: str) -> int:
        return next((at for at, one in enumerate(_BEST_FIRST) if kind.startswith(one)), 99)

    kind, chosen = min(zip(kinds, models), key=lambda pair: rank(pair[0]))
    others = some(set(kinds) - {kind} or kinds, 30)
    report.notice(
        Message("Using {}. For another quantisation ({}), give its file.", chosen, others)
    )
    return chosen


def adapter_refusal() -> Unsupported:
    return Unsupported(
        "a LoRA adapter in GGUF form",
        Message("Give the adapter's folder, or merge it with llama-export-lora."),
    )
