"""The rules for pooling, which reduces a sliding view of the padded input, and for its gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from xorjax.engine.simd import shaping
from xorjax.engine.simd.affine import axes, position, variable, weighted_sum
from xorjax.engine.simd.arithmetic import place_of_extreme
from xorjax.engine.simd.graph import Node, Shape, constant, counter, equal, fold, neutral, view, where

Padding = Sequence[tuple[int, int]]


def _windows(
    x: Node,
    filler: float,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> Node:
    """Gives the windows of an array. The first half of the axes says which window, and the second where in it."""
    edges = [(before, after, gap - 1) for (before, after), gap in zip(padding, base_dilation, strict=True)]
    x, rank = shaping.pad(x, constant(filler, x.dtype), edges), len(x.shape)
    places, index = [], []
    for axis, (taps, stride, gap) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
        places.append(len(range(0, x.shape[axis] - (taps - 1) * gap, stride)))
        index.append(weighted_sum([(variable(axis), stride), (variable(rank + axis), gap)]))
    return view(x, (*places, *window_dimensions), index)


def _pool(instruction: str, x: Node, **window: Any) -> Node:
    rank = len(x.shape)
    return fold(instruction, [_windows(x, neutral(instruction, x.dtype), **window)], range(rank, 2 * rank))


def _select_and_scatter_add(
    source: Node, x: Node, select_prim: Any, window_dimensions: Shape, window_strides: Shape, padding: Padding
) -> Node:
    """Adds each element of `source` where its window of `x` has its first largest or smallest element."""
    if not source.size:
        return constant(0, x.dtype, x.shape)
    instruction, rank = {"ge": "max", "le": "min"}[select_prim.name], len(x.shape)
    ones, tap_axes = (1,) * rank, range(rank, 2 * rank)
    windows = _windows(x, neutral(instruction, x.dtype), window_dimensions, window_strides, padding, ones, ones)
    chosen = place_of_extreme(instruction, windows, tap_axes)

    # Each element of `x` looks through the windows that cover it. It meets their taps in reverse order.
    geometry = zip(x.shape, source.shape, window_dimensions, window_strides, padding, strict=True)
    margins = [
        (taps - 1 - before, size + before - (places - 1) * stride - 1)
        for size, places, taps, stride, (before, _) in geometry
    ]
    chosen, source = (
        _windows(part, 0, window_dimensions, ones, margins, window_strides, ones) for part in (chosen, source)
    )
    taps_met = counter(position(axes(2 * rank)[rank:], window_dimensions), chosen.shape)
    is_chosen = equal(chosen + taps_met, math.prod(window_dimensions) - 1)
    return fold("add", [where(is_chosen, source, 0)], tap_axes)


RULES: dict[str, Callable[..., Any]] = {
    "reduce_window_max": functools.partial(_pool, "max"),
    "reduce_window_min": functools.partial(_pool, "min"),
    "reduce_window_sum": functools.partial(_pool, "add"),
    "select_and_scatter_add": _select_and_scatter_add,
}
