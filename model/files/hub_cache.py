"""Where the Hugging Face cache keeps a repository. Usable before torch is imported."""

import re
from pathlib import Path, PurePath

from mpu_compat.messages import Message

_IN_SNAPSHOT = re.compile(r".*[\\/]models--([^\\/]+)[\\/]snapshots[\\/][0-9a-f]{40}(?=$|[\\/])(.*)")


def repository_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / "--".join(["models", *repository.split("/")])


def cached_folder(repository: str, revision: str | None = None) -> Path | None:
    """Returns the cached snapshot of a branch, tag or commit, or None if it is not cached."""
    root = repository_folder(repository)
    commit = _commit(root / "refs" / (revision or "main")) or revision
    return (
        root / "snapshots" / commit if commit and (root / "snapshots" / commit).is_dir() else None
    )


def unnamed_snapshots(repository: str) -> list[Path]:
    """Returns the cached snapshots that no branch or tag points to, newest first."""
    root = repository_folder(repository)
    named = {_commit(ref) for ref in root.glob("refs/**/*")}
    found = (path for path in root.glob("snapshots/*") if path.name not in named)
    return sorted(found, key=lambda path: path.stat().st_mtime, reverse=True)


def by_id(path: str | PurePath) -> str:
    """Names a path in the cache by its hub id, as in `owner/name/tokenizer.json`."""
    if found := _IN_SNAPSHOT.fullmatch(str(path)):
        return found[1].replace("--", "/", 1) + found[2].replace("\\", "/")
    return str(path)


def with_ids(text: str) -> str:
    """Returns a message in which every path in the cache is named by its hub id."""
    if type(text) is not Message or "models--" not in text or not text.arguments:
        return text
    return Message(text.template, *map(_argument_by_id, text.arguments))


def _argument_by_id(argument: object) -> object:
    if isinstance(argument, Message):
        return with_ids(argument)
    return by_id(argument) if isinstance(argument, str | PurePath) else argument


def _commit(ref: Path) -> str | None:
    try:
        return ref.read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        return None
