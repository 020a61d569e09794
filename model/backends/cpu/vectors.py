"""The operations that take one token `t` at a time: activations, norms and RoPE."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray, njit

from .operations import Add, Gate, Norm, Rope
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
    """Computes exp to float32 accuracy, in a form that vectorises."""
    x = f32(-87) if x < f32(-87) else f32(87) if x > f32(87) else x
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = x - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2 in two parts
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits(np.int32((np.int32(n) + 127) << 23))


@compiled
def float_of(bits: int) -> Any:
    return float_from_bits(np.int32(bits))


@compiled
def tanh(x: Any) -> Any:
    return f32(1) - f32(2) / (f32(1) + exp(f32(2) * x))


@compiled
def _gelu_tanh(x: Any) -> Any:
    return x / (f32(1) + exp(f32(-1.5957691216057308) * (x + f32(0.044715) * x * x * x)))


@compiled
def _gelu(x: Any) -> Any:
    """Computes exact GELU, with erfc from Abramowitz and Stegun, 7.1.26."""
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
def gate(op: Gate, t: int) -> None:
    size = op.size
    gates, linear = floats(op.x, 2 * t * size, size), floats(op.x, (2 * t + 1) * size, size)
    activate(gates, op.activation)
    y = floats(op.out, t * size, size)
    for i in range(size):
        y[i] = gates[i] * linear[i]


@compiled
def add(op: Add, t: int) -> None:
    x, change = floats(op.x, t * op.size, op.size), floats(op.change, t * op.size, op.size)
    for i in range(op.size):
        x[i] += change[i]


@compiled
def normalise(op: Norm, t: int) -> None:
    size, first = op.size, t * op.stride
    weight, bias = floats(op.weight, 0, size), floats(op.bias, 0, size)
    for start in range(first, first + op.vectors * size, size):
        x, y = floats(op.x, start, size), floats(op.out, start, size)
        mean = total_of(x) / f32(size) if op.centred else f32(0)
        for i in range(size):
            y[i] = x[i] - mean
        inverse_deviation = f32(1) / np.sqrt(_dot(y, y) / f32(size) + float_of(op.eps))
        for i in range(size):
            y[i] = y[i] * inverse_deviation * weight[i]
        if op.bias:
            for i in range(size):
                y[i] += bias[i]


@compiled
def rotate(op: Rope, t: int) -> None:
    pairs = op.pairs
    cos = floats(op.cos_sin, 2 * t * pairs, pairs)
    sin = floats(op.cos_sin, (2 * t + 1) * pairs, pairs)
    for head in range(op.heads):
        start = t * op.stride + head * op.size
        x = floats(op.x, start, op.size)
        if op.interleaved:
            for i in range(pairs):
                a, b = x[2 * i], x[2 * i + 1]
                x[2 * i], x[2 * i + 1] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
        else:  # a loop of its own, since a stride that is known when compiling vectorises
            y = floats(op.x, start + pairs, pairs)
            for i in range(pairs):
                a, b = x[i], y[i]
                x[i], y[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
