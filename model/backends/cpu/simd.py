"""The few machine operations that numba cannot express, written as LLVM IR.

Importing this raises UnsuitableProcessor where the instructions are missing. `b` is an IR builder.
"""

import ctypes
import platform
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mpu_compat.messages import Message

from ...errors import UnsuitableProcessor

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
ITEM_BYTES = (4, 2, 2, 1)
INT4 = len(ITEM_BYTES)  # it has loops of its own, in `int4`

# What numba compiles for: this processor, unless NUMBA_CPU_FEATURES says otherwise.
_features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
X86 = platform.machine().lower() in ("x86_64", "amd64")
if X86 and not {"+avx2", "+fma", "+f16c"}.issubset(_features):
    raise UnsuitableProcessor(Message("this processor lacks AVX2"))
LANES = 16 if "+avx512bw" in _features else 8

if sys.platform == "win32":
    _yield = ctypes.WinDLL("kernel32").SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("solotron_yield", ctypes.cast(_yield, ctypes.c_void_p).value)

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_STORED = (F32, ir.HalfType(), I16, ir.IntType(8))


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def pointer(b: Any, address: Any, pointee: Any) -> Any:
    return b.inttoptr(address, pointee.as_pointer())


def load(b: Any, base: Any, index: Any, kind: int, lanes: int) -> Any:
    """Loads `lanes` numbers of the given kind, and casts them to float32."""
    address = b.add(base, b.mul(index, I64(ITEM_BYTES[kind])))
    value = b.load(pointer(b, address, ir.VectorType(_STORED[kind], lanes)), align=1)
    floats, integers = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    if kind == FLOAT16:
        return b.fpext(value, floats)
    if kind == BFLOAT16:
        return b.bitcast(b.shl(b.zext(value, integers), integers([16] * lanes)), floats)
    return b.sitofp(value, floats) if kind == INT8 else value


def store(b: Any, vector: Any, base: Any, index: Any) -> None:
    b.store(vector, pointer(b, b.add(base, b.mul(index, I64(4))), vector.type), align=4)


