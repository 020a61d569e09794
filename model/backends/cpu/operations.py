"""The operations that the CPU kernels run. A program is a table with a row of integers for each.

A row is the operation's code, then the fields of its record. A buffer is given by its address, and
holds a row of float32 for each token. An address of 0 leaves an optional part out, and a float is
given by its bits.
"""

from typing import NamedTuple

import numpy as np

from . import simd

PACK, MATMUL, FINISH, GATE, ADD, NORMALISE, ROTATE, STORE_KV, ATTEND = range(9)


class Product(NamedTuple):
    """PACK lays `x` out in `packed`, MATMUL multiplies, and FINISH does the rest."""

    x: int
    out: int
    inputs: int
    outputs: int
    kind: int  # of the weights: see `simd`
    weights: int
    scale: int
    bias: int
    activation: int
    packed: int


class Gate(NamedTuple):
    """out = activation(the first half of x) * the second half."""

    x: int
    out: int
    size: int
    activation: int


class Add(NamedTuple):
    x: int
    change: int
    size: int


class Norm(NamedTuple):
    """Normalises each of the first `vectors` of a token's row. `out` may be `x`."""

    x: int
    out: int
    stride: int
    vectors: int
    size: int
    weight: int
    bias: int
    eps: int
    centred: int


class Rope(NamedTuple):
    """Rotates the first `heads` of a token's row."""

    x: int
    stride: int
    heads: int
    size: int
    pairs: int
    interleaved: int
    cos_sin: int  # the cosines of a token's angles, then their sines


class Attention(NamedTuple):
    """STORE_KV puts the keys and values in the KV cache, and ATTEND reads it."""

    qkv: int
    out: int
    heads: int
    kv_heads: int
    size: int
    layer: int
    window: int
    stripe: int  # a window with no stripe slides
    patterns: int
    slopes: int
    scale: int
    cap: int


_RECORDS = Product, Gate, Add, Norm, Rope, Attention
ROW = 1 + max(len(record._fields) for record in _RECORDS)  # integers
product_at, gate_at, add_at, norm_at, rope_at, attention_at = map(simd.record_reader, _RECORDS)


def row_of(code: int, record: tuple[int, ...]) -> list[int]:
    return [code, *record] + [0] * (ROW - 1 - len(record))


def bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))
