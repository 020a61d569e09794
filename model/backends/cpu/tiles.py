"""The innermost loops of the matrix products, written as LLVM IR.

Every dot product is summed in one order, whichever loop does it. Lane l of a vector adds up the
terms l, l + LANES, l + 2 LANES and so on; the lanes are then added in halves; any remaining terms
come last. So a token's result does not depend on how many tokens are computed with it.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from . import simd
from .simd import FLOAT32, I32, I64, ITEM_BYTES, LANES

BLOCK = 6  # tokens that meet a panel at once: twice as many sums fill AVX2's registers
PANEL = 2 * LANES  # rows of weights
_AHEAD_BYTES = 2048


def fold(b: Any, vector: Any) -> Any:
    """Returns the sum of the lanes, as a vector of one element."""
    while (half := vector.type.count // 2) > 0:
        low, high = (simd.shuffle(b, vector, vector, [*range(s, s + half)]) for s in (0, half))
        vector = b.fadd(low, high)
    return vector


def _emit_dots(tokens: int, outputs: int, b: Any, kind: int, *arguments: Any) -> None:
    x, last_token, weights, last_output, size, out, out_stride, spacing = arguments
    ts = simd.clamped(b, tokens, last_token)
    os = [b.mul(o, spacing) for o in simd.clamped(b, outputs, last_output)]
    xs = [b.add(x, b.mul(b.mul(t, size), I64(4))) for t in ts]
    ws = [b.add(weights, b.mul(b.mul(o, size), I64(ITEM_BYTES[kind]))) for o in os]
    pairs = [(t, o) for t in range(tokens) for o in range(outputs)]

    def accumulate(start: Any, stop: Any, lanes: int, initial: list[Any]) -> list[Any]:
        sums = [cgutils.alloca_once_value(b, value) for value in initial]
        with cgutils.for_range_slice(b, start, stop, I64(lanes)) as (k, _):
            for row in ws:  # the hardware's own prefetcher falls short of the memory's bandwidth
                prefetch_ahead(b, row, b.mul(k, I64(ITEM_BYTES[kind])))
            # Each operand is loaded just before its first use, or the registers would not suffice.
            w, v = {}, {}
            for t, o in pairs if tokens > outputs else sorted(pairs, key=lambda pair: pair[1]):
                if t not in v:
                    v[t] = simd.load(b, xs[t], k, FLOAT32, lanes)
                if o not in w:
                    w[o] = simd.load(b, ws[o], k, kind, lanes)
                simd.add_product(b, sums[t * outputs + o], v[t], w[o])
        return [b.load(total) for total in sums]

    whole = b.and_(size, I64(-LANES))
    sums = accumulate(I64(0), whole, LANES, [simd.zeros(LANES)] * len(pairs))
    sums = accumulate(whole, size, 1, [fold(b, total) for total in sums])
    for (t, o), total in zip(pairs, sums):
        simd.store(b, total, out, b.add(b.mul(ts[t], out_stride), os[o]))


def _prefetch(b: Any, address: Any) -> None:
    target = simd.pointer(b, address, I32)
    simd.call(b, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(2), I32(1))


def prefetch_ahead(b: Any, row: Any, offset: Any, distance: int = _AHEAD_BYTES) -> None:
    _prefetch(b, b.add(row, b.add(offset, I64(distance))))


def dots(tokens: int, outputs: int) -> Any:
    """Returns a kernel for `tokens` x `outputs` dot products with the weights as stored.

    Takes (kind, x, last token, weights, last output, size, out, out stride, rows between outputs).
    """
    return simd.procedure(simd.for_each_kind(partial(_emit_dots, tokens, outputs)), 9)


def _transposed(b: Any, rows: list[Any]) -> list[Any]:
    """Transposes LANES vectors, by swapping the blocks off the diagonal at every scale."""
    rows, span = list(rows), LANES // 2
    while span:
        low = [LANES + lane - span if lane & span else lane for lane in range(LANES)]
        high = [LANES + lane if lane & span else lane + span for lane in range(LANES)]
        for i in (i for i in range(LANES) if not i & span):
            pair = rows[i], rows[i + span]
            rows[i], rows[i + span] = simd.shuffle(b, *pair, low), simd.shuffle(b, *pair, high)
        span //= 2
    return rows


def _panel_index(b: Any, lane: Any, step: Any, steps: Any) -> Any:
    """One step of padding keeps the lanes' parts in different sets of the CPU's cache."""
    return b.mul(b.add(b.mul(lane, b.add(steps, I64(1))), step), I64(PANEL))


def _emit_pack_panel(b: Any, kind: int, weights: Any, size: Any, panel: Any) -> None:
    """PANEL rows of weights become float32 [lane, step, row], in the order they are summed."""
    steps = b.udiv(size, I64(LANES))
    for first in (0, LANES):
        with cgutils.for_range(b, steps) as step:
            column = b.mul(step.index, I64(LANES))
            starts = [b.add(b.mul(I64(first + row), size), column) for row in range(LANES)]
            rows = [simd.load(b, weights, start, kind, LANES) for start in starts]
            # Meanwhile fetch the next LANES rows, in the order in which they lie.
            ahead = b.add(b.mul(I64(first + LANES), size), b.mul(column, I64(LANES)))
            ahead = b.add(weights, b.mul(ahead, I64(ITEM_BYTES[kind])))
            for line in range(0, LANES * LANES * ITEM_BYTES[kind], 64):
                _prefetch(b, b.add(ahead, I64(line)))
            for lane, vector in enumerate(_transposed(b, rows)):
                at = _panel_index(b, I64(lane), step.index, steps)
                simd.store(b, vector, panel, b.add(at, I64(first)))


def _emit_multiply(
    b: Any, block: Any, last_token: Any, panel: Any, size: Any, out: Any, out_stride: Any
) -> None:
    """Multiplies a packed block of tokens by a packed panel. Here a vector's lanes are outputs."""
    steps, vector = b.udiv(size, I64(LANES)), simd.zeros(LANES).type
    by_lane = cgutils.alloca_once(b, vector, size=2 * BLOCK * LANES)  # [sum, lane]
    with cgutils.for_range(b, I64(LANES)) as lane:
        sums = [cgutils.alloca_once_value(b, simd.zeros(LANES)) for _ in range(2 * BLOCK)]
        with cgutils.for_range(b, steps) as step:
            at = _panel_index(b, lane.index, step.index, steps)
            halves = [simd.load(b, panel, b.add(at, I64(h)), FLOAT32, LANES) for h in (0, LANES)]
            inputs = b.mul(b.add(b.mul(lane.index, steps), step.index), I64(BLOCK))
            for token in range(BLOCK):
                x = simd.broadcast(b, block, b.add(inputs, I64(token)), LANES)
                for half, weights in enumerate(halves):
                    simd.add_product(b, sums[2 * token + half], x, weights)
        for number, total in enumerate(sums):
            b.store(b.load(total), b.gep(by_lane, [b.add(I64(number * LANES), lane.index)]))

    for token, row in enumerate(simd.clamped(b, BLOCK, last_token)):
        for half in range(2):
            first = (2 * token + half) * LANES
            parts = [b.load(b.gep(by_lane, [I64(first + i)])) for i in range(LANES)]
            while count := len(parts) // 2:
                parts = [b.fadd(low, high) for low, high in zip(parts[:count], parts[count:])]
            simd.store(b, parts[0], out, b.add(b.mul(row, out_stride), I64(half * LANES)))