def shuffle(b: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(b: Any, base: Any, index: Any, lanes: int) -> Any:
    """Loads one float32 into every lane."""
    one = load(b, base, index, FLOAT32, 1)
    return shuffle(b, one, one, [0] * lanes)


def splat(b: Any, number: Any, lanes: int) -> Any:
    one = b.insert_element(ir.VectorType(number.type, 1)(None), number, I32(0))
    return shuffle(b, one, one, [0] * lanes)


def zeros(lanes: int, element: Any = F32) -> Any:
    return ir.VectorType(element, lanes)(None)


def _first_lanes(b: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(I64, lanes)([*range(lanes)])
    return b.icmp_signed("<", numbers, splat(b, count, lanes))


def load_first(b: Any, address: Any, count: Any, lanes: int) -> Any:
    """Returns `lanes` float32, of which those past `count` are zeros and are not read."""
    result = cgutils.alloca_once(b, zeros(lanes).type)
    with b.if_else(b.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, part):
        with whole:
            b.store(load(b, address, I64(0), FLOAT32, lanes), result)
        with part:
            source = pointer(b, address, F32), I32(4), _first_lanes(b, count, lanes), zeros(lanes)
            b.store(call(b, f"llvm.masked.load.v{lanes}f32.p0", zeros(lanes).type, *source), result)
    return b.load(result)


def store_first(b: Any, vectors: list[Any], addresses: list[Any], count: Any) -> None:
    """Stores no more than `count` lanes of each vector."""
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            for vector, address in zip(vectors, addresses):
                store(b, vector, address, I64(0))
        with part:
            name, mask = f"llvm.masked.store.v{LANES}f32.p0", _first_lanes(b, count, LANES)
            for vector, address in zip(vectors, addresses):
                call(b, name, ir.VoidType(), vector, pointer(b, address, F32), I32(4), mask)


def add_product(b: Any, total: Any, left: Any, right: Any) -> None:
    """`total` points to a vector. The sum is rounded once."""
    name = f"llvm.fma.v{left.type.count}f32"
    b.store(call(b, name, left.type, left, right, b.load(total)), total)


def clamped(b: Any, count: int, last: Any) -> list[Any]:
    """Returns 0 to `count` - 1, each at most `last`. At an edge the last row is done again."""
    return [b.select(b.icmp_signed("<", I64(i), last), I64(i), last) for i in range(count)]


def procedure(emit: Callable[..., None], integers: int) -> Any:
    """Returns an intrinsic whose body is `emit(b, *integers)`. It takes a tuple of integers."""

    def typed(_: Any, arguments: Any) -> Any:
        def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
            emit(b, *cgutils.unpack_tuple(b, args[0]))

        return types.void(types.UniTuple(types.int64, integers)), generate

    return intrinsic(typed)


def for_each_kind(emit: Callable[..., None]) -> Callable[..., None]:
    """Turns a kind of number that is known when compiling into a first argument at run time."""

    def dispatch(b: Any, kind: Any, *arguments: Any) -> None:
        for known in range(len(ITEM_BYTES)):
            with b.if_then(b.icmp_signed("==", kind, I64(known))):
                emit(b, known, *arguments)

    return dispatch


def _unary(result: Any, argument: Any, emit: Any) -> Any:
    def typed(_: Any, value: Any) -> Any:
        return result(argument), lambda context, b, signature, args: emit(b, args[0])

    return intrinsic(typed)


def record_reader(record: Any) -> Any:
    """Returns an intrinsic that reads a named tuple of integers from an address."""
    count = len(record._fields)
    numba_type, stored = types.NamedUniTuple(types.int64, count, record), ir.ArrayType(I64, count)
    return _unary(numba_type, types.int64, lambda b, address: b.load(pointer(b, address, stored)))


def _atomic_add(b: Any, arguments: Any) -> Any:
    """Returns the value before the addition."""
    address, amount = cgutils.unpack_tuple(b, arguments)
    return b.atomic_rmw("add", pointer(b, address, I64), amount, "seq_cst")


def _largest(b: Any, arguments: Any) -> Any:
    """Returns the largest of `count` float32 numbers, of which there is at least one."""
    numbers, count = cgutils.unpack_tuple(b, arguments)
    top = cgutils.alloca_once_value(b, broadcast(b, numbers, I64(0), LANES))
    whole = b.and_(count, I64(-LANES))

    def compare(vector: Any) -> None:
        b.store(b.select(b.fcmp_ordered(">", vector, b.load(top)), vector, b.load(top)), top)

    with cgutils.for_range_slice(b, I64(0), whole, I64(LANES)) as (i, _):
        compare(load(b, numbers, i, FLOAT32, LANES))
    with cgutils.for_range_slice(b, whole, count, I64(1)) as (i, _):
        compare(broadcast(b, numbers, i, LANES))
    return call(b, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, b.load(top))


def _relax(b: Any, give_way: Any) -> None:
    with b.if_else(give_way) as (then, otherwise):
        with then:
            call(b, "solotron_yield", I32)
        with otherwise:
            if X86:
                call(b, "llvm.x86.sse2.pause", ir.VoidType())


float_pointer = _unary(types.CPointer(types.float32), types.int64, lambda b, a: pointer(b, a, F32))
float_from_bits = _unary(types.float32, types.int32, lambda b, bits: b.bitcast(bits, F32))
atomic_read = _unary(
    types.int64, types.int64, lambda b, a: b.load_atomic(pointer(b, a, I64), "seq_cst", 8)
)
atomic_add = _unary(types.int64, types.UniTuple(types.int64, 2), _atomic_add)
integer_pointer = _unary(types.CPointer(types.int64), types.int64, lambda b, a: pointer(b, a, I64))
relax = _unary(types.void, types.boolean, _relax)
largest = _unary(types.float32, types.UniTuple(types.int64, 2), _largest)
