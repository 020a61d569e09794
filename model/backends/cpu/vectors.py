"""The operations on one token's numbers at a time: activations, norms and rotation.

An operation is a tuple of integers: its code, then the fields that its function unpacks. Buffers
are given by their addresses, and hold a row of float32 for each token.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, njit

from .simd import float_from_bits, float_pointer

LINEAR, GELU_TANH, GELU, SILU, RELU, SQUARED_RELU = range(6)

f32 = np.float32
_Decorator = Callable[[Any], Callable[..., Any]]
compiled: _Decorator = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Every level of calls optimises all that is below it again, which takes seconds.
inlined: _Decorator = njit(inline="always")
_summing: _Decorator = njit(error_model="numpy", fastmath={"reassoc"}, no_cpython_wrapper=True)


@compiled
def floats(address: int, start: int, count: int) -> Any:
    return carray(float_pointer(address + 4 * start), count)


@compiled
def exp(x: Any) -> Any:
    """exp, to float32 accuracy, in a form that vectorises."""
    x = f32(-87) if x < f32(-87) else f32(87) if x > f32(87) else x
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = x - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2 in two parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits(np.int32((np.int32(n) + 127) << 23))


@compiled
def _gelu_tanh(x: Any) -> Any:
    return x / (f32(1) + exp(f32(-1.5957691216057308) * (x + f32(0.044715) * x * x * x)))


@compiled
def _gelu(x: Any) -> Any:
    """With erfc from Abramowitz and Stegun, 7.1.26."""
    z = abs(x) * f32(0.7071067811865476)
    t = f32(1) / (f32(1) + f32(0.3275911) * z)
    series = f32(1.421413741) + t * (f32(-1.453152027) + t * f32(1.061405429))
    tail = f32(0.5) * t * (f32(0.254829592) + t * (f32(-0.284496736) + t * series)) * exp(-z * z)
    return x * (f32(1) - tail if x > 0 else tail)


@_summing
def _dot(a: Any, b: Any) -> Any:
    total = f32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_summing
def total_of(a: Any) -> Any:
    total = f32(0)
    for i in range(len(a)):
        total += a[i]
    return total


@compiled
def activate(y: Any, activation: int) -> None:
    if activation == GELU_TANH:
        for i in range(len(y)):
            y[i] = _gelu_tanh(y[i])
    elif activation == GELU:
        for i in range(len(y)):
            y[i] = _gelu(y[i])
    elif activation == SILU:
        for i in range(len(y)):
            y[i] = y[i] / (f32(1) + exp(-y[i]))
    elif activation in (RELU, SQUARED_RELU):
        for i in range(len(y)):
            positive = f32(0) if y[i] < 0 else y[i]  # this way round, a NaN stays one
            y[i] = positive * positive if activation == SQUARED_RELU else positive


@compiled
def gate(op: Any, t: int) -> None:
    """out = activation(the first half of x) * the second half."""
    x, out, size, activation = op[1:5]
    gates, linear = floats(x, 2 * t * size, size), floats(x, (2 * t + 1) * size, size)
    activate(gates, activation)
    y = floats(out, t * size, size)
    for i in range(size):
        y[i] = gates[i] * linear[i]


@compiled
def add(op: Any, t: int) -> None:
    x_at, change_at, width = op[1:4]
    x, change = floats(x_at, t * width, width), floats(change_at, t * width, width)
    for i in range(width):
        x[i] += change[i]


@compiled
def normalise(op: Any, t: int) -> None:
    """`count` vectors at the start of the token's row, each on its own. `out` may be `x`."""
    x_at, out, stride, count, size, gain_at, bias_at, eps_bits, centred = op[1:10]
    gain, bias = floats(gain_at, 0, size), floats(bias_at, 0, size)
    for start in range(t * stride, t * stride + count * size, size):
        x, y = floats(x_at, start, size), floats(out, start, size)
        mean = total_of(x) / f32(size) if centred else f32(0)
        for i in range(size):
            y[i] = x[i] - mean
        shrink = f32(1) / np.sqrt(_dot(y, y) / f32(size) + float_from_bits(np.int32(eps_bits)))
        for i in range(size):
            y[i] = y[i] * shrink * gain[i]
        if bias_at:
            for i in range(size):
                y[i] += bias[i]


@compiled
def rotate(op: Any, t: int) -> None:
    """`count` heads at the start of the token's row. `waves` has its cosines, then its sines."""
    x_at, stride, count, size, pairs, interleaved, waves = op[1:8]
    cos, sin = floats(waves, 2 * t * pairs, pairs), floats(waves, (2 * t + 1) * pairs, pairs)
    step, partner = (2, 1) if interleaved else (1, pairs)
    for head in range(count):
        x = floats(x_at, t * stride + head * size, size)
        for i in range(pairs):
            a, b = x[step * i], x[step * i + partner]
            x[step * i], x[step * i + partner] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
