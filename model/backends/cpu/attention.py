"""Attention over each token's own KV cache, which is float32 [layers, 2, G, capacity, D].

A token's place is its cache's address, that cache's capacity, its position, and the length of the
run that it begins: consecutive tokens of one text are done together, so that they share the reading
of keys and values. A token inside a run has a length of 0.
"""

from typing import Any

import numpy as np

from . import tiles
from .matmul import (
    band_length,
    direct_product,
    pack_block,
    packed_product,
    panel_floats,
)
from .operations import Attention
from .simd import FLOAT32, LANES, largest
from .tiles import BLOCK, PANEL
from .vectors import compiled, exp, f32, float_of, floats, inlined, tanh, total_of

LONGEST_RUN = 8 * BLOCK
_sum_values_one, _sum_values_block = tiles.weighted_sum(1, 64), tiles.weighted_sum(BLOCK, PANEL)


def scratch_floats(head_size: int, run: int, longest: int) -> int:
    """Returns the room for the packed queries, their scores, and a panel of keys."""
    return LONGEST_RUN * head_size + run * longest + 2 * PANEL + panel_floats(head_size)


@compiled
def _head_in_cache(op: Attention, place: Any, part: int, group: int) -> Any:
    """Returns the address of a head's keys (`part` 0) or values (1)."""
    return place[0] + 4 * ((2 * op.layer + part) * op.kv_heads + group) * place[1] * op.size


@compiled
def store_kv(op: Attention, t: int, place: Any) -> None:
    """Copy a token's keys and values into its KV cache."""
    heads, groups, size = op.heads, op.kv_heads, op.size
    for part in range(2):
        for group in range(groups):
            head = t * (heads + 2 * groups) + heads + part * groups + group
            fresh = floats(op.qkv, head * size, size)
            kept = floats(_head_in_cache(op, place, part, group), place[2] * size, size)
            for i in range(size):
                kept[i] = fresh[i]


@compiled
def _first_visible(op: Attention, position: int) -> Any:
    return max(0, position + 1 - op.window) if op.window and not op.stripe else 0


@inlined
def _score(keys: Any, queries: int, stride: int, run: int, scores: int, packed: int) -> None:
    """scores[i, s] = queries[i] . keys[s]"""
    _, _, seen, size = keys
    zero, one = np.int64(0), np.int64(1)  # a literal would have the callee compiled again
    if run >= BLOCK and seen >= PANEL and size % LANES == 0:
        for block in range((run + BLOCK - 1) // BLOCK):
            pack_block(queries, stride, run, size, packed, block)
        panel = (scores + 4 * (run * seen + PANEL)) // 64 * 64
        packed_product(keys, packed, run, scores, zero, seen, panel)
        return
    for i in range(run):
        query, row = queries + 4 * i * stride, scores + 4 * i * seen
        direct_product(keys, query, one, row, zero, band_length(seen))


@compiled
def _softmax_numerators(op: Attention, head: int, position: int, address: int, count: int) -> Any:
    """Exponentiates the scores of the `count` keys up to `position`, and returns their sum."""
    scores, scale, window = floats(address, 0, count), float_of(op.scale), op.window
    if op.cap:
        cap = float_of(op.cap) / scale
        for s in range(count):
            scores[s] = cap * tanh(scores[s] / cap)
    if op.stripe:
        for s in range(position - position % window):
            if (window - 1 - s % window) // op.stripe != head % op.patterns:
                scores[s] = -np.inf
    if op.slopes:
        slope = floats(op.slopes, head, 1)[0] / scale
        for s in range(count):
            scores[s] -= slope * f32(count - 1 - s)
    top = largest((address, count))
    for s in range(count):
        gap = (scores[s] - top) * scale
        scores[s] = f32(0) if gap < f32(-60) else exp(gap)  # else denormals slow the sums down
    return total_of(scores)


@inlined
def attend(op: Attention, t: int, head: int, place: Any, scratch: int) -> None:
    heads, groups, size = op.heads, op.kv_heads, op.size
    position, run = place[2], place[3]
    first, group = _first_visible(op, position), head // (heads // groups)
    seen, stride = position + run - first, (heads + 2 * groups) * size
    keys = _head_in_cache(op, place, np.int64(0), group) + 4 * first * size
    values = _head_in_cache(op, place, np.int64(1), group) + 4 * first * size
    queries, scores = op.qkv + 4 * (t * stride + head * size), scratch + 4 * LONGEST_RUN * size
    _score((np.int64(FLOAT32), keys, seen, size), queries, stride, run, scores, scratch)

    totals = floats(scratch, 0, run)  # the packed queries are done with
    for i in range(run):
        begin, end = _first_visible(op, position + i) - first, position + i + 1 - first
        row = floats(scores, i * seen, seen)
        row[:begin], row[end:] = 0, 0
        totals[i] = _softmax_numerators(
            op, head, position + i, scores + 4 * (i * seen + begin), end - begin
        )

    result, width, i = op.out + 4 * (t * heads + head) * size, heads * size, 0
    while i < run:
        together = BLOCK if run - i >= BLOCK else 1
        count = position + i + together - first
        arguments = (
            scores + 4 * i * seen,
            seen,
            count,
            values,
            size,
            result + 4 * i * width,
            width,
        )
        if together == BLOCK:
            _sum_values_block(arguments)
        else:
            _sum_values_one(arguments)
        i += together
    for i in range(run):
        y, shrink = floats(result, i * width, size), f32(1) / totals[i]
        for channel in range(size):
            y[channel] *= shrink
