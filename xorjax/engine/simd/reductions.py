"""The rules for the primitives that combine elements. Products, convolutions and pools all reduce a view."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from xorjax.engine.simd import graph, indexing
from xorjax.engine.simd.columns import Filling, product_by_columns
from xorjax.engine.simd.graph import Node, Shape, broadcast, convert, identity, iota, other_axes, reduce, where

# So many independent sums keep a CPU busy, and so many terms of a product stay in its first cache.
_ENOUGH_SUMS, _CACHED_TERMS = 8, 256
_CUMULATED_BLOCK = 16

Padding = Sequence[tuple[int, int]]


def _reduce(instruction: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    long_axes = [axis for axis in axes if x.shape[axis] >= _ENOUGH_SUMS]
    if len(long_axes) > 1 and math.prod(x.shape[axis] for axis in other_axes(x.rank, axes)) < _ENOUGH_SUMS:
        # Each step of a sum waits for the one before it, so a few long sums are first cut into many short ones.
        last, kept = max(long_axes), other_axes(x.rank, axes)
        x = graph.transpose(x, [*kept, last, *(axis for axis in axes if axis != last)])
        x, axes = reduce(instruction, [x], range(len(kept) + 1, x.rank)), [len(kept)]
    return reduce(instruction, [x], axes)


def _arg_reduce(instruction: str, x: Node, axes: Sequence[int], **_: Any) -> Node:
    """Gives the first index of the largest or the smallest element, as if the axes were one. A NaN counts as both."""
    extreme = broadcast(reduce(instruction, [x], axes), x.shape, other_axes(x.rank, axes))
    is_extreme = graph.equal(x, extreme) | graph.apply("ne", x, x)
    return reduce("min", [where(is_extreme, iota(x.shape, *axes), math.prod(x.shape[axis] for axis in axes))], axes)


def _cumulative(instruction: str, x: Node, axis: int, reverse: bool) -> Node:
    """Reduces anew for every element, which is quadratic. So a long axis is first cut into blocks."""
    if x.shape[axis] > 2 * _CUMULATED_BLOCK:
        order = [*other_axes(x.rank, [axis]), axis]
        flip = functools.partial(indexing.reverse, dimensions=[x.rank - 1] if reverse else [])
        results = flip(_cumulative_in_blocks(instruction, flip(graph.transpose(x, order))))
        return graph.transpose(results, [order.index(each) for each in range(x.rank)])
    shape = (*x.shape, x.shape[axis])
    element, term = iota(shape, axis), iota(shape, x.rank)
    terms = broadcast(x, shape, [x.rank if each == axis else each for each in range(x.rank)])
    is_included = term >= element if reverse else term <= element
    return reduce(instruction, [where(is_included, terms, identity(instruction, x.dtype))], [x.rank])


def _cumulative_in_blocks(instruction: str, x: Node) -> Node:
    """Cumulates within each block of the last axis, and combines that with the result of the blocks before it."""
    *rows, length = x.shape

    def padded(x: Node, before: int, after: int) -> Node:
        neutral = graph.constant(identity(instruction, x.dtype), x.dtype)
        return indexing.pad(x, neutral, [*[(0, 0, 0)] * len(rows), (before, after, 0)])

    count, spare, last = math.ceil(length / _CUMULATED_BLOCK), -length % _CUMULATED_BLOCK, x.rank
    blocks = indexing.reshape(padded(x, 0, spare), (*rows, count, _CUMULATED_BLOCK))
    earlier = _cumulative(instruction, padded(reduce(instruction, [blocks], [last]), 1, -1), last - 1, reverse=False)
    within = _cumulative(instruction, blocks, last, reverse=False)
    results = graph.apply(instruction, broadcast(earlier, blocks.shape), within)
    return padded(indexing.reshape(results, (*rows, length + spare)), 0, -spare)


def _dot(
    x: Node, y: Node, dimension_numbers: Any, precision: Any, filling: Filling | None = None, **params: Any
) -> Node:
    """Gives both sides the axes (batch, free of x, free of y, summed), and sums their products."""
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        raise graph.UnsupportedError("there is no rule for `dot_general` with a chosen algorithm")
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free, y_free = other_axes(x.rank, (*x_summed, *x_batch)), other_axes(y.rank, (*y_summed, *y_batch))
    x, y = (convert(side, params["preferred_element_type"] or x.dtype) for side in (x, y))
    has_weights = len(x_summed) == 1 and x.is_varying != y.is_varying and x.dtype == graph.FLOAT
    is_long = has_weights and x.shape[x_summed[0]] >= 4 * _CACHED_TERMS
    is_simple = has_weights and not (x_batch or is_long)
    if filling and is_simple and (product := product_by_columns(x, y, x_summed[0], y_summed[0], filling)):
        return product
    x = graph.transpose(x, [*x_batch, *x_free, *[None] * len(y_free), *x_summed])
    y = graph.transpose(y, [*y_batch, *[None] * len(x_free), *y_free, *y_summed])
    if is_long:
        return _product_in_blocks(x, y)
    return reduce("fma", [x, y], range(x.rank - len(x_summed), x.rank))


def _product_in_blocks(x: Node, y: Node) -> Node:
    """Sums the products along a long last axis, such as the vocabulary, a block at a time, which stays in the cache."""
    *shape, terms = both = np.broadcast_shapes(x.shape, y.shape)
    zeros, last = graph.whole_piece(graph.constant(0, x.dtype, tuple(shape))), len(both)
    whole, rest = divmod(terms, _CACHED_TERMS)
    kept, pieces = [graph.variable(axis) for axis in range(1, last)], [zeros]
    for start, blocks, size in [(0, whole, _CACHED_TERMS), (terms - rest, 1, rest)]:
        term = graph.weighted_sum([(graph.variable(0), size), (graph.variable(last), 1)]).plus(start)
        sides = [graph.view(broadcast(side, both), (blocks, *shape, size), [*kept, term]) for side in (x, y)]
        pieces += [graph.Piece(reduce("fma", sides, [last]), graph.ravel(kept, shape), is_added=True)] if size else []
    return graph.assemble(pieces, tuple(shape))


def _windows(
    x: Node,
    filler: float,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> Node:
    """Slides a window along the last axes of an array. They then say which window, and new axes say where in it."""
    leading = x.rank - len(window_dimensions)
    edges = [(before, after, gap - 1) for (before, after), gap in zip(padding, base_dilation, strict=True)]
    x = indexing.pad(x, graph.constant(filler, x.dtype), [(0, 0, 0)] * leading + edges)
    shape, index = [*x.shape, *window_dimensions], [graph.variable(axis) for axis in range(x.rank)]
    for axis, stride, gap in zip(range(leading, x.rank), window_strides, window_dilation, strict=True):
        tap_axis = axis + len(window_dimensions)
        shape[axis] = len(range(0, x.shape[axis] - (shape[tap_axis] - 1) * gap, stride))
        index[axis] = graph.weighted_sum([(graph.variable(axis), stride), (graph.variable(tap_axis), gap)])
    return graph.view(x, tuple(shape), index)


def _convolve(
    x: Node, kernel: Node, dimension_numbers: Any, batch_group_count: int, feature_group_count: int, **params: Any
) -> Node:
    """Sums the products of the kernel and the windows of the input."""
    # The axes of both become (examples or outputs, features, *positions).
    x, kernel = map(graph.transpose, (x, kernel), dimension_numbers[:2])
    x, kernel = (convert(array, params["preferred_element_type"] or x.dtype) for array in (x, kernel))
    features, taps = kernel.shape[1], kernel.shape[2:]
    geometry = (params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    windows = _windows(x, 0, taps, *geometry)
    positions = windows.shape[2 : x.rank]

    # A group has a share of the outputs, and reads its share of either the examples or the features.
    groups = batch_group_count * feature_group_count
    examples, outputs = x.shape[0] // batch_group_count, kernel.shape[0] // groups
    windows = indexing.reshape(windows, (batch_group_count, examples, feature_group_count, features, *positions, *taps))
    kernel = indexing.reshape(kernel, (groups, outputs, features, *taps))

    shape = (examples, groups, outputs, *positions, features, *taps)
    example, group, output, *rest = range(len(shape))
    position_axes, (feature, *tap_axes) = rest[: len(positions)], rest[len(positions) :]
    windows = broadcast(windows, shape, [group, example, group, feature, *position_axes, *tap_axes])
    kernel = broadcast(kernel, shape, [group, output, feature, *tap_axes])
    sums = reduce("fma", [windows, kernel], [feature, *tap_axes])
    result = indexing.reshape(sums, (examples, groups * outputs, *positions))
    return graph.transpose(result, [dimension_numbers.out_spec.index(axis) for axis in range(result.rank)])


def _pool(instruction: str, x: Node, **window: Any) -> Node:
    return reduce(instruction, [_windows(x, identity(instruction, x.dtype), **window)], range(x.rank, 2 * x.rank))


def _select_and_scatter_add(
    source: Node, x: Node, select_prim: Any, window_dimensions: Shape, window_strides: Shape, padding: Padding
) -> Node:
    """Gives a pool's gradient: each element of `source` goes where its window of `x` has its first extreme."""
    if not source.size:
        return graph.constant(0, x.dtype, x.shape)
    instruction = {"ge": "max", "le": "min"}[select_prim.name]
    ones, tap_axes = (1,) * x.rank, range(x.rank, 2 * x.rank)
    windows = _windows(x, identity(instruction, x.dtype), window_dimensions, window_strides, padding, ones, ones)
    chosen = _arg_reduce(instruction, windows, tap_axes)

    # Each element of `x` searches the windows that cover it, and meets their taps in reverse order.
    geometry = zip(x.shape, source.shape, window_dimensions, window_strides, padding, strict=True)
    margins = [
        (taps - 1 - before, size + before - (count - 1) * stride - 1)
        for size, count, taps, stride, (before, _) in geometry
    ]
    chosen = _windows(chosen, 0, window_dimensions, ones, margins, window_strides, ones)
    source = _windows(source, 0, window_dimensions, ones, margins, window_strides, ones)
    is_chosen = graph.equal(chosen + iota(chosen.shape, *tap_axes), math.prod(window_dimensions) - 1)
    return reduce("add", [where(is_chosen, source, 0)], tap_axes)


_INSTRUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}

RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": functools.partial(_reduce, instruction) for name, instruction in _INSTRUCTIONS.items()},
    **{f"cum{name}": functools.partial(_cumulative, _INSTRUCTIONS[name]) for name in ("sum", "prod", "max", "min")},
    **{f"reduce_window_{name}": functools.partial(_pool, _INSTRUCTIONS[name]) for name in ("sum", "max", "min")},
    **{f"arg{name}": functools.partial(_arg_reduce, name) for name in ("max", "min")},
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "select_and_scatter_add": _select_and_scatter_add,
}
