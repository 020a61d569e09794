"""Whether torch can really compute on a GPU."""

import warnings

import torch

from mpu_compat.messages import Message


def gpu_failure(device: torch.device) -> str | None:
    """Returns why torch cannot compute on `device`, or None if it can.

    `is_available()` is not enough, since it is true even for a build that lacks this GPU's kernels.
    """
    if torch.version.cuda is None:
        return Message("this torch is a CPU build")
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(8, 8, device=device)
            if (ones @ ones).sum().item() != 512:
                return Message("a test calculation gave a wrong result")
    except Exception as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None
