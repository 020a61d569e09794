"""Finds the GGUF file of `ollama:NAME` in the user's Ollama store, which is only ever read."""

import os
import re
from pathlib import Path

from mpu_compat.messages import Message

from .. import report
from ..errors import ModelError, some
from .gguf_files import adapter_refusal
from .options import as_options, read_json, text_of

PREFIX = "ollama:"
_LAYER = "application/vnd.ollama.image."
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")  # Linux


def _stores() -> list[Path]:
    if given := os.getenv("OLLAMA_MODELS", "").strip("\"' "):
        return [Path(given)]
    return [Path.home() / ".ollama" / "models", *map(Path, _SERVICE_STORES)]


def _manifests() -> dict[str, Path]:
    """Returns each manifest by the name that `ollama list` shows for it, in lower case."""
    found: dict[str, Path] = {}
    for store in filter(os.path.isdir, _stores()):
        for path in sorted(store.glob("manifests/*/*/*/*")):
            host, owner, model, tag = path.parts[-4:]
            place = [owner] * (owner != "library") if "ollama" in host else [host, owner]
            found.setdefault(f"{'/'.join([*place, model])}:{tag}".lower(), path)
    return found


def find(text: str) -> Path:
    """`text` is `ollama:` and a name such as `qwen2.5:0.5b`. The tag is `latest` if left out."""
    name, manifests = text.removeprefix(PREFIX).strip().lower(), _manifests()
    if not manifests:
        raise ModelError(
            Message(
                "There are no Ollama models in {}. If Ollama keeps them elsewhere, put that folder "
                "in the environment variable OLLAMA_MODELS.",
                _stores()[0],
            )
        )
    if not (manifest := manifests.get(name) or manifests.get(f"{name}:latest")):
        raise ModelError(
            Message(
                "Ollama has no model {}. Give one that it has ({}), or pull it with Ollama first.",
                name,
                some(manifests, 20),
            )
        )
    listed = read_json(manifest).get("layers")
    layers = map(as_options, listed if isinstance(listed, list) else [])
    digests = {
        text_of(one, "mediaType").removeprefix(_LAYER): text_of(one, "digest") for one in layers
    }
    if "adapter" in digests:
        raise adapter_refusal()
    digest = digests.get("model", "")
    blob = manifest.parents[4] / "blobs" / digest.replace(":", "-")
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest) or not blob.is_file():
        raise ModelError(
            Message("Ollama holds no GGUF file for {} on this computer. Pull it again.", name)
        )
    if "system" in digests:
        report.notice(Message("The system message that Ollama adds to {} is not used here.", name))
    return blob
