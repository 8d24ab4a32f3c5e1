"""The compiler's own small language: a graph of operations on the arrays of one run.

| `op` | An element is | `detail` |
| --- | --- | --- |
| argument | Given by the caller | The argument's place |
| constant | One number | The number |
| counter | A linear function of its index | That `Affine` |
| map | An instruction applied to the operands' elements | The instruction |
| view | An element of the operand | The operand's index, in terms of this one |
| alias | Whatever the first operand's memory holds there | |
| take | An element of the first operand, at a position that the second gives | A further `Affine` to add to that |
| reduce | The operands folded along their last axes | The instruction |
| assemble | From the last of several pieces that covers it | The `Piece`s |
| loop | Nothing. The node stands for the repeating of a body | The `Loop` |
| missing | Unknown. It is an error if a result needs it | The reason |
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xorjax.engine.simd.affine import Affine

FLOAT, INT, UNSIGNED, BOOL = TYPES = tuple(map(np.dtype, ("float32", "int32", "uint32", "bool")))
DOUBLE = np.dtype("float64")
"""Only rules use it, between the operands and the result."""
Shape = tuple[int, ...]
_COMPARISONS = ("lt", "le", "eq", "ne")
_numbers = itertools.count()


class UnsupportedError(Exception):
    """Says why there is no generated code for a function."""


@dataclass(frozen=True, eq=False)
class Scope:
    """The body of a loop, or at depth 0 the function itself."""

    depth: int


TOP = Scope(0)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype[Any]
    detail: Any
    varies: bool
    """Whether it may differ between runs. Its elements are then vectors with a lane for each run, and else scalars."""
    scope: Scope
    is_known: bool = False
    """Whether it follows from the jaxpr's constants alone, so that XLA would compute it while compiling."""
    number: int = field(default_factory=_numbers.__next__)
    """Nodes are computed in the order in which they were made."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return apply("neg", self) if self.dtype.kind == "f" else apply("sub", 0, self)

    def __abs__(self) -> "Node":
        return apply("abs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __and__(self, other: "Operand") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return apply("or", self, other)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return apply("le", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("lt", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return apply("le", other, self)


Operand = Node | float


class Piece(NamedTuple):
    """A part of an assembled array."""

    value: Node
    place: Affine
    """Where each of its elements goes."""
    shift: Node | None = None
    """A further offset, known only when the code runs, and the same for all runs."""


class Loop(NamedTuple):
    """Repeats a body while the first state is true. After each round, every state takes its new value."""

    body: Scope
    states: tuple[Node, ...]
    new_values: tuple[Node, ...]


def make(op: str, operands: Sequence[Node], shape: Shape, dtype: np.dtype[Any], detail: Any = None) -> Node:
    """Makes a node in the innermost scope of its operands. So what a loop does not change is computed before it."""
    if 0 in shape:
        return constant(0, dtype, shape)
    scope = max((operand.scope for operand in operands), key=lambda scope: scope.depth, default=TOP)
    varies, is_known = any(x.varies for x in operands), op != "counter" and all(x.is_known for x in operands)
    return Node(op, tuple(operands), tuple(shape), dtype, detail, varies, scope, is_known)


def constant(value: Any, dtype: np.dtype[Any], shape: Shape = ()) -> Node:
    return Node("constant", (), tuple(shape), dtype, np.array(value).astype(dtype).item(), False, TOP, is_known=True)


def counter(formula: Affine, shape: Shape) -> Node:
    return make("counter", (), shape, INT, formula)


def view(x: Node, shape: Shape, index: Sequence[Affine]) -> Node:
    """Gives the array whose elements are those of `x` at `index`, which is written in the new array's axes."""
    if x.op == "constant":
        return constant(x.detail, x.dtype, shape)
    if x.op == "view":
        return view(x.operands[0], shape, [entry.at(index) for entry in x.detail])
    return make("view", [x], shape, x.dtype, tuple(index))


