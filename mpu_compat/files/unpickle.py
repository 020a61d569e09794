"""A pickle reader that builds data and nothing else.

It interprets the opcodes itself, so no name in a file is ever imported or called. Tensors become
`StoredTensor`s, a few containers become plain ones, and any other object an inert `Foreign`.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from mpu_compat.files.stored import StoredTensor

MAX_OPERATIONS = 4_000_000

STORAGE_TYPES = {
    f"torch.{name}Storage": dtype
    for name, dtype in {
        "Double": torch.float64,
        "Float": torch.float32,
        "Half": torch.float16,
        "BFloat16": torch.bfloat16,
        "Long": torch.int64,
        "Int": torch.int32,
        "Short": torch.int16,
        "Char": torch.int8,
        "Byte": torch.uint8,
        "Bool": torch.bool,
        "ComplexFloat": torch.complex64,
        "ComplexDouble": torch.complex128,
    }.items()
}


@dataclass(eq=False, repr=False)
class Foreign:
    """An inert stand-in for a global that a pickle names, or for the result of calling one."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _key(value: Any, nested: bool = False) -> Any:
    """Replaces dict keys that could make hashing very slow: nested tuples and huge integers."""
    if isinstance(value, tuple) and not nested and len(value) <= 16:
        return tuple(_key(item, nested=True) for item in value)
    if isinstance(value, tuple) or (isinstance(value, int) and value.bit_length() > 64):
        return Foreign("an oversized key")
    return value


def _tensor(storage: Any, offset: Any, shape: Any, stride: Any, *_: Any) -> StoredTensor:
    return StoredTensor(storage, offset, tuple(shape[:17]), tuple(stride[:17]))


def _first(value: Any, *_: Any) -> Any:
    return value


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda pairs=(): {_key(k): v for k, v in pairs},
    "torch.Size": _first,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": lambda build, kind, args, state: _tensor(*args[:4]),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERAL_ENDINGS = ("INT", "INT1", "INT2", "LONG", "LONG1", "LONG4", "FLOAT", "STRING", "UNICODE")
_LITERALS = {
    op.name
    for op in pickletools.opcodes
    if op.name.endswith((*_LITERAL_ENDINGS, "UNICODE8", "BYTES", "BYTES8", "BYTEARRAY8"))
}


def is_understood(name: str) -> bool:
    """Whether this reader has its own meaning for a name; all others are ignored."""
    return name in _BUILDERS or name in STORAGE_TYPES


class Unpickler:
    """Raises ValueError for any malformed pickle. `imports` collects the names that it cites."""

    def __init__(self, persistent_load: Callable[[Any], Any] = lambda reference: None) -> None:
        self.imports: set[str] = set()
        self._persistent_load = persistent_load
        self._budget = MAX_OPERATIONS

    def load(self, file: IO[bytes]) -> Any:
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks under each open MARK
        self._memo: dict[int, Any] = {}
        try:
            for opcode, argument, _ in pickletools.genops(file):
                self._spend(1)
                self._step(opcode.name, argument)
            return self._stack.pop()
        except (LookupError, TypeError, AttributeError, OverflowError, Warning) as error:
            raise ValueError(f"its pickle is malformed: {type(error).__name__}") from None

    def _spend(self, operations: int) -> None:
        self._budget -= operations
        if self._budget < 0:
            raise ValueError(f"its pickle is past the limit of {MAX_OPERATIONS:,} operations")

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _step(self, op: str, argument: Any) -> None:
        match op:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[_key(argument)] = self._stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self._stack[-1]
            case "MARK":
                self._outer.append(self._stack)
                self._stack = []
            case "POP" if self._stack:
                self._stack.pop()
            case "POP" | "POP_MARK":
                self._since_mark()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if op == "APPEND" else self._since_mark()
                if not isinstance(self._stack[-1], Foreign):
                    self._stack[-1].extend(items if isinstance(self._stack[-1], list) else None)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if op == "SETITEM" else self._since_mark()
                target = self._stack[-1]
                (target.items if isinstance(target, Foreign) else target).update(_pairs(items))
            case "BUILD":
                state = self._stack.pop()
                if isinstance(self._stack[-1], Foreign):
                    self._stack[-1].state = state
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(op, argument)  # may swap the stack, so look that up after
                self._stack.append(value)

    def _value(self, op: str, argument: Any) -> Any:
        if op in _LITERALS:
            return argument
        if op in _CONSTANTS:
            return _CONSTANTS[op]
        if op in _TUPLES:
            return tuple(self._pop(_TUPLES[op]))
        match op:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "DUP":
                return self._stack[-1]
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE" | "FROZENSET":
                return tuple(self._since_mark())
            case "LIST":
                return self._since_mark()
            case "DICT":
                return dict(_pairs(self._since_mark()))
            case "GLOBAL":
                return self._name(argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._name(self._pop(2))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self._call(*self._pop(3 if op == "NEWOBJ_EX" else 2)[:2])
            case "INST":
                return self._call(self._name(argument.split(" ", 1)), tuple(self._since_mark()))
            case "OBJ":
                items = self._since_mark()
                return self._call(items[0], tuple(items[1:]))
            case "BINPERSID":
                return self._persistent_load(self._stack.pop())
        raise ValueError(f"its pickle uses {op}, which torch.save never writes")

    def _name(self, parts: list[str]) -> Foreign:
        name = ".".join(part[:200] for part in parts)
        self.imports.add(name)
        return Foreign(name)

    def _call(self, function: Foreign, args: tuple[Any, ...]) -> Any:
        if not isinstance(function, Foreign) or not isinstance(args, tuple):
            raise TypeError
        if function.name not in _BUILDERS:
            return Foreign(function.name, args)
        self._spend(len(args) + sum(len(a) for a in args if hasattr(a, "__len__")))
        return _BUILDERS[function.name](*args)


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(map(_key, items[::2]), items[1::2])
