"""Checks the CUDA kernels against plain torch at load, on this GPU and with this model.

The whole network is compared on a few hundred tokens, within what 16-bit rounding allows. Each
kernel is also compared alone, on synthetic inputs. That is far stricter, and it reaches the late
positions that would take too long to prefill at every load.
"""

import torch

from ..backend import Fused
from .attention import check_attention
from .comparing import Mismatch, Noise
from .layers import check_embedding, check_logit_cap, check_products
from .network import check_network
from .sampler import check_sampler

__all__ = ["Mismatch", "check"]


@torch.inference_mode()
def check(backend: Fused) -> None:
    """Raises `Mismatch` if the kernels' results differ from torch's."""
    try:
        with backend.gpu.active():
            noise = Noise(backend.gpu.device)
            check_embedding(backend)
            check_products(backend, noise)
            check_logit_cap(backend, noise)
            check_attention(backend, noise)
            check_network(backend)
            check_sampler(backend)
    finally:
        backend.reset()
