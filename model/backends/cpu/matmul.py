"""Multiplies tokens by a matrix of any stored type, in two ways that give the same bits.

Decoding is bound by memory, so it takes dot products straight from the weights. Prefill is bound
by arithmetic, so both sides are first packed in the order in which they will be read. 4-bit
weights have their own product, in `int4`.
"""

from typing import Any

from ...networks.quantised import PAIR
from . import int4, tiles
from .operations import Product
from .simd import INT4, ITEM_BYTES, LANES
from .tiles import BLOCK, PANEL, multiply, pack_panel
from .vectors import activate, compiled, floats, inlined

MANY_TOKENS = 28
_WIDE = 6 if LANES == 16 else 3  # as many sums as fit in the registers
_BANDS = 6
_dots1, _dots2, _dots4 = tiles.dots(1, _BANDS), tiles.dots(2, _BANDS), tiles.dots(4, _WIDE)
_ROWS_OF_A_BAND = 16  # in one task
_PACKED_ROWS = 32  # likewise


def panel_floats(size: int) -> int:
    """Returns the scratch space that `packed_product` needs."""
    return PANEL * (size + LANES)


def packed_floats(size: int) -> int:
    """Returns the room that `pack` needs for each token, whatever the kind of weights."""
    return size + PAIR


@compiled
def band_length(outputs: int) -> int:
    return (outputs + _BANDS - 1) // _BANDS


@compiled
def direct_product(matrix: Any, x: int, tokens: int, out: int, first: int, end: int) -> None:
    """out[t, o] = x[t] . weights[o], for places `first` to `end` of each band of the weights.

    The rows are cut into _BANDS bands that are read in step: memory delivers several long streams
    faster than one, and each weight is fetched once however many tokens there are.
    """
    kind, weights, outputs, size = matrix
    row_bytes, band = size * ITEM_BYTES[kind], band_length(outputs)
    for o in range(first, end):
        w, last = weights + o * row_bytes, _BANDS - 1
        while o + last * band >= outputs:
            last -= 1
        for t in range(0, tokens, 4):
            xt, left, at = x + 4 * t * size, tokens - t, out + 4 * (t * outputs + o)
            if left == 1:
                _dots1((kind, xt, 0, w, last, size, at, outputs, band))
            elif left == 2:
                _dots2((kind, xt, 1, w, last, size, at, outputs, band))
            else:
                for i in range(0, last + 1, _WIDE):
                    wi, ati = w + i * band * row_bytes, at + 4 * i * band
                    _dots4((kind, xt, left - 1, wi, last - i, size, ati, outputs, band))


@compiled
def pack_block(x: int, stride: int, tokens: int, size: int, packed: int, block: int) -> None:
    """BLOCK tokens become [lane, step, token]. Past the end, the last one is repeated."""
    steps, target = size // LANES, floats(packed, block * BLOCK * size, BLOCK * size)
    for token in range(BLOCK):
        row = floats(x, min(block * BLOCK + token, tokens - 1) * stride, size)
        for step in range(steps):
            for lane in range(LANES):
                target[(lane * steps + step) * BLOCK + token] = row[step * LANES + lane]


@compiled
def packed_product(
    matrix: Any, packed: int, tokens: int, out: int, first: int, end: int, panel: int
) -> None:
    """out[t, o] = x[t] . weights[o] for o from `first` to `end`, which are PANEL or more apart."""
    kind, weights, outputs, size = matrix
    for start in range(first, end, PANEL):
        o = min(start, end - PANEL)
        pack_panel((kind, weights + o * size * ITEM_BYTES[kind], size, panel))
        for t in range(0, tokens, BLOCK):
            at = out + 4 * (t * outputs + o)
            multiply((packed + 4 * t * size, tokens - t - 1, panel, size, at, outputs))


@compiled
def _is_packed(op: Product, tokens: int) -> Any:
    return tokens >= MANY_TOKENS and op.inputs % LANES == 0 and op.outputs >= _PACKED_ROWS


@compiled
def pack_tasks(op: Product, tokens: int) -> Any:
    if op.kind == INT4:
        return tokens
    return (tokens + BLOCK - 1) // BLOCK if _is_packed(op, tokens) else 0


@compiled
def pack(op: Product, task: int, tokens: int) -> None:
    if op.kind == INT4:
        int4.round_inputs(op, task)
    else:
        pack_block(op.x, op.inputs, tokens, op.inputs, op.packed, task)


@compiled
def matmul_tasks(op: Product, tokens: int) -> Any:
    if op.kind == INT4:
        return int4.band_length(op)
    if _is_packed(op, tokens):
        return op.outputs // _PACKED_ROWS
    return (band_length(op.outputs) + _ROWS_OF_A_BAND - 1) // _ROWS_OF_A_BAND


@inlined
def matmul(op: Product, task: int, tokens: int, scratch: int) -> None:
    matrix = (op.kind, op.weights, op.outputs, op.inputs)
    if op.kind == INT4:
        int4.multiply(op, task, tokens)
    elif _is_packed(op, tokens):
        first = task * _PACKED_ROWS
        end = op.outputs if task == matmul_tasks(op, tokens) - 1 else first + _PACKED_ROWS
        packed_product(matrix, op.packed, tokens, op.out, first, end, scratch)
    else:
        first = task * _ROWS_OF_A_BAND
        end = min(first + _ROWS_OF_A_BAND, band_length(op.outputs))
        direct_product(matrix, op.x, tokens, op.out, first, end)


@compiled
def finish(op: Product, t: int) -> None:
    y = floats(op.out, t * op.outputs, op.outputs)
    scales, biases = floats(op.scale, 0, op.outputs), floats(op.bias, 0, op.outputs)
    if op.scale:
        for i in range(op.outputs):
            y[i] *= scales[i]
    if op.bias:
        for i in range(op.outputs):
            y[i] += biases[i]
    activate(y, op.activation)
