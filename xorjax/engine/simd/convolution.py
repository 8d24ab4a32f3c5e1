"""The rule for convolutions, which are products with a sliding view of the padded input."""

from collections.abc import Callable, Sequence
from typing import Any

from xorjax.engine.simd import shaping
from xorjax.engine.simd.affine import Affine, variable, weighted_sum
from xorjax.engine.simd.graph import Node, constant, convert, fold, spread, view

# The first axes of the product. Then come the places of the output, the features of a group, and the taps.
_EXAMPLE, _GROUP, _OUTPUT, _FIRST_PLACE = range(4)


def _convolve(
    x: Node,
    kernel: Node,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: Any,
    **_: Any,
) -> Node:
    # Both become (examples or outputs, features, *places).
    x, kernel = map(shaping.transpose, (x, kernel), dimension_numbers[:2])
    x, kernel = (convert(array, preferred_element_type or x.dtype) for array in (x, kernel))
    edges = [(before, after, gap - 1) for (before, after), gap in zip(padding, lhs_dilation, strict=True)]
    x = shaping.pad(x, constant(0, x.dtype), [(0, 0, 0), (0, 0, 0), *edges])

    # A group has a share of the outputs, and reads its share of either the features or the examples.
    groups, (features, *taps) = feature_group_count * batch_group_count, kernel.shape[1:]
    examples, outputs = x.shape[0] // batch_group_count, kernel.shape[0] // groups
    sliding = list(zip(x.shape[2:], taps, window_strides, rhs_dilation, strict=True))
    places = [(size - (count - 1) * gap - 1) // stride + 1 for size, count, stride, gap in sliding]
    shape, feature = (examples, groups, outputs, *places, features, *taps), _FIRST_PLACE + len(places)

    def in_group(axis: int, share: int) -> Affine:
        return weighted_sum([(variable(_GROUP), share), (variable(axis), 1)])

    tap_axes = [variable(feature + 1 + axis) for axis in range(len(taps))]
    index = [
        in_group(_EXAMPLE, examples * (batch_group_count > 1)),
        in_group(feature, features * (feature_group_count > 1)),
    ]
    for axis, (stride, gap) in enumerate(zip(window_strides, rhs_dilation, strict=True)):
        index.append(weighted_sum([(variable(_FIRST_PLACE + axis), stride), (tap_axes[axis], gap)]))
    weights = view(kernel, shape, [in_group(_OUTPUT, outputs), variable(feature), *tap_axes])
    sums = fold("fma", [view(x, shape, index), weights], range(feature, len(shape)))

    result, order = shaping.reshape(sums, (examples, groups * outputs, *places)), dimension_numbers.out_spec
    return spread(result, tuple(result.shape[order.index(axis)] for axis in range(len(order))), order)


RULES: dict[str, Callable[..., Any]] = {"conv_general_dilated": _convolve}