def spread(x: Node, shape: Shape, onto: Sequence[int] | None = None) -> Node:
    """Broadcasts an array. Its axes go `onto` those axes, or by default onto the first ones."""
    onto = range(len(x.shape)) if onto is None else onto
    if x.shape == tuple(shape) and list(onto) == list(range(len(shape))):
        return x
    index = [Affine(0, ((axis, 1),) if size > 1 else ()) for axis, size in zip(onto, x.shape, strict=True)]
    return view(x, shape, index)


def apply(instruction: str, *operands: Operand, dtype: np.dtype[Any] | None = None) -> Node:
    """Applies an instruction to each element. Numbers take the type of the last node, and sizes of 1 are broadcast."""
    nodes = [x for x in operands if isinstance(x, Node)]
    shape, like = np.broadcast_shapes(*(x.shape for x in nodes)), nodes[-1].dtype
    inputs = [spread(x, shape) if isinstance(x, Node) else constant(x, like, shape) for x in operands]
    return make("map", inputs, shape, dtype or (BOOL if instruction in _COMPARISONS else like), instruction)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    """Chooses element by element. Between two plain numbers, the result is a float."""
    if not isinstance(yes, Node) and not isinstance(no, Node):
        no = constant(no, FLOAT)
    return apply("select", condition, yes, no)


def equal(x: Node, y: Operand) -> Node:
    return apply("eq", x, y)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    """Limits an array to a range, and keeps its NaNs."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def convert(x: Node, dtype: np.dtype[Any]) -> Node:
    if x.dtype == dtype:
        return x
    return apply("ne", x, 0) if dtype == BOOL else apply("convert", x, dtype=dtype)


def reinterpret(x: Node, dtype: np.dtype[Any]) -> Node:
    return apply("bitcast", x, dtype=dtype)


def fold(instruction: str, operands: Sequence[Node], axes: Sequence[int]) -> Node:
    """Reduces along some axes of the operands, which have one shape."""
    whole, dtype = operands[0].shape, operands[-1].dtype
    kept = [axis for axis in range(len(whole)) if axis not in axes]
    order = [*kept, *axes]
    shape = tuple(whole[axis] for axis in kept)
    if 0 in whole:
        return constant(neutral(instruction, dtype), dtype, shape)
    onto = [order.index(axis) for axis in range(len(whole))]
    inputs = [spread(x, tuple(whole[axis] for axis in order), onto) for x in operands]
    return make("reduce", inputs, shape, dtype, instruction)


def neutral(instruction: str, dtype: np.dtype[Any]) -> Any:
    """The value from which a reduction starts."""
    if dtype == BOOL:
        return instruction in ("and", "min", "mul")
    low, high = (-math.inf, math.inf) if dtype == FLOAT else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"mul": 1, "and": -1, "max": low, "min": high}.get(instruction, 0)


def assemble(pieces: Sequence[Piece], shape: Shape) -> Node:
    operands = [node for piece in pieces for node in (piece.value, piece.shift) if node]
    return make("assemble", operands, shape, operands[0].dtype, tuple(piece for piece in pieces if piece.value.size))


def copy(x: Node, scope: Scope, varies: bool) -> Node:
    """Gives an array anew, computed in that scope."""
    return Node("map", (x,), x.shape, x.dtype, "copy", varies, scope)


def alias(x: Node, scope: Scope, *after: Node) -> Node:
    """Gives what an array's memory holds in that scope, once the nodes `after` are done."""
    return Node("alias", (x, *after), x.shape, x.dtype, None, x.varies, scope)


def needed_for(results: Sequence[Node]) -> list[Node]:
    """Lists the nodes on which the results depend, in the order in which they are computed."""
    found, waiting = set(results), list(results)
    while waiting:
        new = set(waiting.pop().operands) - found
        found |= new
        waiting += new
    nodes = sorted(found, key=lambda node: node.number)
    for node in nodes:
        if node.op == "missing":
            raise UnsupportedError(node.detail)
    return nodes
