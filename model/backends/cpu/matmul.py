"""Tokens times a matrix of any stored type, in two ways that give the same bits.

A few tokens wait on memory, so they take dot products straight from the weights. Many wait on
arithmetic, so both sides are first packed in the order in which they will be read. 4-bit weights
always go the first way.
"""

from typing import Any

from ...networks.quantised import PAIR
from . import nibbles, tiles
from .simd import INT4, ITEM_BYTES, LANES
from .tiles import BLOCK, PANEL, multiply, pack_panel
from .vectors import activate, compiled, floats, inlined

MANY_TOKENS = 28
_WIDE = 6 if LANES == 16 else 3  # as many sums as fit in the registers
_BANDS = 6
_NIBBLE_BANDS = 3  # of those, at once
_dots1, _dots2, _dots4 = tiles.dots(1, _BANDS), tiles.dots(2, _BANDS), tiles.dots(4, _WIDE)
_nibbles1, _nibbles2, _nibbles4 = (nibbles.dots(tokens, _NIBBLE_BANDS) for tokens in (1, 2, 4))
_ROWS_OF_A_BAND = 16  # in one task
_PACKED_ROWS = 32  # likewise


def panel_floats(size: int) -> int:
    """The scratch space that `packed_product` needs."""
    return PANEL * (size + LANES)


def packed_floats(size: int) -> int:
    """The room that `pack` needs for each token, whatever the kind of weights."""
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
def nibble_product(matrix: Any, x: int, tokens: int, out: int, first: int, end: int) -> None:
    """`direct_product` for 4-bit weights. `x` has the inputs as `nibbles.prepare` left them."""
    _, weights, outputs, size = matrix
    count, band = (size + PAIR - 1) // PAIR, band_length(outputs)
    row_bytes = 32 * count + 16 * ((count + 1) // 2)
    for t in range(0, tokens, 4):
        xt, left = x + t * nibbles.prepared_bytes(size), tokens - t
        for o in range(first, end):
            bands_left = _BANDS
            while o + (bands_left - 1) * band >= outputs:
                bands_left -= 1
            w, at = weights + o * row_bytes, out + 4 * (t * outputs + o)
            while bands_left > 0:
                task = (xt, left - 1, w, bands_left - 1, count, row_bytes, at, outputs, band)
                if left == 1:
                    _nibbles1(task)
                elif left == 2:
                    _nibbles2(task)
                else:
                    _nibbles4(task)
                w, at, bands_left = (
                    w + _NIBBLE_BANDS * band * row_bytes,
                    at + 4 * _NIBBLE_BANDS * band,
                    bands_left - _NIBBLE_BANDS,
                )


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
    size, outputs, kind = op[3:6]
    return tokens >= MANY_TOKENS and kind != INT4 and size % LANES == 0 and outputs >= _PACKED_ROWS


@compiled
def pack_tasks(op: Any, tokens: int) -> Any:
    if op[5] == INT4:
        return tokens
    return (tokens + BLOCK - 1) // BLOCK if _is_packed(op, tokens) else 0


@compiled
def pack(op: Any, task: int, tokens: int) -> None:
    """Comes before `matmul`, with the same fields."""
    x, size, packed = op[1], op[3], op[10]
    if op[5] == INT4:
        nibbles.prepare(x, size, packed, task)
    else:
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
        if kind == INT4:
            nibble_product(matrix, packed, tokens, out, first, end)
        else:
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
