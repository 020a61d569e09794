"""Checks the embedding, the logit cap, and a matrix of each kind in its tuned launch shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....networks.formats import soft_capped
from ....networks.gpt import ACTIVATIONS
from .. import kernels
from ..backend import ROW_COUNTS, Fused
from ..products import Matrix, Norm
from ..sampler import NOWHERE
from .comparing import EXACT, ROUNDED, Noise, compare, size_of

_PREFILL_ROWS = ROW_COUNTS[-1] + 1


def check_embedding(backend: Fused) -> None:
    network, config = backend.network, backend.network.config
    ends = [
        (0, config.vocab - 1),
        (backend.context // 2, 0),
        (backend.context - 1, config.vocab // 2),
    ]
    places = torch.tensor([(*NOWHERE[:2], *end) for end in ends]).to(network.device)
    x, cos_sin = backend.kernels.embedded(places)
    exact = network.look_up(places[:, 3], places[:, 2], torch.float32)
    if config.embedding_norm:
        exact = network.embedding_layernorm(exact)
    compare("their embedding", x, exact, EXACT)
    for rotary, frequencies in network.rope_frequencies().items():
        angles = places[:, 2:3].float() * frequencies
        exact = torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.gain
        compare("their RoPE", cos_sin[rotary], exact, EXACT)


def check_logit_cap(backend: Fused, noise: Noise) -> None:
    if cap := backend.network.head.cap:
        logits = noise(3, backend.network.config.vocab) * cap
        compare(
            "their cap",
            backend.kernels.capped(logits.clone(), cap),
            soft_capped(logits, cap),
            EXACT,
        )


def check_products(backend: Fused, noise: Noise) -> None:
    for matrix in {matrix.kind: matrix for matrix in backend.kernels.matrices}.values():
        x = noise(_PREFILL_ROWS, matrix.inputs * (1 + matrix.gated)) + 0.5  # a non-zero mean
        inputs = _normed(torch.mul(*x.chunk(2, dim=1)) if matrix.gated else x, matrix.norm)
        # A direct launch reads float32 inputs, and cuBLAS gets them rounded.
        linear = matrix.layer(torch.cat([inputs, inputs.to(backend.arithmetic).float()]))
        exact = _activated(linear, matrix)
        size = size_of(linear) + size_of(exact)
        residual, offsets = (
            noise(_PREFILL_ROWS, matrix.outputs) * size,
            noise(_PREFILL_ROWS) * size.min(),
        )
        added = residual + offsets[:, None]
        for rows in (*ROW_COUNTS, _PREFILL_ROWS):
            rounds = matrix.shapes.get(rows) is None and backend.arithmetic != torch.float32
            ours = backend.kernels.products(matrix, x[:rows], residual[:rows], offsets[:rows])
            wanted = exact.chunk(2)[rounds][:rows] + added[:rows]
            compare("their matrix product", ours, wanted, ROUNDED if rounds else EXACT, size)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    kind = kernels.NORMS[norm.kind]
    if kind == "layer":
        return F.layer_norm(x, x.shape[1:], norm.gain, norm.shift, norm.eps)
    return F.rms_norm(x, x.shape[1:], norm.gain, norm.eps) if kind == "rms" else x


def _activated(y: Tensor, matrix: Matrix) -> Tensor:
    number, count = matrix.activation
    if (name := kernels.ACTIVATIONS[number]) is None:
        return y
    return torch.cat([ACTIVATIONS[name](y[:, :count]), y[:, count:]], dim=1)
