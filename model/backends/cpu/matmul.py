"""Tokens times a matrix of any stored type, in two ways that give the same bits.

A few tokens wait on memory, so they take dot products straight from the weights. Many wait on
arithmetic, so both sides are first packed in the order in which they will be read.
"""

from typing import Any

from . import tiles
from .simd import ITEM_BYTES, LANES
from .tiles import BLOCK, PANEL, multiply, pack_panel
from .vectors import activate, compiled, floats, inlined

MANY_TOKENS = 28
_WIDE = 6 if LANES == 16 else 3  # as many sums as fit in the registers
_BANDS = 6
_dots1, _dots2, _dots4 = tiles.dots(1, _BANDS), tiles.dots(2, _BANDS), tiles.dots(4, _WIDE)
_ROWS_OF_A_BAND = 16  # in one task
_PACKED_ROWS = 32  # likewise


def panel_floats(size: int) -> int:
    """The scratch space that `packed_product` needs."""
    return PANEL * (size + LANES)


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
def _is_packed(op: Any, tokens: int) -> Any:
    size, outputs = op[3:5]
    return tokens >= MANY_TOKENS and size % LANES == 0 and outputs >= _PACKED_ROWS


@compiled
def pack_tasks(op: Any, tokens: int) -> Any:
    return (tokens + BLOCK - 1) // BLOCK if _is_packed(op, tokens) else 0


@compiled
def pack(op: Any, task: int, tokens: int) -> None:
    """Comes before `matmul`, with the same fields."""
    x, size, packed = op[1], op[3], op[10]
    pack_block(x, size, tokens, size, packed, task)


@compiled
def matmul_tasks(op: Any, tokens: int) -> Any:
    if _is_packed(op, tokens):
        return op[4] // _PACKED_ROWS
    return (band_length(op[4]) + _ROWS_OF_A_BAND - 1) // _ROWS_OF_A_BAND


@inlined
def matmul(op: Any, task: int, tokens: int, scratch: int) -> None:
    x, out, size, outputs, kind, weights, _, _, _, packed = op[1:11]
    matrix = (kind, weights, outputs, size)
    if _is_packed(op, tokens):
        first = task * _PACKED_ROWS
        end = outputs if task == matmul_tasks(op, tokens) - 1 else first + _PACKED_ROWS
        packed_product(matrix, packed, tokens, out, first, end, scratch)
    else:
        first = task * _ROWS_OF_A_BAND
        end = min(first + _ROWS_OF_A_BAND, band_length(outputs))
        direct_product(matrix, x, tokens, out, first, end)


@compiled
def finish(op: Any, t: int) -> None:
    """Comes after `matmul`, with the same fields."""
    _, out, _, outputs, _, _, scale, bias, activation = op[1:10]
    y, scales, biases = (
        floats(out, t * outputs, outputs),
        floats(scale, 0, outputs),
        floats(bias, 0, outputs),
    )
    if scale:
        for i in range(outputs):
            y[i] *= scales[i]
    if bias:
        for i in range(outputs):
            y[i] += biases[i]
    activate(y, activation)
