"""Where the Hugging Face cache keeps a repository. Usable before torch is imported."""

from pathlib import Path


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


def _commit(ref: Path) -> str | None:
    try:
        return ref.read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        return None
