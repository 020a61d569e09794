"""Text in, text out.

    import model
    m = model.load("openai-community/gpt2")
    print(m.generate("Once upon a time", max_new_tokens=40)[0].text)

Importing this package imports nothing heavy, so that `--help` works even where torch does not.
"""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .names import share_with_other_name

share_with_other_name(__name__, __file__)

from .errors import ModelError  # noqa: E402

if TYPE_CHECKING:
    from .engine import Model
    from .settings import Settings
    from .training.loop import Outcome

_Name = str | os.PathLike[str]
_Callback = Callable[[dict[str, Any]], object] | None

__all__ = ["ModelError", "Settings", "finetune", "load"]


def load(
    source: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None = None,
    num_attention_heads: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    base: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    adapter_strength: float = 1,
) -> "Model":
    """Loads a checkpoint file, a folder or a Hugging Face hub id. `base` is an adapter's base.

    `backend` is "kernels" for Solotron's own kernels or an error, "torch" for torch's operations,
    and "auto" for the kernels wherever they work. `adapter_strength` scales a LoRA: 0 is its base.
    """
    from .loading.assemble import prepare

    return prepare(
        source, tokenizer, num_attention_heads, device, precision, base, backend, adapter_strength
    )()


def finetune(
    model: _Name | None = None,
    data: _Name | Sequence[_Name] | None = None,
    output: _Name = "",
    *,
    resume: bool = False,
    overwrite: bool = False,
    on_log: _Callback = None,
    on_evaluate: _Callback = None,
    on_sample: _Callback = None,
    on_save: _Callback = None,
    should_stop: Callable[[], bool] | None = None,
    **options: Any,
) -> "Outcome":
    """Train on the files or folders of `data`, and leave the best model in `output`.

    `options` are the command's flags, with underscores. A callback gets its event of `log.jsonl`.
    Once `should_stop` returns true, the run saves and ends.
    """
    from .training import run
    from .training.options import parse_options

    callbacks = {"train": on_log, "eval": on_evaluate, "sample": on_sample, "save": on_save}

    def tell(event: dict[str, Any]) -> None:
        if callback := callbacks.get(event["event"]):
            callback(event)

    parsed = parse_options({"model": model, "data": data, **options})
    return run.finetune(parsed, output, resume, overwrite, tell, should_stop or (lambda: False))


def __getattr__(name: str) -> Any:
    if name == "Settings":
        from .settings import Settings

        return Settings
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
