"""The compiler's intermediate representation: a graph of operations on the arrays of one lane.

| `op` | An element of the node is | Its `attribute` |
| --- | --- | --- |
| argument | Passed to the code | The argument's position, or the array itself if the jaxpr holds it |
| constant | One number | The number |
| iota | An affine function of its index | That `Affine` |
| map | An instruction applied to the operands' elements | The instruction |
| reduce | The operands folded along their last axes | The instruction |
| view | An element of the operand | The operand's index, in terms of the node's |
| alias | Whatever the first operand's buffer holds there | |
| swap | The operand's, with its last axis and its lanes changing places | |
| gather | An element of the first operand, at the offset that the second gives | An `Affine` to add to that offset |
| assemble | From the last of several pieces that covers it | The `Piece`s |
| add_to | The first operand's, to whose buffer a piece is added | That `Piece`, alone in a tuple |
| loop | Nothing, since the node stands for the repeating of a body | The `Loop` |
| unsupported | Unknown, which is an error only if a result needs it | The reason |

A uniform alias of a varying array has the lanes as one more axis. A varying alias or `add_to` takes a uniform array's
adjacent elements as vectors.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

FLOAT, INT, UNSIGNED, BOOL = TYPES = tuple(map(np.dtype, ("float32", "int32", "uint32", "bool")))
DOUBLE = np.dtype("float64")
"""A rule may compute in this type, but no operand or result of a primitive may have it."""
DType = np.dtype[Any]
Shape = tuple[int, ...]
_COMPARISONS = ("lt", "le", "eq", "ne")


class UnsupportedError(Exception):
    """Says why there is no generated code for a function."""


def stored_dtype(dtype: DType) -> DType:
    """Gives the type that an array has in memory, where a boolean takes 32 bits."""
    return INT if dtype == BOOL else dtype


class Affine(NamedTuple):
    """An expression such as 8 i + j + 3. Its variables are axes in the graph, and loop counters in later passes."""

    offset: int = 0
    terms: tuple[tuple[Any, int], ...] = ()

    def plus(self, offset: int) -> "Affine":
        return Affine(self.offset + offset, self.terms)

    def substitute(self, index: Sequence["Affine"]) -> "Affine":
        """Puts the entries of an index in the place of the axes."""
        return weighted_sum((index[axis], factor) for axis, factor in self.terms).plus(self.offset)


Index = tuple[Affine, ...]


def variable(name: Any, factor: int = 1) -> Affine:
    return Affine(0, ((name, factor),))


def variables(*expressions: Affine) -> frozenset[Any]:
    return frozenset(name for expression in expressions for name, _ in expression.terms)


def weighted_sum(parts: Iterable[tuple[Affine, int]]) -> Affine:
    offset, factors = 0, Counter[Any]()
    for part, weight in parts:
        offset += weight * part.offset
        for name, factor in part.terms:
            factors[name] += weight * factor
    return Affine(offset, tuple(sorted(term for term in factors.items() if term[1])))


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ravel(index: Iterable[Affine], shape: Sequence[int]) -> Affine:
    """Gives the offset of an element in a row-major array."""
    return weighted_sum(zip(index, strides(shape), strict=True))


def loop_index(shape: Shape, name: str = "") -> Index:
    """Gives each axis a variable: itself, or else a counter of that name. An axis of size 1 needs none."""
    names = (f"{name} {axis}" if name else axis for axis in range(len(shape)))
    return tuple(variable(each) if size > 1 else Affine() for each, size in zip(names, shape, strict=True))


def other_axes(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


@dataclass(frozen=True, eq=False)
class Scope:
    """The body of a loop, or at depth 0 the function itself."""

    depth: int


TOP = Scope(0)


def _operator(instruction: str, reflected: bool = False) -> Callable[["Node", "Operand"], "Node"]:
    return lambda x, y: apply(instruction, y, x) if reflected else apply(instruction, x, y)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An array, and the operation that computes it. Nodes compare by identity, so rules write `equal(x, y)`."""

    op: str
    operands: tuple["Node", ...]
    shape: Shape
    dtype: DType
    attribute: Any
    is_varying: bool
    scope: Scope
    is_const: bool = False
    """Whether it follows from the jaxpr's constants alone, so that XLA would fold it while compiling."""
    id: int = field(default_factory=itertools.count().__next__)
    """Nodes are computed in the order in which they were made."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __neg__(self) -> "Node":
        return apply("neg", self) if self.dtype.kind == "f" else apply("sub", 0, self)

    def __abs__(self) -> "Node":
        return apply("abs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)


Operand = Node | float


class Piece(NamedTuple):
    """A part of an assembled array, and where in that array each of its elements goes."""

    value: Node
    destination: Affine
    dynamic_offset: Node | None = None
    """An offset for each element, which is added to its destination when the code runs."""
    is_added: bool = False
    """Whether it is added to what is there. Lanes that meet at one place are then summed."""

    @property
    def operands(self) -> list[Node]:
        return [self.value, self.dynamic_offset] if self.dynamic_offset else [self.value]

    @property
    def is_scattered(self) -> bool:
        """Whether each lane goes to a place of its own."""
        return bool(self.dynamic_offset and self.dynamic_offset.is_varying)


class Loop(NamedTuple):
    """Repeats a body while the first state is true. After each iteration, every state takes its update."""

    body: Scope
    states: tuple[Node, ...]
    updates: tuple[Node, ...]


def make(op: str, operands: Sequence[Node], shape: Shape, dtype: DType, attribute: Any = None) -> Node:
    """Makes a node in the innermost scope of its operands, which hoists it out of any loop that does not change it."""
    if 0 in shape:
        return constant(0, dtype, shape)
    scope = max((x.scope for x in operands), key=lambda scope: scope.depth, default=TOP)
    is_varying = any(x.is_varying for x in operands)
    is_const = op != "iota" and all(x.is_const for x in operands)
    return Node(op, tuple(operands), tuple(shape), dtype, attribute, is_varying, scope, is_const)


def constant(value: Any, dtype: DType, shape: Shape = ()) -> Node:
    return Node("constant", (), tuple(shape), dtype, np.array(value).astype(dtype).item(), False, TOP, is_const=True)


def iota(shape: Shape, *axes: int) -> Node:
    """Counts 0, 1, 2 and so on along some axes, in row-major order."""
    return make("iota", (), shape, INT, ravel(map(variable, axes), [shape[axis] for axis in axes]))


def view(x: Node, shape: Shape, index: Sequence[Affine]) -> Node:
    """Gives the array whose elements are those of `x` at `index`, which is written in the new array's axes."""
    if x.op == "constant":
        return constant(x.attribute, x.dtype, shape)
    if x.op == "view":
        return view(x.operands[0], shape, [entry.substitute(index) for entry in x.attribute])
    return make("view", [x], shape, x.dtype, tuple(index))


