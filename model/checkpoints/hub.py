"""Hugging Face repositories: the cache when it has all that is needed, else just those files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import report
from ..errors import ModelError
from ..hub_cache import cached_folder
from .options import read_json

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARY = re.compile(r"tokenizer\.json|.*merges.*\.txt|.*\.(bpe|model)|dict\.txt")
_SMALL = re.compile(
    r"(.*config|.*vocab.*|encoder|special_tokens_map|added_tokens)\.json|.*codes|latest.*\.txt"
)
_OTHER_WEIGHTS = re.compile(
    r"(.*/)?(?!zero_|distrib_optim|optimizer|rng_)[^/]*\.(pt|pth|ckpt|nemo)"
)


def is_repository_name(text: str) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text, re.ASCII) is not None
    return shaped and not re.search(r"\.(pt|pth|ckpt|nemo|bin|bpe|json|txt|safetensors)$", text)


def shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(n, str) and re.fullmatch(r"[^/\\:\0]+", n) for n in names):
        raise ModelError(
            f"{index} does not list weight files of its own folder. Download it again."
        )
    return sorted(set(names))


def _weight_names(names: list[str], get: Callable[[str], Path]) -> list[str]:
    first = next((name for name in WEIGHT_FILES if name in names), None)
    if first is None:
        return [name for name in names if _OTHER_WEIGHTS.fullmatch(name)]
    return shard_names(get(first)) if first.endswith(".json") else [first]


def fetch(repository: str, weights: bool = True, vocabulary: bool = True) -> Path:
    """The folder of a repository, holding its weights and its vocabulary as asked."""
    folder, has_weights = cached_folder(repository), False
    if folder:
        names = [
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
        ]
        needed = _weight_names(names, folder.joinpath)
        has_weights = bool(needed) and set(needed) <= set(names)
        has_vocabulary = any(_VOCABULARY.fullmatch(name) for name in names)
        if (has_weights or not weights) and (has_vocabulary or not vocabulary):
            return folder
    try:
        return _download(repository, weights)
    except ModelError:
        raise
    except Exception as error:  # the client's errors have no common base
        if folder and has_weights and weights:
            return folder
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            cause = "the Hugging Face hub has no such public model. Check the spelling"
        else:
            detail = str(error).strip().partition("\n")[0][:200] or type(error).__name__
            cause = f"it could not be downloaded ({detail}). Check the connection and try again"
        raise ModelError(
            f"{repository} is not a file or folder here, and {cause}, or give a path."
        ) from None


def _download(repository: str, weights: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    names = [file.rfilename for file in HfApi().model_info(repository, timeout=30).siblings or []]

    def get(name: str) -> Path:
        return Path(hf_hub_download(repository, name, tqdm_class=_progress_class(name)))

    small = [n for n in names if "/" not in n and (_SMALL.fullmatch(n) or _VOCABULARY.fullmatch(n))]
    large = _weight_names(names, get) if weights else []
    if weights and not large:
        raise ModelError(f"{repository} holds no PyTorch or safetensors weights. Give another.")
    if len({name for name in large if _OTHER_WEIGHTS.fullmatch(name) and "rank_" not in name}) > 1:
        raise ModelError(f"{repository} holds several checkpoints. Download one and give its path.")
    for name in small + large:  # weights last, so that their presence means a finished download
        get(name)
    folder = cached_folder(repository)
    if folder is None:
        raise ModelError(f"{repository} holds no tokenizer. Give another.")
    return folder


def _progress_class(name: str) -> Any:
    """Sends the client's progress to the listener, from whichever thread it comes."""
    from tqdm import tqdm

    listener = report.current()
    if listener is None:
        return None

    class Relay(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)
            self.n = options.get("initial") or 0

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if listener and self.total and self.total > 4 << 20:
                listener.progress(
                    f"Downloading {name}, MiB", int(self.n) >> 20, int(self.total) >> 20
                )

    return Relay
