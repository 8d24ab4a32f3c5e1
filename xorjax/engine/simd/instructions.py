"""The LLVM instructions for the graph's operations on single elements."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from xorjax.engine.simd.graph import BOOL, DOUBLE, FLOAT, INT, UNSIGNED, Node
from xorjax.engine.simd.ir import Function

_SCALARS = {FLOAT: "float", DOUBLE: "double", INT: "i32", UNSIGNED: "i32", BOOL: "i1"}
# For floats, signed integers, and the rest.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "and": ("and",) * 3,
    "or": ("or",) * 3,
    "xor": ("xor",) * 3,
    "shift_left": ("shl",) * 3,
    "shift_right_logical": ("lshr",) * 3,
    "shift_right_arithmetic": ("ashr",) * 3,
}
_INTRINSICS = {"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint"}


def type_of(dtype: np.dtype[Any], lanes: int) -> str:
    """An element's type in a register. With one lane it is a scalar."""
    return f"<{lanes} x {_SCALARS[dtype]}>" if lanes > 1 else _SCALARS[dtype]


def stored_type(dtype: np.dtype[Any], lanes: int) -> str:
    """An element's type in memory, where a boolean has 32 bits."""
    return type_of(INT if dtype == BOOL else dtype, lanes)


def literal(value: Any, dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", value).hex()
    return str(bool(value)).lower() if dtype == BOOL else str(np.array(value).astype(INT))


def in_every_lane(code: Function, value: str, dtype: np.dtype[Any], lanes: int) -> str:
    if lanes == 1:
        return value
    vector = type_of(dtype, lanes)
    first = code.value(f"insertelement {vector} undef, {_SCALARS[dtype]} {value}, i32 0")
    return code.value(f"shufflevector {vector} {first}, {vector} undef, <{lanes} x i32> zeroinitializer")


def load(code: Function, address: str, dtype: np.dtype[Any], lanes: int) -> str:
    kind = stored_type(dtype, lanes)
    return from_stored(code, code.value(f"load {kind}, {kind}* {address}, align 4"), dtype, lanes)


def from_stored(code: Function, value: str, dtype: np.dtype[Any], lanes: int) -> str:
    return code.value(f"icmp ne {stored_type(dtype, lanes)} {value}, zeroinitializer") if dtype == BOOL else value


def store(code: Function, value: str, address: str, dtype: np.dtype[Any], lanes: int) -> None:
    kind = stored_type(dtype, lanes)
    value = code.value(f"zext {type_of(BOOL, lanes)} {value} to {kind}") if dtype == BOOL else value
    code.do(f"store {kind} {value}, {kind}* {address}, align 4")


def compute(code: Function, node: Node, operands: Sequence[str], lanes: int) -> str:
    """Writes the instruction of a map, or one round of a reduction, whose last operand is then its running value."""
    name, dtype = node.detail, node.operands[-1].dtype
    kind, mask = type_of(dtype, lanes), type_of(BOOL, lanes)
    if name in _BINARY:
        return _binary(code, name, dtype, lanes, *operands)
    if name == "fma" and dtype.kind != "f":
        x, y, total = operands
        return _binary(code, "add", dtype, lanes, _binary(code, "mul", dtype, lanes, x, y), total)
    if name in _INTRINSICS:
        return _intrinsic(code, f"{_INTRINSICS[name]}.{_suffix(dtype, lanes)}", kind, kind, operands)
    if name in ("max", "min"):
        x, y = operands
        wins = _binary(code, "lt", dtype, lanes, *((y, x) if name == "max" else (x, y)))
        if dtype.kind == "f":
            wins = code.value(f"or {mask} {wins}, {_binary(code, 'ne', dtype, lanes, x, x)}")
        name, operands = "select", (wins, x, y)
    if name == "select":
        return code.value(f"select {mask} {operands[0]}, {kind} {operands[1]}, {kind} {operands[2]}")
    (x,) = operands
    if name == "neg":
        return code.value(f"fneg {kind} {x}")
    if kind == type_of(node.dtype, lanes):
        return x
    return _cast(code, name, x, dtype, node.dtype, lanes)


def _binary(code: Function, name: str, dtype: np.dtype[Any], lanes: int, x: str, y: str) -> str:
    # A sum of booleans is true if any is, but LLVM would add them modulo 2.
    name = "or" if (name, dtype) == ("add", BOOL) else name
    instruction = _BINARY[name][0 if dtype.kind == "f" else 1 if dtype == INT else 2]
    return code.value(f"{instruction} {type_of(dtype, lanes)} {x}, {y}")


def _cast(code: Function, name: str, x: str, old: np.dtype[Any], new: np.dtype[Any], lanes: int) -> str:
    source, target = type_of(old, lanes), type_of(new, lanes)
    if name == "convert" and old.kind == new.kind == "f":
        name = "fpext" if new == DOUBLE else "fptrunc"
    elif name == "convert" and old.kind == "f":
        # As in XLA, a float that is too large gives the largest integer, and NaN gives zero.
        saturating = f"fpto{'s' if new == INT else 'u'}i.sat.{_suffix(new, lanes)}.{_suffix(old, lanes)}"
        return _intrinsic(code, saturating, target, source, [x])
    elif name == "convert":
        name = "zext" if new.kind != "f" else "sitofp" if old == INT else "uitofp"
    return code.value(f"{name} {source} {x} to {target}")


def _suffix(dtype: np.dtype[Any], lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + {FLOAT: "f32", DOUBLE: "f64"}.get(dtype, "i32")


def _intrinsic(code: Function, name: str, result: str, kind: str, operands: Sequence[str]) -> str:
    code.declarations.add(f"declare {result} @llvm.{name}({', '.join([kind] * len(operands))})")
    return code.value(f"call {result} @llvm.{name}({', '.join(f'{kind} {x}' for x in operands)})")
