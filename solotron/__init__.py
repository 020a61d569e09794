"""Text in, text out: the `model` package, under a name that other projects do not use.

    import solotron
    m = solotron.load("openai-community/gpt2")

The name `model` is never imported or taken, so it stays free for someone's own `model.py`.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from model import ModelError, Settings, finetune, load

__all__ = ["ModelError", "Settings", "finetune", "load"]

_spec = spec_from_file_location(__name__, Path(__file__).parents[1] / "model" / "__init__.py")
assert _spec and _spec.loader
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
