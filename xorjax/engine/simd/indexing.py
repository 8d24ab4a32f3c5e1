"""The rules for JAX's primitives that read or write at computed positions. No position can lie outside its array."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.lax import GatherScatterMode

from xorjax.engine.simd.affine import Affine, axes, position, strides, variable, weighted_sum
from xorjax.engine.simd.graph import (
    BOOL,
    INT,
    Node,
    Shape,
    UnsupportedError,
    apply,
    assemble,
    clip,
    constant,
    convert,
    counter,
    equal,
    fold,
    make,
    neutral,
    spread,
    view,
    where,
)
from xorjax.engine.simd.shaping import placed

Starts = Mapping[int, Node]
"""Where a window starts, along some axes of an array."""


def _clipped(starts: Starts, whole: Shape, window: Sequence[int]) -> Starts:
    """Moves a window so that it lies inside the array."""
    return {axis: convert(clip(start, 0, whole[axis] - window[axis]), INT) for axis, start in starts.items()}


def _offset(starts: Starts, whole: Shape) -> Node:
    return sum((start * strides(whole)[axis] for axis, start in starts.items()), constant(0, INT))


def _all(conditions: Sequence[Node]) -> Node:
    return functools.reduce(operator.and_, conditions) if conditions else constant(True, BOOL)


def _columns(indices: Node, of_axes: Sequence[int]) -> Starts:
    """Splits the last axis of a gather's or a scatter's indices."""
    rows = indices.shape[:-1]
    return {axis: view(indices, rows, (*axes(len(rows)), Affine(column))) for column, axis in enumerate(of_axes)}


def window_of(x: Node, starts: Starts, sizes: Shape) -> Node:
    offset = _offset(_clipped(starts, x.shape, sizes), x.shape)
    return make("take", [x, spread(offset, sizes)], sizes, x.dtype, position(axes(len(sizes)), x.shape))


def with_window(x: Node, starts: Starts, new: Node) -> Node:
    """Replaces a window of an array."""
    if not new.size:
        return x
    starts, corner = _clipped(starts, x.shape, new.shape), [0] * len(x.shape)
    if any(start.varies for start in starts.values()):
        # Each run writes elsewhere, so every element has to ask whether it is meant.
        inside, values = _seen_from(x.shape, new, starts, dict(enumerate(range(len(x.shape)))), Affine())
        return where(inside, values, x)
    piece = placed(new, corner, x.shape)._replace(shift=_offset(starts, x.shape))
    return assemble([placed(x, corner, x.shape), piece], x.shape)


def _gather(
    x: Node, indices: Node, dimension_numbers: Any, slice_sizes: Shape, mode: Any, fill_value: Any, **_: Any
) -> Node:
    numbers, rows = dimension_numbers, indices.shape[:-1]
    hidden = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_axes = [axis for axis in range(len(x.shape)) if axis not in hidden]
    rank = len(rows) + len(window_axes)
    row_axes = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    sizes = dict(zip(row_axes, rows, strict=True))
    sizes |= {own: slice_sizes[axis] for own, axis in zip(numbers.offset_dims, window_axes, strict=True)}
    shape = tuple(sizes[axis] for axis in range(rank))

    # The axis of the result that moves along each axis of `x`.
    movers = dict(zip(window_axes, numbers.offset_dims, strict=True))
    for axis, row_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        movers[axis] = row_axes[row_axis]
    within = weighted_sum((variable(own), strides(x.shape)[axis]) for axis, own in movers.items())

    asked = _columns(indices, numbers.start_index_map)
    starts = _clipped(asked, x.shape, slice_sizes)
    offset = spread(spread(_offset(starts, x.shape), rows), shape, row_axes)
    taken = make("take", [x, offset], shape, x.dtype, within)
    if mode != GatherScatterMode.FILL_OR_DROP:
        return taken
    fits = _all([equal(starts[axis], convert(asked[axis], INT)) for axis in asked])
    return where(spread(spread(fits, rows), shape, row_axes), taken, fill_value)


def _scatter(
    instruction: str,
    x: Node,
    indices: Node,
    updates: Node,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    **_: Any,
) -> Node:
    """Has every element of `x` look through all the updates, since each run may write elsewhere.

    The instruction combines an element with its updates. With "select", the last update replaces it.
    """
    if instruction == "select" and update_jaxpr is not None:
        raise UnsupportedError("there is no rule for `.at[].apply`")
    if not updates.size:
        return x
    numbers, rows, rank = dimension_numbers, indices.shape[:-1], len(x.shape)
    hidden = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_axes = dict(zip((a for a in range(rank) if a not in hidden), numbers.update_window_dims, strict=True))
    window = [updates.shape[window_axes[axis]] if axis in window_axes else 1 for axis in range(rank)]

    # The axes of `x`, and then the rows of `indices`. A row axis that is a batch axis of `x` is not searched.
    batch_axes = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    shape = (*x.shape, *(1 if axis in batch_axes else size for axis, size in enumerate(rows)))
    onto = [batch_axes.get(axis, rank + axis) for axis in range(len(rows))]
    row_axes = [axis for axis in range(len(updates.shape)) if axis not in numbers.update_window_dims]
    row = weighted_sum((variable(own), strides(updates.shape)[axis]) for own, axis in zip(onto, row_axes, strict=True))

    asked = _columns(indices, numbers.scatter_dims_to_operand_dims)
    starts = {axis: constant(0, INT, rows) for axis in window_axes if window[axis] < x.shape[axis]}
    starts |= {axis: constant(0, INT, rows) for axis in numbers.inserted_window_dims}
    starts |= _clipped(asked, x.shape, window)
    if mode != GatherScatterMode.CLIP:
        # A window that does not fit is dropped, by moving it past the end.
        for axis, start in asked.items():
            starts[axis] = where(equal(starts[axis], convert(start, INT)), starts[axis], x.shape[axis])
    # Whether an element is meant does not change along an axis that the window covers whole.
    narrow = tuple(1 if axis in window_axes and axis not in starts else size for axis, size in enumerate(shape))
    starts = {axis: spread(start, narrow, onto) for axis, start in starts.items()}

    inside, values = _seen_from(shape, updates, starts, window_axes, row)
    searched = range(rank, len(shape))
    if instruction == "select":
        return where(fold("or", [inside], searched), fold("select", [inside, values], searched), x)
    # Negative zero is what adds nothing to any float.
    updates = where(inside, values, neutral(instruction, x.dtype) or -0.0)
    return apply(instruction, x, fold(instruction, [updates], searched))


def _seen_from(
    shape: Shape, updates: Node, starts: Starts, window_axes: Mapping[int, int], row: Affine
) -> tuple[Node, Node]:
    """Gives for each element whether it lies in the window that is written, and the update that it then gets.

    `window_axes` has the axis of `updates` for each axis along which the window extends.
    `row` is where the window's values start in `updates`.
    """
    conditions, steps, within = [], {}, row
    for axis, start in starts.items():
        own = counter(variable(axis), start.shape or shape)
        size = updates.shape[window_axes[axis]] if axis in window_axes else 1
        conditions.append(equal(own, start) if size == 1 else (own >= start) & (own < start + size))
        if size > 1:
            steps[window_axes[axis]] = clip(own - start, 0, size - 1)
    for axis in window_axes.keys() - starts.keys():
        within = weighted_sum([(within, 1), (variable(axis), strides(updates.shape)[window_axes[axis]])])
    values = make("take", [updates, spread(_offset(steps, updates.shape), shape)], shape, updates.dtype, within)
    return spread(_all(conditions), shape), values


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": lambda x, *starts, slice_sizes: window_of(x, dict(enumerate(starts)), slice_sizes),
    "dynamic_update_slice": lambda x, new, *starts: with_window(x, dict(enumerate(starts)), new),
    "gather": _gather,
    "scatter": functools.partial(_scatter, "select"),
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in ("add", "mul", "max", "min")},
}
