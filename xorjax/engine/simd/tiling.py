"""Pass 4 chooses how many elements of a loop nest are computed together.

The elements of a tile share their loads, as in any fast matrix product, and their sums do not wait for each other.
Every sum keeps its order whatever the tile, so the choice changes the speed and never a bit of the result.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from xorjax.engine.simd.fusion import LoopNest, reduced_shape
from xorjax.engine.simd.graph import variables

_TILE_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16)
# These are rough costs, in cycles.
_LOAD, _ITERATION, _SUM_LATENCY, _SCATTERED = 0.7, 1.0, 4.0, 0.5
# One more instruction must save this much in each pass through its nest, to be worth compiling.
_INSTRUCTION = 0.25


class Span(NamedTuple):
    """A stretch of one axis, cut into tiles of equal size."""

    start: int
    tiles: int
    size: int


Region = tuple[Span, ...]


def tile(nest: LoopNest, registers: int, is_hot: bool) -> list[Region]:
    """Covers a nest with the tiles that cost least. Code that is not hot runs too seldom to matter."""
    shape, cost = nest.piece.value.shape, _cost_model(nest)
    if nest.target.op == "swap":
        return [(*(Span(0, length, 1) for length in shape[:-1]), Span(0, 1, shape[-1]))]
    has_vectors = (nest.target.is_varying or nest.piece.value.is_varying) and not nest.piece.is_scattered
    # The sums of a tile stay in registers, and leave some for the operands.
    largest = registers * 3 // 4 if is_hot and has_vectors else 1
    sizes = [[size for size in _TILE_SIZES if size <= min(length, largest)] for length in shape]
    candidates = (tile_shape for tile_shape in itertools.product(*sizes) if math.prod(tile_shape) <= largest)
    coverings = (list(itertools.product(*map(_spans, shape, tile_shape))) for tile_shape in candidates)
    return min(coverings, key=lambda regions: sum(map(cost, regions)))


def _spans(length: int, size: int) -> list[Span]:
    """Cuts an axis into whole tiles, and one smaller tile for what is left."""
    tiles, rest = divmod(length, size)
    return [Span(0, tiles, size), Span(length - rest, 1, rest)] if rest else [Span(0, tiles, size)]


def _cost_model(nest: LoopNest) -> Callable[[Region], float]:
    """Gives a function that estimates the cycles that a region of the nest takes."""
    terms = sum(math.prod(reduced_shape(node)) for node in nest.fused if node.op == "reduce")
    instructions = len(nest.loads) + sum(node.op in ("map", "reduce") for node in nest.fused)
    # This counts the loads of one element, by the axes along which their addresses change.
    loads_along: Counter[tuple[int, ...]] = Counter()
    for load in nest.loads:
        axes = (axis for axis, counter in enumerate(nest.loop_index) if variables(counter) & variables(load.offset))
        loads_along[tuple(axes)] += load.repeats

    def cost(region: Region) -> float:
        elements = math.prod(span.size for span in region)
        loads = sum(count * math.prod(region[axis].size for axis in axes) for axes, count in loads_along.items())
        cycles = _LOAD * loads + _ITERATION * (1 + terms) + terms * max(_SUM_LATENCY, elements / 2)
        # Elements that lie far apart compete for the same sets of the cache.
        cycles += _SCATTERED * math.prod(span.size for span in region[:-1])
        return cycles * math.prod(span.tiles for span in region) + _INSTRUCTION * elements * instructions

    return cost
