"""The CPU kernels: one compiled function that runs a table of operations on several threads.

An operation is cut into tasks. A thread takes those of its own share first and then anyone's, so
it never waits for a thread that the system has not scheduled, only for a task already begun.
Each number is computed in one fixed order: threads, batching and caching do not change a bit.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
from numba import carray, njit

from model.backends.cpu import simd
from model.backends.cpu.simd import (
    FLOAT32,
    ITEM_BYTES,
    atomic_add,
    atomic_read,
    float_from_bits,
    float_pointer,
    integer_pointer,
    mix,
    relax,
    tile,
)

# An operation is a row of FIELDS integers: its code, then the arguments of its function below.
# Every buffer is given by its address, and holds one row of float32 for each token.
MATMUL, ADD_AND_NORM, REMEMBER, ATTEND = range(4)
FIELDS = 12
LINEAR, GELU_TANH, GELU_EXACT = range(3)

_WIDE = 6 if simd.LANES == 16 else 3  # as many sums as fit in the registers
_BANDS = 6
_tile1, _tile2, _tile4 = tile(1, _BANDS), tile(2, _BANDS), tile(4, _WIDE)
_TASK_LENGTH = 16  # rows of each band
_CACHE_LINE = 8  # integers
_SPINS_BEFORE_GIVING_WAY = 2000
_YIELDS_BEFORE_SLEEPING = 4000  # a few milliseconds: longer than the gap between two tokens

f32 = np.float32
_Decorator = Callable[[Any], Callable[..., Any]]
_compiled: _Decorator = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_summing: _Decorator = njit(error_model="numpy", fastmath={"reassoc"}, no_cpython_wrapper=True)


@_compiled
def _floats(address: int, start: int, count: int) -> Any:
    return carray(float_pointer(address + 4 * start), count)


@_compiled
def _exp(x: Any) -> Any:
    """exp, to float32 accuracy, in a form that vectorises."""
    x = f32(-87) if x < f32(-87) else f32(87) if x > f32(87) else x
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = x - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2 in two parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits(np.int32((np.int32(n) + 127) << 23))


@_compiled
def _gelu_tanh(x: Any) -> Any:
    return x / (f32(1) + _exp(f32(-1.5957691216057308) * (x + f32(0.044715) * x * x * x)))


@_compiled
def _gelu_exact(x: Any) -> Any:
    """With erfc from Abramowitz and Stegun, 7.1.26."""
    z = abs(x) * f32(0.7071067811865476)
    t = f32(1) / (f32(1) + f32(0.3275911) * z)
    series = f32(1.421413741) + t * (f32(-1.453152027) + t * f32(1.061405429))
    tail = f32(0.5) * t * (f32(0.254829592) + t * (f32(-0.284496736) + t * series)) * _exp(-z * z)
    return x * (f32(1) - tail if x > 0 else tail)


@_summing
def _dot(a: Any, b: Any) -> Any:
    total = f32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_summing
def _sum(a: Any) -> Any:
    total = f32(0)
    for i in range(len(a)):
        total += a[i]
    return total


@_compiled
def _band_length(outputs: int) -> int:
    return (outputs + _BANDS - 1) // _BANDS


@_compiled
def _dots(matrix: Any, x: int, tokens: int, out: int, first: int, end: int) -> None:
    """out[t, o] = x[t] . weights[o], for places `first` to `end` of each band of the weights.

    The rows are cut into _BANDS bands that are read in step: memory delivers several long streams
    faster than one, and each weight is fetched once however many tokens there are.
    """
    kind, weights, outputs, size = matrix
    row_bytes, band = size * ITEM_BYTES[kind], _band_length(outputs)
    for o in range(first, end):
        w, last = weights + o * row_bytes, _BANDS - 1
        while o + last * band >= outputs:
            last -= 1
        for t in range(0, tokens, 4):
            xt, left, at = x + 4 * t * size, tokens - t, out + 4 * (t * outputs + o)
            if left == 1:
                _tile1(kind, (xt, 0, w, last, size, at, outputs, band))
            elif left == 2:
                _tile2(kind, (xt, 1, w, last, size, at, outputs, band))
            else:
                for i in range(0, last + 1, _WIDE):
                    wi, ati = w + i * band * row_bytes, at + 4 * i * band
                    _tile4(kind, (xt, left - 1, wi, last - i, size, ati, outputs, band))


@_compiled
def _matmul(op: Any, task: int, tokens: int) -> None:
    _, x, out, size, outputs, kind, weights, scale, bias, activation, _, _ = op
    band, first = _band_length(outputs), task * _TASK_LENGTH
    end = min(first + _TASK_LENGTH, band)
    _dots((kind, weights, outputs, size), x, tokens, out, first, end)
    for start in range(first, outputs, band):
        count = min(end - first, outputs - start)
        scales, biases = _floats(scale, start, count), _floats(bias, start, count)
        for t in range(tokens):
            y = _floats(out, t * outputs + start, count)
            if scale:
                for i in range(count):
                    y[i] *= scales[i]
            if bias:
                for i in range(count):
                    y[i] += biases[i]
            if activation == GELU_TANH:
                for i in range(count):
                    y[i] = _gelu_tanh(y[i])
            elif activation == GELU_EXACT:
                for i in range(count):
                    y[i] = _gelu_exact(y[i])


@_compiled
def _add_and_norm(op: Any, t: int) -> None:
    """x += change, if there is one; out = LayerNorm(x)."""
    _, x_at, out, width, change_at, gain_at, bias_at, eps_bits, _, _, _, _ = op
    x, y = _floats(x_at, t * width, width), _floats(out, t * width, width)
    gain, bias = _floats(gain_at, 0, width), _floats(bias_at, 0, width)
    if change_at:
        change = _floats(change_at, t * width, width)
        for i in range(width):
            x[i] += change[i]
    mean = _sum(x) / f32(width)
    for i in range(width):
        y[i] = x[i] - mean
    shrink = f32(1) / np.sqrt(_dot(y, y) / f32(width) + float_from_bits(np.int32(eps_bits)))
    for i in range(width):
        y[i] = y[i] * shrink * gain[i] + bias[i]


@_compiled
def _remember(op: Any, t: int, row: int, position: int) -> None:
    """Copy a token's key and value into the cache."""
    _, mixed, _, heads, size, keys, values, context, _, _, _, _ = op
    for head in range(heads):
        slot = ((row * heads + head) * context + position) * size
        key, value = _floats(keys, slot, size), _floats(values, slot, size)
        new_key = _floats(mixed, ((3 * t + 1) * heads + head) * size, size)
        new_value = _floats(mixed, ((3 * t + 2) * heads + head) * size, size)
        for i in range(size):
            key[i], value[i] = new_key[i], new_value[i]


