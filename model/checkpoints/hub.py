"""Fetches Hugging Face models: from the hub cache if possible, else only the files needed."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError, cause_of
from ..files.hub_cache import cached_folder, repository_folder, unnamed_snapshots
from ..files.whole_files import save_json
from . import parts
from .choosing import ADAPTER_FILES, WEIGHT_FILES, NoWeights, SeveralCheckpoints, main_file_at
from .gguf_files import has_gguf_ending
from .options import read_json
from .trees import Listing

LISTING_FORMAT = 1
_NAME = r"\w[\w.-]*"
_SPELLING = re.compile(
    rf"(?P<id>{_NAME}(?:/{_NAME})?)(?P<path>(?:/[^@/\\:]+)*)"
    rf"(?:@(?P<revision>refs/pr/\d+|{_NAME})(?P<later_path>(?:/[^@/\\:]+)*))?/?",
    re.ASCII,
)
_FILE_ENDING = re.compile(r"\.(pt|pth|ckpt|nemo|bin|bpe|json|txt|safetensors|zip|pkl|index)$")


@dataclass(frozen=True)
class Reference:
    repository: str
    revision: str | None = None
    path: str = ""  # a file or folder in it


@dataclass(frozen=True)
class _Wanted:
    weights: bool
    vocabulary: bool
    adapters: bool


def parse(text: str) -> Reference | None:
    """Parses `owner/name`, with an optional path and `@revision`, or a model's or file's URL."""
    return _from_address(text) if "://" in text else parse_id(text)


def parse_id(text: str) -> Reference | None:
    """Parses a hub id but never a URL, so it is safe for names that a checkpoint supplies."""
    found = _SPELLING.fullmatch(text)
    if not found or _FILE_ENDING.search(found["id"]):
        return None
    path = (found["path"] + (found["later_path"] or "")).strip("/")
    if ".." in path.split("/") or (path and os.path.isdir(text.partition("/")[0])):
        return None  # probably a mistyped local path
    return Reference(found["id"], found["revision"], path)


def _from_address(text: str) -> Reference:
    from huggingface_hub import constants, parse_hf_uri

    with suppress(ValueError):
        found = parse_hf_uri(text, constants.ENDPOINT)
        if found.type == "model" and ".." not in (found.revision or ""):
            return Reference(found.id, found.revision, found.path_in_repo)
    raise ModelError(
        Message(
            "{} is not the address of a model on the Hugging Face hub. Download the model, "
            "and give its path.",
            text,
        )
    )


def fetch(
    name: Reference | str, weights: bool = True, vocabulary: bool = True, adapters: bool = True
) -> Path:
    """Returns the local path of a hub model's checkpoint or, without `weights`, its tokenizer."""
    reference = Reference(name) if isinstance(name, str) else name
    wanted = _Wanted(weights, vocabulary, adapters)
    folder = cached_folder(reference.repository, reference.revision)
    if folder and (found := _from_cache(reference, folder, wanted, sure=True)):
        return found
    try:
        return _download(reference, wanted)
    except ModelError:
        raise
    except Exception as error:  # the client's errors have no common base
        others = [] if reference.revision else unnamed_snapshots(reference.repository)
        for snapshot in [folder] if folder else others:
            if found := _from_cache(reference, snapshot, wanted, sure=False):
                if not folder:
                    report.notice(
                        Message("The hub gave no answer; using cached commit {}.", snapshot.name)
                    )
                return found
        raise ModelError(_explained(reference, error)) from None


