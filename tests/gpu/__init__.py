"""The GPU's tests. Those marked `gpu` run on a real one or with --simulated-gpu."""

import pytest
import torch

CUDA = torch.device("cuda", 0)


def cases(every_case, in_ci):
    """Those that are not among `in_ci` are marked `exhaustive`."""
    assert set(in_ci) <= set(every_case)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in in_ci else [pytest.mark.exhaustive],
        )
        for case in every_case
    ]


def computes_in(arithmetic):
    """Skips the test on a GPU that never uses this type."""
    if arithmetic == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU never computes in bfloat16")
    return arithmetic