@_compiled
def _attend(op: Any, t: int, head: int, row: int, position: int, scratch: int) -> None:
    _, mixed, out, heads, size, keys, values, context, window, stripe, patterns, _ = op
    seen, slab = position + 1, (row * heads + head) * context * size
    query = mixed + 4 * (3 * t * heads + head) * size
    matrix = (np.int64(FLOAT32), keys + 4 * slab, seen, size)
    _dots(matrix, query, np.int64(1), scratch, np.int64(0), _band_length(seen))
    shares = _floats(scratch, 0, seen)
    if window:
        for s in range(position - position % window):
            if (window - 1 - s % window) // stripe != head % patterns:
                shares[s] = -np.inf
    top, scale = shares[0], f32(1 / np.sqrt(size))
    for s in range(seen):
        top = max(top, shares[s])
    for s in range(seen):
        gap = (shares[s] - top) * scale
        shares[s] = f32(0) if gap < f32(-60) else _exp(gap)  # else denormals slow the sums down
    mix((scratch, seen, values + 4 * slab, size, out + 4 * (t * heads + head) * size))
    y, shrink = _floats(out, (t * heads + head) * size, size), f32(1) / _sum(shares)
    for i in range(size):
        y[i] *= shrink


@_compiled
def _do(op: Any, task: int, places: Any, scratch: int) -> None:
    if op[0] == MATMUL:
        _matmul(op, task, len(places))
    elif op[0] == ADD_AND_NORM:
        _add_and_norm(op, task)
    elif op[0] == REMEMBER:
        _remember(op, task, places[task, 0], places[task, 1])
    else:
        head, t = divmod(task, len(places))
        _attend(op, t, head, places[t, 0], places[t, 1], scratch)


