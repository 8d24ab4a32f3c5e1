"""Sums what the lanes add to a total that they share, such as a weight's gradient over the examples.

A gradient for each lane would take as many copies of the weights. So a sum is taken apart into its terms, and each is
added to the total as it leaves the registers.
"""

from collections.abc import Iterator

from xorjax.engine.cost import largest_divisor
from xorjax.engine.simd import graph
from xorjax.engine.simd.columns import Filling
from xorjax.engine.simd.graph import TOP, Affine, Node, Piece, variable, variables, where

# A product adds up so many tokens at a time, whose columns then stay in the cache. Under half as many gain nothing.
_CACHED_TOKENS = 16


def additions(total: Node, new: Node, is_real: Node, filling: Filling) -> Iterator[Node]:
    """Gives the nodes that add every real lane's terms to the total, where `new` is the total plus one lane's terms."""
    for term in _terms(graph.whole_piece(new)):
        if term.value is total or graph.is_zero(term.value):
            continue
        product = _product_over_lanes(term, is_real, *filling)
        piece = product or term._replace(value=where(is_real, term.value, 0))
        added, is_in_vectors = (piece._replace(is_added=True),), product is not None
        yield Node("add_to", (total, *piece.operands), total.shape, total.dtype, added, is_in_vectors, TOP)


def _terms(piece: Piece) -> Iterator[Piece]:
    """Takes a piece apart, through sums and through all that only moves its elements."""
    x, start = piece.value, piece.destination.offset
    is_contiguous = piece.destination == graph.whole_piece(x).destination.plus(start)
    if piece.dynamic_offset:
        parts = []
    elif (x.op, x.attribute) in (("map", "add"), ("map", "copy")):
        parts = [piece._replace(value=operand) for operand in x.operands]
    elif x.op == "view" and (destination := _before_view(x, piece.destination)):
        parts = [Piece(x.operands[0], destination)]
    elif x.op == "alias" and is_contiguous and len(x.operands) == 1:
        parts = [Piece(x.operands[0], graph.whole_piece(x.operands[0]).destination.plus(start))]
    elif x.op == "assemble" and x.attribute and is_contiguous and _is_sum_of_pieces(x):
        parts = [part._replace(destination=part.destination.plus(start)) for part in x.attribute]
    else:
        parts = []
    yield from (term for part in parts for term in _terms(part)) if parts else [piece]


def _before_view(x: Node, destination: Affine) -> Affine | None:
    """Says where the elements of a view's operand go, if the view has each of them once."""
    factors, index = dict(destination.terms), x.attribute
    moves = [(axis, factors.get(name, 0)) for axis, entry in enumerate(index) for name, by in entry.terms if by == 1]
    before = graph.weighted_sum((variable(axis), factor) for axis, factor in moves).plus(destination.offset)
    real = graph.loop_index(x.shape)
    is_same = before.substitute(index).substitute(real) == destination.substitute(real)
    return before if is_same and x.size == x.operands[0].size else None


def _is_sum_of_pieces(x: Node) -> bool:
    """Whether no piece of an assembled array is written over anything but zeros."""
    pieces = x.attribute[1:] if graph.is_zero(x.attribute[0].value) else x.attribute
    return bool(sum(piece.value.size for piece in pieces if not piece.is_added) <= x.size)


def _product_over_lanes(term: Piece, is_real: Node, lanes: int, used: int) -> Piece | None:
    """Makes the lanes one more summed axis of a matrix product. Its vectors then hold adjacent columns of the total.

    It gives None unless the term is such a product, and the total's rows are whole vectors.
    """
    x, (start, steps) = term.value, term.destination
    if (x.op, x.attribute) != ("reduce", "fma") or term.dynamic_offset or not all(y.is_varying for y in x.operands):
        return None
    column = next((axis for axis, step in steps if step == 1 and x.shape[axis] % lanes == 0), None)
    if column is None or start % lanes or any(step % lanes for axis, step in steps if axis != column):
        return None
    scalars, vectors = sorted(x.operands, key=lambda operand: column in _moving_axes(operand))
    if column in _moving_axes(scalars) or vectors.rank == x.rank:
        return None

    # The new product's axes are the blocks of tokens, the blocks of columns, all the others, and last the lanes.
    others, tokens = graph.other_axes(vectors.rank, [column]), vectors.rank - 1
    block = largest_divisor(vectors.shape[tokens], _CACHED_TOKENS)
    sizes = [*vectors.shape[:tokens], block if 2 * block >= _CACHED_TOKENS else vectors.shape[tokens]]
    shape = (vectors.shape[tokens] // sizes[tokens], sizes[column] // lanes, *(sizes[axis] for axis in others), used)
    axes = {axis: variable(place) for place, axis in enumerate(others, 2)} | {column: variable(1)}
    lane, index = variable(len(shape) - 1), [axes[axis] for axis in range(vectors.rank)]
    index[tokens] = graph.weighted_sum([(variable(0), sizes[tokens]), (axes[tokens], 1)])
    index[column] = graph.weighted_sum([(variable(1), lanes), (lane, 1)])

    # One side's lanes are read as scalars where they lie.
    scalars = graph.lanes_as_scalars(graph.view(scalars, shape, index), lane, lanes)

    # The other side's change places with its columns.
    own_sizes = [sizes[axis] if axis in _moving_axes(vectors) else 1 for axis in others]
    blocks = where(is_real, graph.view(vectors, (*shape[:2], *own_sizes, lanes), index), 0)
    swapped = graph.swap(blocks)
    vectors = graph.view(swapped, shape, graph.loop_index(swapped.shape))

    product = graph.reduce("fma", [scalars, vectors], range(x.rank + 1, len(shape)))
    destination = graph.weighted_sum((axes[axis], 1 if axis == column else step // lanes) for axis, step in steps)
    return Piece(product, destination.plus(start // lanes))


def _moving_axes(x: Node) -> frozenset[int]:
    """Gives the axes along which an array is not merely repeated."""
    return variables(*x.attribute) if x.op == "view" else frozenset(range(x.rank))
