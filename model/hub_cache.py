"""Where the Hugging Face cache keeps a repository. Usable before torch is imported."""

from pathlib import Path


def cached_folder(repository: str) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / "--".join(["models", *repository.split("/")])
    try:
        folder = root / "snapshots" / (root / "refs/main").read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        return None
    return folder if folder.is_dir() else None
