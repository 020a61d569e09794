"""`torch.load` for old scripts, through the reader that runs no code."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mpu_compat.files.containers import open_container
from mpu_compat.files.errors import CheckpointError
from mpu_compat.files.stored import Region, StoredTensor
from mpu_compat.files.unpickle import Foreign
from mpu_compat.parallel import ONE_PROCESS


def is_shard(path: Path) -> bool:
    second_rank = Path(str(path).replace("mp_rank_00", "mp_rank_01"))
    return second_rank != path and second_rank.exists()


def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Loads a checkpoint onto the CPU.

    Optimiser state is skipped, and foreign objects stay inert.
    """
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            with (copy := Path(folder, "checkpoint")).open("wb") as file:
                shutil.copyfileobj(f, file)
            return load(copy)
    if is_shard(Path(f)):
        raise CheckpointError(ONE_PROCESS)
    value = open_container(Region.whole(Path(f))).value
    if isinstance(value, dict) and "optimizer" in value:
        value["optimizer"] = None
    try:
        return _realise(value, {})
    except RecursionError:
        raise CheckpointError(f"{f} is nested too deeply to be a checkpoint.") from None


def _realise(value: Any, made: dict[int, Any]) -> Any:
    if id(value) not in made:
        made[id(value)] = _build(value, lambda item: _realise(item, made))
    return made[id(value)]


def _build(value: Any, realise: Any) -> Any:
    match value:
        case StoredTensor():
            return value.read()
        case dict():
            return {key: realise(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(realise, value))
        case Foreign(name="argparse.Namespace", state=dict(state)):
            return argparse.Namespace(
                **{k: realise(v) for k, v in state.items() if isinstance(k, str)}
            )
        case Foreign(name="_codecs.encode", args=(str(text), "latin1")):
            return text.encode("latin-1", errors="replace")
        # numpy's random state: a flat array of plain numbers
        case Foreign(
            state=(_, (int(),), Foreign(name="numpy.dtype", args=(str(kind), *_)), _, raw)
        ):
            if kind in ("u4", "i4", "i8", "f4", "f8") and isinstance(data := realise(raw), bytes):
                return np.frombuffer(data, kind, len(data) // int(kind[1])).copy()
    return value
