"""The rules for JAX's primitives that rearrange elements, in a way that is known before the code runs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from xorjax.engine.simd.affine import axes, position, variable
from xorjax.engine.simd.graph import Node, Piece, Shape, assemble, constant, convert, counter, make, spread, view


def reshape(x: Node, shape: Shape) -> Node:
    """Gives a view if axes are only split. Where some are merged, the array has to lie in memory."""
    index, axis = [], 0
    for size in x.shape:
        first = axis
        while math.prod(shape[first:axis]) < size:
            axis += 1
        if math.prod(shape[first:axis]) != size:
            return make("alias", [x], shape, x.dtype)
        index.append(position(axes(axis)[first:], shape[first:axis]))
    return view(x, shape, index)


def part_of(x: Node, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None) -> Node:
    steps = steps or [1] * len(shape)
    return view(x, shape, [variable(axis, steps[axis]).plus(start) for axis, start in enumerate(starts)])


def placed(x: Node, starts: Sequence[int], whole: Shape, steps: Sequence[int] | None = None) -> Piece:
    """Makes an array a piece of a larger one."""
    steps = steps or [1] * len(whole)
    return Piece(x, position([variable(axis, steps[axis]).plus(start) for axis, start in enumerate(starts)], whole))


def _with(values: Sequence[int], axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _without(values: Sequence[int], dropped: Sequence[int]) -> Shape:
    return tuple(value for axis, value in enumerate(values) if axis not in dropped)


def transpose(x: Node, permutation: Sequence[int]) -> Node:
    shape = tuple(x.shape[axis] for axis in permutation)
    return spread(x, shape, [list(permutation).index(axis) for axis in range(len(shape))])


def _reshape(x: Node, new_sizes: Shape, dimensions: Sequence[int] | None, **_: Any) -> Node:
    return reshape(x if dimensions is None else transpose(x, dimensions), new_sizes)


def _slice(x: Node, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Node:
    ranges = map(range, start_indices, limit_indices, strides or itertools.repeat(1))
    return part_of(x, start_indices, tuple(map(len, ranges)), strides)


def _split(x: Node, sizes: Sequence[int], axis: int) -> list[Node]:
    corner, starts = [0] * len(x.shape), itertools.accumulate(map(int, sizes[:-1]), initial=0)
    parts = zip(starts, map(int, sizes), strict=True)
    return [part_of(x, _with(corner, axis, start), _with(x.shape, axis, size)) for start, size in parts]


def _concatenate(*parts: Node, dimension: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    *starts, total = itertools.accumulate((part.shape[dimension] for part in parts), initial=0)
    shape, corner = _with(parts[0].shape, dimension, total), [0] * len(parts[0].shape)
    pieces = [placed(part, _with(corner, dimension, start), shape) for part, start in zip(parts, starts, strict=True)]
    return assemble(pieces, shape)


def _stack(*parts: Node, axis: int) -> Node:
    return _concatenate(*(reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts), dimension=axis)


def _unstack(x: Node, axis: int) -> list[Node]:
    return [reshape(part, _without(x.shape, [axis])) for part in _split(x, [1] * x.shape[axis], axis)]


def _tile(x: Node, reps: Sequence[int]) -> Node:
    pairs = list(zip(reps, x.shape, strict=True))
    copies = spread(x, tuple(itertools.chain(*pairs)), range(1, 2 * len(pairs), 2))
    return reshape(copies, tuple(map(math.prod, pairs)))


def _reverse(x: Node, dimensions: Sequence[int]) -> Node:
    starts = [size - 1 if axis in dimensions else 0 for axis, size in enumerate(x.shape)]
    return part_of(x, starts, x.shape, [-1 if axis in dimensions else 1 for axis in range(len(x.shape))])


def pad(x: Node, filler: Node, padding_config: Sequence[tuple[int, int, int]]) -> Node:
    """Pads by what is positive, and then cuts off what is negative."""
    starts, steps, larger, cuts, shape = [], [], [], [], []
    for size, (before, after, between) in zip(x.shape, padding_config, strict=True):
        inner = size + max(size - 1, 0) * between
        starts.append(max(before, 0))
        steps.append(between + 1)
        larger.append(max(before, 0) + inner + max(after, 0))
        cuts.append(max(-before, 0))
        shape.append(before + inner + after)
    whole = tuple(map(int, larger))
    pieces = [placed(spread(filler, whole), [0] * len(whole), whole), placed(x, starts, whole, steps)]
    return part_of(assemble(pieces, whole), cuts, tuple(shape))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("copy", "device_put", "name", "optimization_barrier", "stop_gradient"), lambda *operands, **_: list(operands)
    ),
    "broadcast_in_dim": lambda x, shape, broadcast_dimensions, **_: spread(x, shape, broadcast_dimensions),
    "concatenate": _concatenate,
    "empty": lambda dtype, shape, **_: constant(0, dtype, shape),
    "iota": lambda dtype, shape, dimension, **_: convert(counter(variable(dimension), shape), dtype),
    "pad": pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda x, dimensions: reshape(x, _without(x.shape, dimensions)),
    "stack": _stack,
    "tile": _tile,
    "transpose": transpose,
    "unstack": _unstack,
}
