"""Keeps the vectors of a wide product full where a small batch leaves lanes spare.

A vector then holds adjacent columns of one example's result, and is transposed back into lanes at the end. Each sum
has the same terms in the same order either way.
"""

from typing import NamedTuple

from xorjax.engine.simd import graph, indexing
from xorjax.engine.simd.graph import FLOAT, Node, variable

# With fewer terms, transposing the result costs more than is saved. With fewer rows, rearranging the weights does.
_LEAST_TERMS, _LEAST_ROWS = 64, 16


class Filling(NamedTuple):
    """A vector has so many `lanes`, and only the first `used` of them can hold a real example."""

    lanes: int
    used: int


def product_by_columns(x: Node, weights: Node, x_axis: int, weights_axis: int, filling: Filling) -> Node | None:
    """Sums the products of the examples' values and a matrix of weights along these axes, if this way is quicker."""
    (lanes, used), terms = filling, x.shape[x_axis]
    is_matrix = not weights.is_varying and weights.rank == 2 and all(size % lanes == 0 for size in weights.shape)
    gains = 4 * used <= 3 * lanes and terms >= _LEAST_TERMS and x.size >= _LEAST_ROWS * terms
    if not (is_matrix and gains):
        return None

    x = graph.transpose(x, [*graph.other_axes(x.rank, [x_axis]), x_axis])
    panels, rows = _panels(weights, weights_axis, lanes), x.shape[:-1]
    shape, (panel, lane, term) = (*rows, panels.shape[0], used, terms), range(len(rows), len(rows) + 3)
    scalars = graph.lanes_as_scalars(graph.broadcast(x, shape, [*range(len(rows)), term]), variable(lane), lanes)
    sums = graph.reduce("fma", [scalars, graph.broadcast(panels, shape, [panel, term])], [term])
    squares = indexing.pad(sums, graph.constant(0, FLOAT), [*[(0, 0, 0)] * lane, (0, lanes - used, 0)])
    return indexing.reshape(graph.swap(squares), (*rows, weights.size // terms))


def _panels(weights: Node, summed_axis: int, lanes: int) -> Node:
    """Copies the weights into panels that are one vector of columns wide. Each then lies in one piece."""
    height, width = weights.shape
    vectors = Node("alias", (weights,), (height, width // lanes), FLOAT, None, True, weights.scope)
    if summed_axis == 0:
        return graph.apply("copy", graph.transpose(vectors, [1, 0]))
    squares = graph.transpose(indexing.reshape(vectors, (height // lanes, lanes, width // lanes)), [0, 2, 1])
    return indexing.reshape(graph.swap(squares), (height // lanes, width))
