"""Text in, text out.

    import model
    m = model.load("openai-community/gpt2")
    print(m.generate("Once upon a time", max_new_tokens=40)[0].text)

Importing this package imports nothing heavy, so that `--help` works even where torch does not.
"""

import os
from typing import TYPE_CHECKING, Any

from .names import share_with_other_name

share_with_other_name(__name__, __file__)

from .errors import ModelError  # noqa: E402

if TYPE_CHECKING:
    from .engine import Model
    from .settings import Settings

__all__ = ["ModelError", "Settings", "load"]


def load(
    source: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None = None,
    num_attention_heads: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    base: str | os.PathLike[str] | None = None,
) -> "Model":
    """Open a checkpoint file, a folder or a Hugging Face hub id. `base` is an adapter's."""
    from .loading.assemble import prepare

    return prepare(source, tokenizer, num_attention_heads, device, precision, base)()


def __getattr__(name: str) -> Any:
    if name == "Settings":
        from .settings import Settings

        return Settings
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
