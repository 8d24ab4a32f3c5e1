"""Pass 2 decides which arrays are stored. The elements of all the others are computed where they are used.

An array is stored if fusing it would do its work twice: if two loop nests use it, or one uses it at two indices, or
uses each of its elements repeatedly.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xorjax.engine.simd import graph
from xorjax.engine.simd.graph import Affine, Index, Node, Piece, Shape, variables

_FREE_TO_REPEAT = ("constant", "iota", "view", "alias")
_MADE_OF_PIECES = ("assemble", "add_to")
# Code generation recurses along a chain of fused nodes.
_LONGEST_CHAIN = 80


class Load(NamedTuple):
    """A read of a stored array, which is done `repeats` times for each element of its nest."""

    array: Node
    offset: Affine
    repeats: int = 1
    has_dynamic_offset: bool = False

    @property
    def buffer(self) -> Node:
        return buffer_of(self.array)


@dataclass(eq=False)
class LoopNest:
    """Loops over the elements of a piece, computes each with the `fused` nodes, and stores it in the target."""

    target: Node
    piece: Piece
    loads: list[Load] = field(default_factory=list)
    fused: list[Node] = field(default_factory=list)

    @property
    def loop_index(self) -> Index:
        return graph.loop_index(self.piece.value.shape, "axis")

    @property
    def counts(self) -> dict[str, int]:
        """Says how far each of its loop counters runs, those of its reductions among them."""
        shapes = {f"sum {node.id}": reduced_shape(node) for node in self.fused if node.op == "reduce"}
        shapes["axis"] = self.piece.value.shape
        return {f"{name} {axis}": size for name, shape in shapes.items() for axis, size in enumerate(shape)}

    @property
    def store_offset(self) -> Affine:
        return self.piece.destination.substitute(self.loop_index)


class _Use(NamedTuple):
    """A place in a nest that needs a node's element."""

    nest: LoopNest
    element: Index
    counters: frozenset[str]
    """The variables of the loops around it."""
    repeats: int = 1
    """The number of terms in the reductions around it."""


def live_nodes(results: Sequence[Node], eager_after: float = math.inf) -> list[Node]:
    """Drops dead code, and lists the other nodes in the order in which they are computed.

    That is the order in which they were made. But those made after a certain id come as soon as their operands allow.
    """
    live, waiting = set(results), list(results)
    while waiting:
        new = set(waiting.pop().operands) - live
        live |= new
        waiting += new
    places: dict[Node, int] = {}
    for node in sorted(live, key=lambda node: node.id):
        if node.op == "unsupported":
            raise graph.UnsupportedError(node.attribute)
        places[node] = node.id if node.id <= eager_after else max((places[x] for x in node.operands), default=0)
    return sorted(places, key=places.__getitem__)


def fuse(nodes: Sequence[Node], results: Sequence[Node]) -> dict[Node, list[LoopNest]]:
    """Gives every stored node and every loop, in order, with the nests that compute it."""
    must_store = {*results, *(x for node in nodes for x in _needs_in_memory(node))}
    nests: dict[Node, list[LoopNest]] = {}
    # Each node has an ordered set of uses. Going backwards, they are all known when the node is reached.
    uses_of: dict[Node, dict[_Use, None]] = defaultdict(dict)
    chain: dict[Node, int] = defaultdict(int)

    for node in reversed(nodes):
        uses = list(uses_of.pop(node, {}))
        if node.op == "alias" or node in must_store or not _can_fuse(node, uses, chain[node]):
            for use in uses:
                use.nest.loads.append(Load(node, graph.ravel(use.element, node.shape), use.repeats))
            if node.op == "alias":
                continue
            nests[node], chain[node] = [LoopNest(node, piece) for piece in _pieces(node)], 0
            uses = [_Use(nest, nest.loop_index, variables(*nest.loop_index)) for nest in nests[node]]

        for use in uses:
            use.nest.fused.append(node)
            if node.op == "gather":
                offset = node.attribute.substitute(use.element)
                use.nest.loads.append(Load(node.operands[0], offset, use.repeats, has_dynamic_offset=True))
            for operand, operand_use in _operand_uses(node, use):
                uses_of[operand][operand_use] = None
                if node.op not in _MADE_OF_PIECES:
                    chain[operand] = max(chain[operand], chain[node] + 1)
    return dict(reversed(nests.items()))


def buffer_of(node: Node) -> Node:
    """Follows aliases to the node that owns the memory."""
    return buffer_of(node.operands[0]) if node.op in ("alias", "add_to") else node


def reduced_shape(node: Node) -> Shape:
    """Gives the sizes of the axes along which a reduction folds."""
    return node.operands[0].shape[node.rank :]


def _needs_in_memory(node: Node) -> Sequence[Node]:
    """Lists the nodes that cannot be fused because of this one, which may be among them."""
    if node.op in ("alias", "gather"):
        return node.operands[:1]
    if node.op == "loop":
        return [node, *node.operands]
    if node.op in _MADE_OF_PIECES:
        # These are stored lane by lane, which leaves no room for a tile.
        return [node, *(piece.value for piece in node.attribute if piece.is_scattered)]
    return [node] if node.op in ("argument", "swap") else []


def _can_fuse(node: Node, uses: list[_Use], chain: int) -> bool:
    if node.op in _FREE_TO_REPEAT or graph.window_offset(node) or not uses:
        return True
    use, *others = uses
    is_done_once = not others and use.counters <= variables(*use.element) and node.scope is use.nest.target.scope
    # Inside another reduction, a reduction would have too few sums in flight to keep the CPU busy.
    return is_done_once and chain < _LONGEST_CHAIN and not (node.op == "reduce" and use.repeats > 1)


def _pieces(node: Node) -> Sequence[Piece]:
    if node.op in ("argument", "loop") or not node.size:
        return []
    return node.attribute if node.op in _MADE_OF_PIECES else [graph.whole_piece(node)]


def _operand_uses(node: Node, use: _Use) -> list[tuple[Node, _Use]]:
    """Says which elements of its operands a node needs for one use of it."""
    if node.op in _MADE_OF_PIECES:
        return [(operand, use) for operand in use.nest.piece.operands]
    if node.op == "view":
        use = use._replace(element=tuple(entry.substitute(use.element) for entry in node.attribute))
    elif node.op == "reduce":
        inner = graph.loop_index(reduced_shape(node), f"sum {node.id}")
        repeats = use.repeats * math.prod(reduced_shape(node))
        use = _Use(use.nest, use.element + inner, use.counters | variables(*inner), repeats)
    return [(operand, use) for operand in (node.operands[1:] if node.op == "gather" else node.operands)]
