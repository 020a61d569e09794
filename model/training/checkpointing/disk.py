"""Checks before a run begins that its saves will fit on the disk."""

import math
import shutil
from pathlib import Path

from mpu_compat.messages import Message

from ...errors import ModelError
from ..learners.learner import Learner
from ..learners.origin import Origin
from ..options import Method, Options
from ..planning.memory import trained_weights
from . import lora_base

_FLOAT = 4  # bytes


def _needed_bytes(origin: Origin, learner: Learner, method: Method, options: Options) -> int:
    """Counts the kept checkpoints, the best, a new one, the result and any copy of the base."""
    checkpoint = origin.checkpoint
    trained = _FLOAT * trained_weights(checkpoint, method, options)
    model = trained if learner.writes_adapter else _FLOAT * checkpoint.parameters
    need = model + (options.keep_checkpoints + 2) * (model + 3 * trained)
    if lora_base.needs_a_copy(origin, learner, options.model_copy(update={"method": method})):
        need += sum(math.prod(w.shape) * w.dtype.itemsize for w in checkpoint.weights.values())
    return need


def check_disk(
    folder: Path, origin: Origin, learner: Learner, method: Method, options: Options
) -> None:
    need = _needed_bytes(origin, learner, method, options)
    if (free := shutil.disk_usage(folder).free) < need:
        raise ModelError(
            Message(
                "The run's saves need about {:.1f} GiB, and the disk of {} has {:.1f} GiB "
                "free. Make room, or give another --output, fewer --keep-checkpoints or "
                "--method lora.",
                need / 2**30,
                folder,
                free / 2**30,
            )
        )
