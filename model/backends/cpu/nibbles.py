"""Dot products with 4-bit weights, whose layout `Int4Linear` describes. `b` is an LLVM IR builder.

Turning each level into a float takes more instructions than 8 bits do, and is slower although it
reads less. So the levels stay integers, and each group's inputs are rounded to 16 bits to meet
them. That moves a product by 2 parts in 100,000; the 4 bits themselves move it by 8 in 100.
"""

from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray
from numba.core import cgutils

from ...networks.quantised import GROUP, PAIR
from . import simd, tiles
from .simd import F32, FLOAT32, I32, I64
from .vectors import compiled, f32, floats

_LANES = 8  # sums: four for each group of a pair
_FLOATS = ir.VectorType(F32, _LANES)
_INPUT_BYTES = 2 * PAIR + 2 * 4 * _LANES  # for each pair: see `prepare`
_LARGEST = 32767
_LEAST_BITS = np.float32(1e-30).view(np.int32)


@compiled
def prepared_bytes(size: int) -> int:
    """For one token."""
    return (size + PAIR - 1) // PAIR * _INPUT_BYTES


@compiled
def prepare(x: int, size: int, prepared: int, token: int) -> None:
    """For each pair of groups: the rounded inputs, in the order in which their levels come out of
    16-bit words; then, for each lane, what an input of 1 stands for, and its share of their sum."""
    start = prepared + token * prepared_bytes(size)
    for group in range((size + PAIR - 1) // PAIR * 2):
        at, half = start + group // 2 * _INPUT_BYTES, group % 2
        given = floats(x, token * size + group * GROUP, max(0, min(GROUP, size - group * GROUP)))
        bits = np.int32(0)  # compared as integers, a NaN is the largest, and so is passed on
        for value in given:
            bits = max(bits, np.int32(f32(value).view(np.int32) & 0x7FFFFFFF))
        largest = simd.float_from_bits(max(bits, _LEAST_BITS))
        rounded, factor = carray(simd.short_pointer(at + 16 * half), PAIR), f32(_LARGEST) / largest
        total: Any = 0
        for i in range(GROUP):
            whole = np.int32(np.rint(given[i] * factor)) if i < len(given) else np.int32(0)
            rounded[i % 4 * 16 + i // 4] = whole
            total += whole
        lanes, unit = floats(at + 2 * PAIR, 4 * half, 12), largest / f32(_LARGEST)
        for lane in range(4):
            lanes[lane], lanes[_LANES + lane] = unit, unit * f32(total) / f32(4)


def _read(b: Any, row: Any, offset: Any, bits: int, count: int) -> Any:
    vector = ir.VectorType(ir.IntType(bits), count)
    return b.load(simd.pointer(b, b.add(row, offset), vector), align=1)


def _pair_sums(b: Any, left: Any, right: Any) -> Any:
    """Sixteen 16-bit products, added two by two."""
    if simd.X86:
        return simd.call(b, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, _LANES), left, right)
    products = b.mul(*(b.sext(words, ir.VectorType(I32, 16)) for words in (left, right)))
    return b.add(*(simd.shuffle(b, products, products, [*range(i, 16, 2)]) for i in range(2)))


def _line(b: Any, row: Any, offset: Any) -> list[Any]:
    """Each lane's step, and its lowest value."""
    both = _read(b, row, offset, 64, 1)
    halves = b.bitcast(simd.shuffle(b, both, both, [0] * 4), ir.VectorType(ir.IntType(16), 16))
    # A bfloat16 goes over a zero. Each group takes its line from its own half of the vector.
    picks = ([at for i in range(_LANES) for at in (16, i // 4 * 10 + part)] for part in range(2))
    return [b.bitcast(simd.shuffle(b, halves, halves.type(None), p), _FLOATS) for p in picks]


def _emit_dots(tokens: int, outputs: int, b: Any, *arguments: Any) -> None:
    prepared, last_token, weights, last_output, count, row_bytes, out, out_stride, spacing = (
        arguments
    )
    ts = simd.clamped(b, tokens, last_token)
    os = [b.mul(o, spacing) for o in simd.clamped(b, outputs, last_output)]
    xs = [b.add(prepared, b.mul(b.mul(t, count), I64(_INPUT_BYTES))) for t in ts]
    ws = [b.add(weights, b.mul(o, row_bytes)) for o in os]
    pairs = list(product(range(tokens), range(outputs)))
    totals = {pair: cgutils.alloca_once_value(b, simd.zeros(_LANES)) for pair in pairs}

    with cgutils.for_range(b, count) as loop:
        inputs = [b.add(x, b.mul(loop.index, I64(_INPUT_BYTES))) for x in xs]
        for o, row in enumerate(ws):
            tiles.prefetch_ahead(b, row, b.mul(loop.index, I64(40)))
            words = _read(b, row, b.mul(loop.index, I64(32)), 16, 16)
            shifted = (b.lshr(words, words.type([4 * i] * 16)) for i in range(4))
            levels = [b.and_(each, words.type([15] * 16)) for each in shifted]
            step, lowest = _line(b, row, b.add(b.mul(count, I64(32)), b.mul(loop.index, I64(8))))
            for t, x in enumerate(inputs):
                sums = (
                    _pair_sums(b, levels[i], _read(b, x, I64(32 * i), 16, 16)) for i in range(4)
                )
                dots = b.sitofp(reduce(b.add, sums), _FLOATS)
                unit, total = (simd.load(b, x, I64(32 + i), FLOAT32, _LANES) for i in (0, _LANES))
                simd.add_product(b, totals[t, o], total, lowest)
                simd.add_product(b, totals[t, o], dots, b.fmul(step, unit))

    for t, o in pairs:
        at = b.add(b.mul(ts[t], out_stride), os[o])
        simd.store(b, tiles.fold(b, b.load(totals[t, o])), out, at)


def dots(tokens: int, outputs: int) -> Any:
    """As `tiles.dots`, but takes (prepared inputs, last token, weights, last output, pairs in a
    row, bytes in a row, out, out stride, rows between outputs)."""
    return simd.procedure(partial(_emit_dots, tokens, outputs), 9)