def _explained(reference: Reference, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    name = reference.repository
    if isinstance(error, GatedRepoError):
        return Message(
            "{} is gated. Accept its licence on its Hugging Face page, and put an access "
            "token of that account in the environment variable HF_TOKEN.",
            name,
        )
    if isinstance(error, RevisionNotFoundError):
        return Message(
            "{} has no revision {}. Its page lists branches and tags.", name, reference.revision
        )
    spelled = PurePosixPath(name, reference.path)
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return Message(
            "{} is not a file or folder here, and the Hugging Face hub has no such public model. "
            "Check the spelling, set HF_TOKEN if it is private, or give a path.",
            spelled,
        )
    return Message(
        "{} is not a file or folder here, and it could not be downloaded ({}). "
        "Check the connection and try again, or give a path.",
        spelled,
        cause_of(error)[:200],
    )


def _plan(reference: Reference, listing: Listing, wanted: _Wanted) -> tuple[str, list[str]]:
    """Returns the path to open and all the files that it needs, with the weights last."""
    start, named = listing.place(reference.path), reference.path in listing.names
    if not wanted.weights:
        small = parts.small_files(listing, start.parent if named else start)
        return reference.path, small + [reference.path] * named
    try:
        main = main_file_at(listing, reference.path, wanted.adapters)
    except NoWeights:
        raise ModelError(
            Message("{} contains no weights that Solotron reads. Give another.", start)
        ) from None
    except SeveralCheckpoints as error:
        if wanted.vocabulary and not _has_vocabulary(listing.names):
            error.args = (
                Message("{}\nIt has no tokenizer, so add --tokenizer{}.", error, _tip(reference)),
            )
        raise
    if has_gguf_ending(main.name):  # it holds its own config and tokenizer
        return listing.name_of(main), parts.weight_files(listing, main)
    standard = main != start and main.name in (*WEIGHT_FILES, *ADAPTER_FILES)
    needed = parts.small_files(listing, main.parent) + parts.weight_files(listing, main)
    return listing.name_of(main.parent if standard else main), needed


def _tip(reference: Reference) -> str:
    if "rwkv" not in reference.repository.lower():
        return ""
    return Message(
        ": EleutherAI/gpt-neox-20b for Pile and Raven, rwkv_vocab_v20230424.txt for World"
    )


def _has_vocabulary(names: list[str]) -> bool:
    return any(parts.VOCABULARY.fullmatch(name.rpartition("/")[2]) for name in names)


def _from_cache(reference: Reference, folder: Path, wanted: _Wanted, sure: bool) -> Path | None:
    """Returns the path in a cached snapshot, or None if a needed file is missing.

    With `sure`, the snapshot must also be known or appear to be complete, so that the hub need not
    be asked.
    """
    present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    listed = _saved_listing(reference, folder) if sure else None
    try:
        with report.held_back() as notices:
            listing = Listing(reference.repository, listed or present, folder.joinpath)
            target, needed = _plan(reference, listing, wanted)
    except (ModelError, OSError):
        return None
    if not set(needed) <= set(present) or not (wanted.weights or _has_vocabulary(needed)):
        return None
    if sure and not listed and not _looks_whole(folder / target, wanted):
        return None
    for notice in notices:
        report.notice(notice)
    return folder / target


def _looks_whole(folder: Path, wanted: _Wanted) -> bool:
    """Guesses whether a snapshot is complete. Other programs download only the files they use."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    described = "config.json" in names or "adapter_config.json" in names
    tokenized = "tokenizer_config.json" in names and _has_vocabulary(names)
    return (described or not wanted.weights) and (tokenized or not wanted.vocabulary)


def _listing_file(reference: Reference, snapshot: Path) -> Path:
    return repository_folder(reference.repository) / "solotron" / f"{snapshot.name}.json"


def _saved_listing(reference: Reference, snapshot: Path) -> list[str] | None:
    with suppress(ModelError, OSError, KeyError, TypeError):
        saved = read_json(_listing_file(reference, snapshot))
        if saved["format"] == LISTING_FORMAT:
            return [str(name) for name in saved["files"]]
    return None


def _download(reference: Reference, wanted: _Wanted) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    repository, revision = reference.repository, reference.revision
    about = HfApi().model_info(repository, revision=revision, timeout=30)
    names = [file.rfilename for file in about.siblings or []]

    def get(name: str) -> Path:
        bar = _progress_class(name)
        return Path(hf_hub_download(repository, name, revision=revision, tqdm_class=bar))

    files = Listing(repository, names, get)
    target, needed = _plan(reference, files, wanted)
    if not needed:
        raise ModelError(Message("{} contains no tokenizer. Give another.", repository))
    if wanted.weights and not has_gguf_ending(target):
        for name in parts.for_other_tools(files, files.place(needed[-1]).parent):
            with suppress(OSError):  # a mirror may serve only what loading needs
                get(name)
    snapshots = [get(name).parents[name.count("/")] for name in needed]
    with suppress(OSError):  # a commit's files never change, so the hub need not be asked again
        listing = {"format": LISTING_FORMAT, "files": names}
        save_json(_listing_file(reference, snapshots[-1]), listing, indent=None)
    return snapshots[-1] / target


def _progress_class(name: str) -> Any:
    """Sends the client's progress to the listener, from whichever thread it comes."""
    from tqdm import tqdm

    listener = report.current()
    if listener is None:
        return None

    class Relay(tqdm):  # type: ignore[type-arg]
        """Xet reports bytes received and bytes written separately. The bar shows the larger."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)
            self.n, self._received, self._shown = options.get("initial") or 0, 0, -1

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            total = int(self.total or 0) >> 20
            done = min(int(max(self.n, self._received)) >> 20, total)
            if listener and total > 4 and done > self._shown:
                self._shown = done
                listener.progress(Message("Downloading {}, MiB", name), done, total)

        def update_transfer(self, n: int) -> None:
            self._received += n
            self.update(0)

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            """Ignores the transfer speed, since the listener computes its own."""

    return Relay
