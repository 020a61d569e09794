"""The few machine operations that numba cannot express, written as LLVM IR.

Importing this raises ImportError on a processor that lacks the instructions.
"""

import ctypes
import platform
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
ITEM_BYTES = (4, 2, 2, 1)

_features = binding.get_host_cpu_features()
_X86 = platform.machine().lower() in ("x86_64", "amd64")
if _X86 and not all(_features.get(name) for name in ("avx2", "fma", "f16c")):
    raise ImportError("this processor lacks AVX2")
LANES = 16 if _features.get("avx512bw") else 8

if sys.platform == "win32":
    _yield = ctypes.WinDLL("kernel32").SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("solotron_yield", ctypes.cast(_yield, ctypes.c_void_p).value)

_AHEAD_BYTES = 2048
_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_STORED = (_F32, ir.HalfType(), ir.IntType(16), ir.IntType(8))


def _call(b: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def _at(b: Any, address: Any, pointee: Any) -> Any:
    return b.inttoptr(address, pointee.as_pointer())


def _load(b: Any, base: Any, index: Any, kind: int, lanes: int) -> Any:
    """`lanes` numbers of the given kind, as float32."""
    address = b.add(base, b.mul(index, _I64(ITEM_BYTES[kind])))
    value = b.load(_at(b, address, ir.VectorType(_STORED[kind], lanes)), align=1)
    floats, integers = ir.VectorType(_F32, lanes), ir.VectorType(_I32, lanes)
    if kind == FLOAT16:
        return b.fpext(value, floats)
    if kind == BFLOAT16:
        return b.bitcast(b.shl(b.zext(value, integers), integers([16] * lanes)), floats)
    return b.sitofp(value, floats) if kind == INT8 else value


def _fold(b: Any, vector: Any) -> Any:
    """The sum of the lanes, as a vector of one."""
    while (half := vector.type.count // 2) > 0:
        low, high = (ir.VectorType(_I32, half)(list(range(s, s + half))) for s in (0, half))
        vector = b.fadd(
            b.shuffle_vector(vector, vector, low), b.shuffle_vector(vector, vector, high)
        )
    return vector


def _emit_tile(b: Any, kind: int, tokens: int, outputs: int, args: Any) -> None:
    """`tokens` x `outputs` dot products, each summed in one order whatever the tile's shape.

    At an edge the last token or output is simply computed again.
    """
    x, last_token, weights, last_output, size, out, out_stride, spacing = args

    def clamped(count: int, last: Any) -> list[Any]:
        return [b.select(b.icmp_signed("<", _I64(i), last), _I64(i), last) for i in range(count)]

    ts = clamped(tokens, last_token)
    os = [b.mul(o, spacing) for o in clamped(outputs, last_output)]
    xs = [b.add(x, b.mul(b.mul(t, size), _I64(4))) for t in ts]
    ws = [b.add(weights, b.mul(b.mul(o, size), _I64(ITEM_BYTES[kind]))) for o in os]
    pairs = [(t, o) for t in range(tokens) for o in range(outputs)]

    def accumulate(start: Any, stop: Any, lanes: int, initial: list[Any]) -> list[Any]:
        sums = [cgutils.alloca_once_value(b, value) for value in initial]
        with cgutils.for_range_slice(b, start, stop, _I64(lanes)) as (k, _):
            # With several tokens, loads come too seldom for the hardware to run ahead by itself.
            for row in ws if tokens > 2 else []:
                ahead = b.add(b.mul(k, _I64(ITEM_BYTES[kind])), _I64(_AHEAD_BYTES))
                target = _at(b, b.add(row, ahead), _I32)
                _call(b, "llvm.prefetch.p0", ir.VoidType(), target, _I32(0), _I32(2), _I32(1))
            # Each operand is loaded just before its first use, or the registers would not suffice.
            w, v = {}, {}
            for t, o in pairs if tokens > outputs else sorted(pairs, key=lambda pair: pair[1]):
                if t not in v:
                    v[t] = _load(b, xs[t], k, FLOAT32, lanes)
                if o not in w:
                    w[o] = _load(b, ws[o], k, kind, lanes)
                total = sums[t * outputs + o]
                fused = _call(b, f"llvm.fma.v{lanes}f32", v[t].type, v[t], w[o], b.load(total))
                b.store(fused, total)
        return [b.load(total) for total in sums]

    whole = b.and_(size, _I64(-LANES))
    zero = ir.VectorType(_F32, LANES)([0.0] * LANES)
    sums = accumulate(_I64(0), whole, LANES, [zero] * len(pairs))
    sums = accumulate(whole, size, 1, [_fold(b, total) for total in sums])
    for (t, o), total in zip(pairs, sums):
        offset = b.mul(b.add(b.mul(ts[t], out_stride), os[o]), _I64(4))
        b.store(total, _at(b, b.add(out, offset), total.type), align=4)


def tile(tokens: int, outputs: int) -> Any:
    """An intrinsic: (kind, x, last token, weights, last output, size, out, out stride, spacing)."""

    def typed(_: Any, kind: Any, arguments: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            for known in range(len(ITEM_BYTES)):
                with b.if_then(b.icmp_signed("==", args[0], _I64(known))):
                    _emit_tile(b, known, tokens, outputs, cgutils.unpack_tuple(b, args[1]))

        return types.void(types.int64, types.UniTuple(types.int64, 8)), emit

    return intrinsic(typed)


def _emit_mix(b: Any, arguments: Any) -> None:
    """out = the sum of `count` float32 rows of length `size`, each times its share."""
    shares, count, rows, size, out = cgutils.unpack_tuple(b, arguments)
    start = _I64(0)
    for lanes in (64, 8, 1):
        stop, vector = b.and_(size, _I64(-lanes)), ir.VectorType(_F32, lanes)
        with cgutils.for_range_slice(b, start, stop, _I64(lanes)) as (column, _):
            total = cgutils.alloca_once_value(b, vector([0.0] * lanes))
            with cgutils.for_range(b, count) as loop:
                one = _load(b, shares, loop.index, FLOAT32, 1)
                share = b.shuffle_vector(one, one, ir.VectorType(_I32, lanes)([0] * lanes))
                row = _load(b, rows, b.add(b.mul(loop.index, size), column), FLOAT32, lanes)
                b.store(_call(b, f"llvm.fma.v{lanes}f32", vector, share, row, b.load(total)), total)
            b.store(b.load(total), _at(b, b.add(out, b.mul(column, _I64(4))), vector), align=4)
        start = stop


def _unary(result: Any, argument: Any, emit: Any) -> Any:
    def typed(_: Any, value: Any) -> Any:
        return result(argument), lambda context, b, signature, args: emit(b, args[0])

    return intrinsic(typed)


def _atomic_add(b: Any, arguments: Any) -> Any:
    """Returns the value before the addition."""
    address, amount = cgutils.unpack_tuple(b, arguments)
    return b.atomic_rmw("add", _at(b, address, _I64), amount, "seq_cst")


def _relax(b: Any, give_way: Any) -> None:
    with b.if_else(give_way) as (then, otherwise):
        with then:
            _call(b, "solotron_yield", _I32)
        with otherwise:
            if _X86:
                _call(b, "llvm.x86.sse2.pause", ir.VoidType())


float_pointer = _unary(types.CPointer(types.float32), types.int64, lambda b, a: _at(b, a, _F32))
float_from_bits = _unary(types.float32, types.int32, lambda b, bits: b.bitcast(bits, _F32))
atomic_read = _unary(
    types.int64, types.int64, lambda b, a: b.load_atomic(_at(b, a, _I64), "seq_cst", 8)
)
atomic_add = _unary(types.int64, types.UniTuple(types.int64, 2), _atomic_add)
integer_pointer = _unary(types.CPointer(types.int64), types.int64, lambda b, a: _at(b, a, _I64))
relax = _unary(types.void, types.boolean, _relax)
mix = _unary(types.void, types.UniTuple(types.int64, 5), _emit_mix)
