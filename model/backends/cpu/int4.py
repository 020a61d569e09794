"""Matrix products with 4-bit weights, in integers. `b` is an LLVM IR builder.

Each group of a token's inputs is rounded to 16 bits, which moves a product by 2 parts in 100,000;
the 4 bits themselves move it by 8 in 100. A group's integer dot product is exact. The groups are
then added in order in float32, so a token's result is the same in every tile.

The rows are interleaved in tiles of LANES, so that a vector's lanes are outputs. LLVM fuses each
multiplication and addition into one VNNI instruction where the processor has it.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from mpu_compat.files.stored import zero_pages

from ...networks.quantised import GROUP, PAIR, Int4Linear, QuantisedLinear
from . import simd, tiles
from .operations import Product
from .simd import F32, I16, I32, I64, LANES
from .vectors import compiled

_WORDS = GROUP // 8  # of 32 bits, for a group's levels. One more holds its scale and minimum.
_GROUP_BYTES = 4 * (_WORDS + 1) * LANES  # of a tile
_INPUT_BYTES = 2 * GROUP + 8  # a group's rounded inputs, their scale and their sum
_LARGEST = 32767
_LEAST_BITS = int(np.float32(1e-30).view(np.int32))
_BANDS = 2  # tiles that are multiplied at once
_AHEAD_BYTES = 4096  # two streams must be prefetched further ahead than the six of `matmul`
_MOST_TOKENS = 8 if LANES == 16 else 4  # at once: their sums fill the registers


class TiledInt4(Int4Linear):
    """An `Int4Linear` whose weight is 32-bit words [tiles, groups, words, LANES rows]."""

    def __init__(self, layer: Int4Linear) -> None:
        QuantisedLinear.__init__(
            self, torch.Size((layer.output_size, layer.input_size)), layer.bias
        )
        self.groups = layer.groups
        parts = (part.flatten(1).view(torch.int32) for part in layer.parts(slice(None)))
        words = torch.cat([part.unflatten(1, (self.groups, -1)) for part in parts], dim=2)
        if spare := -len(words) % LANES:
            words = F.pad(words, (0, 0, 0, 0, 0, spare))
        tiled = words.unflatten(0, (-1, LANES)).permute(0, 2, 3, 1)
        weight = zero_pages(tuple(tiled.shape), torch.int32, huge=True).copy_(tiled)
        self.register_buffer("weight", weight)

    def parts(self, rows: slice) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(self.output_size)[rows]
        words = self.weight[numbers // LANES, :, :, numbers % LANES].contiguous()
        levels, scales = (part.contiguous() for part in words.split(_WORDS, dim=2))
        return levels.flatten(1).view(torch.uint8), scales.view(torch.bfloat16)


def _emit_round_group(b: Any, x: Any, count: Any, target: Any) -> None:
    """Rounds up to GROUP inputs, and stores them in the order in which `_levels` gives theirs."""
    floats, integers = ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)
    values = simd.load_first(b, x, count, GROUP)
    # Compared as integers, a NaN is the largest, and so it is passed on.
    magnitudes = b.and_(b.bitcast(values, integers), integers([0x7FFFFFFF] * GROUP))
    bits = simd.call(b, f"llvm.vector.reduce.smax.v{GROUP}i32", I32, magnitudes)
    largest = b.bitcast(simd.call(b, "llvm.smax.i32", I32, bits, I32(_LEAST_BITS)), F32)
    scaled = b.fmul(values, simd.splat(b, b.fdiv(F32(_LARGEST), largest), GROUP))
    finite = b.select(b.fcmp_ordered("ord", scaled, scaled), scaled, simd.zeros(GROUP))
    rounded = b.fptosi(simd.call(b, f"llvm.rint.v{GROUP}f32", floats, finite), integers)

    order = [8 * word + 4 * half + i for word in range(_WORDS) for i in range(4) for half in (0, 1)]
    shorts = b.trunc(rounded, ir.VectorType(I16, GROUP))
    simd.store(b, simd.shuffle(b, shorts, shorts, order), target, I64(0))
    scale = b.fdiv(largest, F32(_LARGEST))
    total = b.sitofp(simd.call(b, f"llvm.vector.reduce.add.v{GROUP}i32", I32, rounded), F32)
    simd.store(b, scale, target, I64(GROUP // 2))
    simd.store(b, b.fmul(scale, total), target, I64(GROUP // 2 + 1))


def _words(b: Any, address: Any, index: int, lanes: int = LANES) -> Any:
    vector = ir.VectorType(I32, lanes)
    return b.load(simd.pointer(b, b.add(address, I64(4 * lanes * index)), vector), align=4)


def _levels(b: Any, words: Any, i: int) -> Any:
    """Returns levels i and 4 + i of each word's eight, in its two halves."""
    shifted = b.lshr(words, words.type([4 * i] * LANES))
    return b.and_(shifted, words.type([0x000F000F] * LANES))