def broadcast(x: Node, shape: Shape, onto: Sequence[int] | None = None) -> Node:
    """Broadcasts an array whose axes go `onto` those axes, or by default onto the first ones."""
    onto = range(x.rank) if onto is None else onto
    if x.shape == tuple(shape) and list(onto) == list(range(len(shape))):
        return x
    return view(x, shape, [variable(axis) if size > 1 else Affine() for axis, size in zip(onto, x.shape, strict=True)])


def apply(instruction: str, *operands: Operand, dtype: DType | None = None) -> Node:
    """Applies an instruction to each element. Numbers take the type of the last node, and sizes of 1 are broadcast."""
    nodes = [x for x in operands if isinstance(x, Node)]
    shape, like = np.broadcast_shapes(*(x.shape for x in nodes)), nodes[-1].dtype
    inputs = [broadcast(x, shape) if isinstance(x, Node) else constant(x, like, shape) for x in operands]
    return make("map", inputs, shape, dtype or (BOOL if instruction in _COMPARISONS else like), instruction)


def where(condition: Node, yes: Operand, no: Operand) -> Node:
    """Selects element by element. Between two plain numbers, the result is a float."""
    if not isinstance(yes, Node) and not isinstance(no, Node):
        no = constant(no, FLOAT)
    return apply("select", condition, yes, no)


def equal(x: Node, y: Operand) -> Node:
    return apply("eq", x, y)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    """Limits an array to a range, and keeps its NaNs."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def convert(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    return apply("ne", x, 0) if dtype == BOOL else apply("convert", x, dtype=dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return apply("bitcast", x, dtype=dtype)


def transpose(x: Node, order: Sequence[int | None]) -> Node:
    """Puts the axes in that order. As in NumPy's indexing, None makes a new axis of size 1."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in order)
    return broadcast(x, shape, [order.index(axis) for axis in range(x.rank)])


def swap(x: Node) -> Node:
    """Has the lanes change places with the last axis, which is as long."""
    return make("swap", [x], x.shape, x.dtype)


def lanes_as_scalars(x: Node, lane: Affine, lanes: int) -> Node:
    """Reads a view of a varying array as scalars, where they lie. `lane` says from which lane each element comes."""
    (source,) = x.operands
    by_lane = Node("alias", (source,), (*source.shape, lanes), x.dtype, None, False, source.scope)
    return view(by_lane, x.shape, [*x.attribute, lane])


def reduce(instruction: str, operands: Sequence[Node], axes: Sequence[int]) -> Node:
    """Folds the operands along some axes. The instruction gets an element of each, and then the accumulator."""
    kept, dtype = other_axes(operands[0].rank, axes), operands[-1].dtype
    operands = [transpose(x, [*kept, *axes]) for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if 0 in shape:
        return constant(identity(instruction, dtype), dtype, shape[: len(kept)])
    return make("reduce", [broadcast(x, shape) for x in operands], shape[: len(kept)], dtype, instruction)


def identity(instruction: str, dtype: DType) -> Any:
    """Gives the result of reducing no elements."""
    if dtype == BOOL:
        return instruction in ("and", "min", "mul")
    low, high = (-math.inf, math.inf) if dtype == FLOAT else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"mul": 1, "and": -1, "max": low, "min": high}.get(instruction, 0)


def whole_piece(x: Node) -> Piece:
    """Gives the piece that fills an array of the same shape with `x`."""
    return Piece(x, ravel(map(variable, range(x.rank)), x.shape))


def window_offset(x: Node) -> Node | None:
    """Gives the offset of a window, which is a gather at one offset that all lanes share, and as cheap as a view."""
    offsets = x.operands[1] if x.op == "gather" else None
    is_window = offsets and offsets.op == "view" and not (offsets.is_varying or offsets.operands[0].shape)
    return offsets.operands[0] if offsets and is_window else None


def is_zero(x: Node) -> bool:
    return bool(x.op == "constant" and x.attribute == 0)


def assemble(pieces: Sequence[Piece], shape: Shape) -> Node:
    operands = [node for piece in pieces for node in piece.operands]
    return make("assemble", operands, shape, operands[0].dtype, tuple(piece for piece in pieces if piece.value.size))
