"""Which of the three packages called apex is installed, found without importing it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

ApexKind = Literal["absent", "unrelated", "python-only", "compiled"]


def apex_kind() -> ApexKind:
    try:
        spec = find_spec("apex")  # a dotted name would import the parent
        if spec is None:
            return "absent"
        folders = spec.submodule_search_locations or []
        if not any((Path(folder) / "normalization").is_dir() for folder in folders):
            return "unrelated"
        return "compiled" if find_spec("fused_layer_norm_cuda") else "python-only"
    except (ImportError, ValueError):  # something else sits in sys.modules under that name
        return "absent"