def _pair_sums(b: Any, left: Any, right: Any) -> Any:
    """Multiplies the 16-bit halves of two vectors of words, and adds each word's two products."""
    halves = [b.bitcast(words, ir.VectorType(I16, 2 * LANES)) for words in (left, right)]
    if simd.X86:
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return simd.call(b, name, left.type, *halves)
    products = b.mul(*(b.sext(half, ir.VectorType(I32, 2 * LANES)) for half in halves))
    return b.add(*(simd.shuffle(b, products, products, [*range(i, 2 * LANES, 2)]) for i in (0, 1)))


def _group_dots(b: Any, inputs: list[Any], weights: list[Any]) -> list[list[Any]]:
    """Returns the integer dot products of one group, by token and by tile."""
    dots = [[cgutils.alloca_once_value(b, simd.zeros(LANES, I32)) for _ in weights] for _ in inputs]
    for word in range(_WORDS):
        words = [_words(b, tile, word) for tile in weights]
        for i in range(4):
            levels = [_levels(b, each, i) for each in words]
            for x, of_token in zip(inputs, dots):
                pair = _words(b, x, 4 * word + i, lanes=1)
                pair = simd.shuffle(b, pair, pair, [0] * LANES)
                for level, dot in zip(levels, of_token):
                    b.store(b.add(b.load(dot), _pair_sums(b, level, pair)), dot)
    return [[b.load(dot) for dot in of_token] for of_token in dots]


def _emit_multiply(tokens: int, b: Any, *arguments: Any) -> None:
    rounded, last_token, weights, groups, out, outputs, first_tile, last_band, band = arguments
    ts = simd.clamped(b, tokens, last_token)
    numbers = [b.add(first_tile, b.mul(n, band)) for n in simd.clamped(b, _BANDS, last_band)]
    xs = [b.add(rounded, b.mul(b.mul(t, groups), I64(_INPUT_BYTES))) for t in ts]
    ws = [b.add(weights, b.mul(b.mul(n, groups), I64(_GROUP_BYTES))) for n in numbers]
    totals = [[cgutils.alloca_once_value(b, simd.zeros(LANES)) for _ in ws] for _ in xs]

    with cgutils.for_range(b, groups) as loop:
        inputs = [b.add(x, b.mul(loop.index, I64(_INPUT_BYTES))) for x in xs]
        parts = [b.add(w, b.mul(loop.index, I64(_GROUP_BYTES))) for w in ws]
        for part in parts:
            for line in range(0, _GROUP_BYTES, 64):
                tiles.prefetch_ahead(b, part, I64(line), _AHEAD_BYTES)
        dots, floats = _group_dots(b, inputs, parts), simd.zeros(LANES).type
        for tile, part in enumerate(parts):
            both = _words(b, part, _WORDS)  # two bfloat16
            scale = b.bitcast(b.shl(both, both.type([16] * LANES)), floats)
            minimum = b.bitcast(b.and_(both, both.type([-1 << 16] * LANES)), floats)
            for t, x in enumerate(inputs):
                x_scale, x_sum = (simd.broadcast(b, x, I64(GROUP // 2 + i), LANES) for i in (0, 1))
                dot = b.sitofp(dots[t][tile], floats)
                simd.add_product(b, totals[t][tile], x_sum, minimum)
                simd.add_product(b, totals[t][tile], dot, b.fmul(scale, x_scale))

    for tile, number in enumerate(numbers):
        first = b.mul(number, I64(LANES))
        addresses = [b.add(out, b.mul(b.add(b.mul(t, outputs), first), I64(4))) for t in ts]
        results = [b.load(of_token[tile]) for of_token in totals]
        simd.store_first(b, results, addresses, b.sub(outputs, first))


_round_group = simd.procedure(_emit_round_group, 3)
_multiply1, _multiply2, _multiply4, _multiply_most = (
    simd.procedure(partial(_emit_multiply, tokens), 9) for tokens in (1, 2, 4, _MOST_TOKENS)
)


@compiled
def _groups(op: Product) -> Any:
    return (op.inputs + PAIR - 1) // PAIR * 2


@compiled
def round_inputs(op: Product, token: int) -> None:
    groups = _groups(op)
    for group in range(groups):
        x = op.x + 4 * (token * op.inputs + group * GROUP)
        target = op.packed + (token * groups + group) * _INPUT_BYTES
        _round_group((x, op.inputs - group * GROUP, target))


@compiled
def band_length(op: Product) -> Any:
    """The tiles are cut into bands that are read in step, as in `matmul.direct_product`."""
    return (op.outputs + _BANDS * LANES - 1) // (_BANDS * LANES)


@compiled
def multiply(op: Product, tile: int, tokens: int) -> None:
    """Multiplies all the tokens by this tile of each band."""
    groups, band = _groups(op), band_length(op)
    last_band = ((op.outputs - 1) // LANES - tile) // band
    for t in range(0, tokens, _MOST_TOKENS):
        rounded, out = op.packed + t * groups * _INPUT_BYTES, op.out + 4 * t * op.outputs
        left = tokens - t
        task = (rounded, left - 1, op.weights, groups, out, op.outputs, tile, last_band, band)
        if left == 1:
            _multiply1(task)
        elif left == 2:
            _multiply2(task)
        elif left <= 4 < _MOST_TOKENS:
            _multiply4(task)
        else:
            _multiply_most(task)