@_compiled
def _work(job: int, me: int) -> None:
    """Take part in a job until all of it is done. See `new_job` for its layout."""
    ops, tokens, threads, longest = carray(integer_pointer(job), 4)
    program = carray(integer_pointer(job + 8 * 4), (ops, FIELDS))
    places = carray(integer_pointer(job + 8 * (4 + program.size)), (tokens, 2))
    counters = job + 8 * (4 + program.size + places.size + _CACHE_LINE)
    scratch = np.empty(longest, np.float32)
    for index in range(ops):
        p = program[index]
        op = (p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11])
        tasks = tokens
        if op[0] == MATMUL:
            tasks = (_band_length(op[4]) + _TASK_LENGTH - 1) // _TASK_LENGTH
        elif op[0] == ATTEND:
            tasks = tokens * op[3]
        finished = 0
        for turn in range(threads):
            share = (me + turn) % threads
            first, end = tasks * share // threads, tasks * (share + 1) // threads
            taken = counters + 8 * (share * (ops + _CACHE_LINE) + index)
            while first + atomic_read(taken) < end:
                task = first + atomic_add((taken, 1))
                if task < end:
                    _do(op, task, places, np.int64(scratch.ctypes.data))
                    finished += 1
        done = counters + 8 * (threads * (ops + _CACHE_LINE) + index)
        atomic_add((done, finished))
        spins = 0
        while atomic_read(done) < tasks:
            spins += 1
            relax(spins > _SPINS_BEFORE_GIVING_WAY)
    scratch[:] = 0  # a last use, so that it is not freed while only its address is held


def new_job(program: Any, places: Any, threads: int, longest: int) -> Any:
    """Four sizes, the operations, each token's cache row and position, then zeroed counters.

    For each operation there is a count of the tasks taken from each thread's share, and one of
    the tasks done. `longest` is the most positions that a token can attend to.
    """
    sizes = (len(program), len(places), threads, longest)
    counters = np.zeros((threads + 2) * (len(program) + _CACHE_LINE), np.int64)
    return np.concatenate((sizes, program, places, counters), axis=None)


def _compile(simd_version: int) -> Any:
    """numba's cache watches only this file, but a closure's values are part of its key."""

    def run(mailbox: Any, job: Any, me: int) -> None:
        """Thread 0 posts `job` and does it. Any other helps with posted jobs until they pause.

        The mailbox holds the latest job's address, and how many helpers are looking at any job.
        """
        if simd_version < 0:
            return  # never: the mention alone puts it in the closure
        posted = np.int64(mailbox.ctypes.data)
        visitors, latest, idle = posted + 8, 0, 0
        if me == 0:
            latest = np.int64(job.ctypes.data)  # type: ignore[assignment]
            if job[2] > 1:
                atomic_add((posted, latest - atomic_read(posted)))
            _work(latest, me)
        while me and idle < _SPINS_BEFORE_GIVING_WAY + _YIELDS_BEFORE_SLEEPING:
            idle += 1
            if atomic_read(posted) == latest:
                relax(idle > _SPINS_BEFORE_GIVING_WAY)
                continue
            atomic_add((visitors, 1))
            latest = atomic_read(posted)
            if me < atomic_read(latest + 8 * 2):
                _work(latest, me)
                idle = 0
            atomic_add((visitors, -1))

    signature = "void(int64[::1], int64[::1], int64)"
    try:
        return njit(signature, nogil=True, cache=True, error_model="numpy")(run)
    except (RuntimeError, OSError, EOFError, UnpicklingError):  # nowhere to cache, or a damaged one
        return njit(signature, nogil=True, error_model="numpy")(run)


run = _compile(zlib.crc32(Path(simd.__file__).read_bytes()))
