"""Builds the text of an LLVM function, and selects the instructions for the graph's operations on elements.

Pointers are written with their types, which both the old LLVM of Colab's llvmlite and the newest can read.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xorjax.engine.simd.graph import BOOL, DOUBLE, FLOAT, INT, UNSIGNED, Affine, Index, Node, stored_dtype, variable

_SCALARS = {FLOAT: "float", DOUBLE: "double", INT: "i32", UNSIGNED: "i32", BOOL: "i1"}
# Each has its opcode for floats, for signed integers, and for the rest.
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


class ElementType(NamedTuple):
    """The type of one element of an array, which prints as LLVM writes it. With one lane it is a scalar."""

    dtype: np.dtype
    lanes: int = 1

    def __str__(self) -> str:
        return f"<{self.lanes} x {_SCALARS[self.dtype]}>" if self.lanes > 1 else _SCALARS[self.dtype]

    @property
    def in_memory(self) -> str:
        return str(ElementType(stored_dtype(self.dtype), self.lanes))

    @property
    def intrinsic_suffix(self) -> str:
        return (f"v{self.lanes}" if self.lanes > 1 else "") + {FLOAT: "f32", DOUBLE: "f64"}.get(self.dtype, "i32")


class IRBuilder:
    """The body of a function, as it is being written. A value is the text that names it, such as "%v7"."""

    def __init__(self) -> None:
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self.available: dict[Any, str] = {}
        """The values that can be reused here. Those made inside a loop are forgotten at its end."""
        self._block = "entry"
        self._ids = itertools.count()

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._ids)}"

    def emit(self, instruction: str) -> None:
        self.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Emits an instruction, and gives its result."""
        name = self.new_name("%v")
        self.emit(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Does the same as `assign`, but reuses the result of an equal instruction if one is available."""
        if (name := self.available.get(instruction)) is None:
            name = self.available[instruction] = self.assign(instruction)
        return name

    def start_block(self, label: str, terminator: str) -> None:
        """Ends the current block with that instruction, and starts another."""
        self.lines += [terminator, f"{label}:"]
        self._block = label

    def evaluate(self, expression: Affine) -> str:
        """Computes an expression whose variables are values of type i64."""
        total = str(expression.offset)
        for name, factor in expression.terms:
            term = name if factor == 1 else self.pure(f"mul nsw i64 {name}, {factor}")
            total = term if total == "0" else self.pure(f"add nsw i64 {total}, {term}")
        return total

    def address(self, type_: str, pointer: str, offset: Affine) -> str:
        """Gives an element's address. Its constant part comes last, so that a tile's elements share the rest."""
        for step in (self.evaluate(Affine(0, offset.terms)), str(offset.offset)):
            pointer = pointer if step == "0" else self.pure(f"getelementptr {type_}, {type_}* {pointer}, i64 {step}")
        return pointer

    @contextlib.contextmanager
    def loops(self, counts: Sequence[int], carried: list[str] | None = None, type_: str = "") -> Iterator[Index]:
        """Emits nested loops around the `with` block, and gives their counters.

        The block may replace the values in `carried`, which have that type, to pass them to the next iteration.
        """
        with contextlib.ExitStack() as stack:
            loops = (self._loop(count, carried or [], type_) for count in counts)
            yield tuple(map(stack.enter_context, loops))

    @contextlib.contextmanager
    def _loop(self, count: int, carried: list[str], type_: str) -> Iterator[Affine]:
        if count == 1:
            yield Affine()
            return
        before, loop, after = self._block, self.new_name("loop"), self.new_name("after")
        self.start_block(loop, f"br label %{loop}")
        counter, phis, header = self.new_name("%i"), [self.new_name("%c") for _ in carried], len(self.lines)
        initial, carried[:] = list(carried), phis
        outside, self.available = self.available, dict(self.available)
        yield variable(counter)
        self.available = outside

        next_counter = self.assign(f"add nuw nsw i64 {counter}, 1")
        merges = [("i64", counter, "0", next_counter), *zip(itertools.repeat(type_), phis, initial, carried)]
        self.lines[header:header] = [
            f"{name} = phi {of} [{first}, %{before}], [{later}, %{self._block}]" for of, name, first, later in merges
        ]
        continues = self.assign(f"icmp ne i64 {next_counter}, {count}")
        self.start_block(after, f"br i1 {continues}, label %{loop}, label %{after}")


def literal(value: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", value).hex()
    return str(bool(value)).lower() if dtype == BOOL else str(np.array(value).astype(INT))


def splat(ir: IRBuilder, scalar: str, type_: ElementType) -> str:
    """Puts a scalar in every lane."""
    if type_.lanes == 1:
        return scalar
    first = ir.pure(f"insertelement {type_} undef, {_SCALARS[type_.dtype]} {scalar}, i32 0")
    return ir.pure(f"shufflevector {type_} {first}, {type_} undef, <{type_.lanes} x i32> zeroinitializer")


def load(ir: IRBuilder, address: str, type_: ElementType) -> str:
    stored = type_.in_memory
    return from_memory(ir, ir.pure(f"load {stored}, {stored}* {address}, align 4"), type_)


def from_memory(ir: IRBuilder, loaded: str, type_: ElementType) -> str:
    return ir.pure(f"icmp ne {type_.in_memory} {loaded}, zeroinitializer") if type_.dtype == BOOL else loaded


def store(ir: IRBuilder, value: str, address: str, type_: ElementType) -> None:
    stored = type_.in_memory
    value = ir.pure(f"zext {type_} {value} to {stored}") if type_.dtype == BOOL else value
    ir.emit(f"store {stored} {value}, {stored}* {address}, align 4")


def add_to(ir: IRBuilder, value: str, address: str, type_: ElementType) -> None:
    # An earlier load is not reused, since the address may have been written since.
    before = ir.assign(f"load {type_}, {type_}* {address}, align 4")
    store(ir, ir.assign(f"{'fadd' if type_.dtype == FLOAT else 'add'} {type_} {before}, {value}"), address, type_)


def extract(ir: IRBuilder, vector: str, type_: ElementType, lane: int) -> str:
    return ir.pure(f"extractelement {type_} {vector}, i32 {lane}")


def _shuffle(ir: IRBuilder, first: str, second: str, type_: ElementType, lanes: Iterable[int]) -> str:
    """Picks these lanes of two vectors, whose lanes are numbered through."""
    mask = ", ".join(f"i32 {lane}" for lane in lanes)
    return ir.pure(f"shufflevector {type_} {first}, {type_} {second}, <{type_.lanes} x i32> <{mask}>")


def _halves(lanes: int) -> list[int]:
    return [lanes >> level for level in range(1, lanes.bit_length())]


def sum_of_lanes(ir: IRBuilder, vector: str, type_: ElementType) -> str:
    for half in _halves(type_.lanes):
        partners = _shuffle(ir, vector, vector, type_, (lane ^ half for lane in range(type_.lanes)))
        vector = ir.pure(f"fadd {type_} {vector}, {partners}")
    return extract(ir, vector, type_, 0)


def transposed(ir: IRBuilder, rows: Sequence[str], type_: ElementType) -> list[str]:
    """Transposes a square of vectors, by exchanging its off-diagonal blocks at every size."""
    size = type_.lanes
    for half in _halves(size):
        upper = [size + lane - half if lane & half else lane for lane in range(size)]
        lower = [lane + half for lane in upper]
        rows = [_shuffle(ir, rows[i & ~half], rows[i | half], type_, lower if i & half else upper) for i in range(size)]
    return list(rows)


def compute(ir: IRBuilder, node: Node, operands: Sequence[str], lanes: int) -> str:
    """Emits the instruction of a map, or one step of a reduction, whose last operand is then its accumulator."""
    name, type_ = node.attribute, ElementType(node.operands[-1].dtype, lanes)
    is_float = type_.dtype.kind == "f"

    def binary(name: str, x: str, y: str) -> str:
        # A sum of booleans is true if any is, but LLVM would add them modulo 2.
        opcodes = _BINARY["or" if (name, type_.dtype) == ("add", BOOL) else name]
        return ir.pure(f"{opcodes[0 if is_float else 1 if type_.dtype == INT else 2]} {type_} {x}, {y}")

    if name in _BINARY:
        return binary(name, *operands)
    if name == "fma" and not is_float:
        return binary("add", binary("mul", *operands[:2]), operands[2])
    if name in _INTRINSICS:
        return _intrinsic(ir, f"{_INTRINSICS[name]}.{type_.intrinsic_suffix}", type_, type_, operands)
    mask = ElementType(BOOL, lanes)
    if name in ("max", "min"):
        x, y = operands
        wins = binary("lt", y, x) if name == "max" else binary("lt", x, y)
        if is_float:
            wins = ir.pure(f"or {mask} {wins}, {binary('ne', x, x)}")
        name, operands = "select", (wins, x, y)
    if name == "select":
        return ir.pure(f"select {mask} {operands[0]}, {type_} {operands[1]}, {type_} {operands[2]}")
    (x,) = operands
    return ir.pure(f"fneg {type_} {x}") if name == "neg" else _cast(ir, name, x, type_, ElementType(node.dtype, lanes))


def _cast(ir: IRBuilder, name: str, x: str, old: ElementType, new: ElementType) -> str:
    """Emits a "copy", a "bitcast" or a "convert"."""
    if _SCALARS[old.dtype] == _SCALARS[new.dtype]:
        return x
    if name == "convert" and old.dtype.kind == new.dtype.kind == "f":
        name = "fpext" if new.dtype == DOUBLE else "fptrunc"
    elif name == "convert" and old.dtype.kind == "f":
        # As in XLA, a float that is too large gives the largest integer, and NaN gives zero.
        saturating = "fptosi.sat" if new.dtype == INT else "fptoui.sat"
        return _intrinsic(ir, f"{saturating}.{new.intrinsic_suffix}.{old.intrinsic_suffix}", new, old, [x])
    elif name == "convert":
        name = "zext" if new.dtype.kind != "f" else "sitofp" if old.dtype == INT else "uitofp"
    return ir.pure(f"{name} {old} {x} to {new}")


def _intrinsic(ir: IRBuilder, name: str, result: ElementType, type_: ElementType, operands: Sequence[str]) -> str:
    ir.declarations.add(f"declare {result} @llvm.{name}({', '.join([str(type_)] * len(operands))})")
    return ir.pure(f"call {result} @llvm.{name}({', '.join(f'{type_} {x}' for x in operands)})")