def _emit_weighted_sum(tokens: int, widths: tuple[int, ...], b: Any, *arguments: Any) -> None:
    weights, weights_stride, count, rows, size, out, out_stride = arguments
    start = I64(0)
    for lanes in widths:
        stop = b.and_(size, I64(-lanes))
        with cgutils.for_range_slice(b, start, stop, I64(lanes)) as (column, _):
            sums = [cgutils.alloca_once_value(b, simd.zeros(lanes)) for _ in range(tokens)]
            with cgutils.for_range(b, count) as loop:
                row = simd.load(b, rows, b.add(b.mul(loop.index, size), column), FLOAT32, lanes)
                for token, total in enumerate(sums):
                    at = b.add(b.mul(I64(token), weights_stride), loop.index)
                    simd.add_product(b, total, simd.broadcast(b, weights, at, lanes), row)
            for token, total in enumerate(sums):
                simd.store(b, b.load(total), out, b.add(b.mul(I64(token), out_stride), column))
        start = stop


def weighted_sum(tokens: int, widest: int) -> Any:
    """Returns a kernel that sums `count` float32 rows, weighted for each token by its attention.

    Takes (weights, their stride, count, rows, size, out, out stride).
    """
    return simd.procedure(partial(_emit_weighted_sum, tokens, (widest, 8, 1)), 7)


pack_panel = simd.procedure(simd.for_each_kind(_emit_pack_panel), 4)
multiply = simd.procedure(_emit_multiply, 6)
