"""Leaves a gap after each row of a large array.

Where a row's length is a power of two, the elements of a column all compete for a few sets of the cache.
"""

from collections import defaultdict
from collections.abc import Iterable

from xorjax.engine.simd.fusion import Load, LoopNest
from xorjax.engine.simd.graph import Affine, Node

# These are numbers of floats. The gap is a line of the cache.
_GAP, _CROWDED_STRIDE = 16, 256


def rows_to_pad(nests: Iterable[LoopNest], lanes: int) -> dict[Node, int]:
    """Gives the length of a row, for each buffer of vectors that needs gaps and is only ever walked by whole rows."""
    accesses: dict[Node, list[tuple[Load, dict[str, int]]]] = defaultdict(list)
    for nest in nests:
        store, counts = Load(nest.target, nest.store_offset, 1, bool(nest.piece.dynamic_offset)), nest.counts
        for access in (store, *nest.loads):
            accesses[access.buffer].append((access, counts))

    rows = {}
    for buffer, walks in accesses.items():
        strides = {step for walk, _ in walks if walk.array.is_varying for _, step in walk.offset.terms}
        crowded = sorted(stride for stride in strides if stride > 0 and stride * lanes % _CROWDED_STRIDE == 0)
        fitting = (row for row in crowded if all(_keeps_to_rows(*walk, row, lanes) for walk in walks))
        if buffer.is_varying and (row := next(fitting, None)):
            rows[buffer] = row
    return rows


def _keeps_to_rows(access: Load, counts: dict[str, int], row: int, lanes: int) -> bool:
    """Whether each counter either steps by whole rows, or stays within one."""
    (start, terms), row = access.offset, row if access.array.is_varying else row * lanes
    last = start % row + sum(step % row * (counts[counter] - 1) for counter, step in terms)
    return last < row and not access.has_dynamic_offset


def padded(offset: Affine, array: Node, row: int | None, lanes: int) -> Affine:
    """Moves an offset past the gaps before it, if its array's buffer has rows of that length."""
    if not row:
        return offset
    row, gap = (row, _GAP // lanes) if array.is_varying else (row * lanes, _GAP)
    return Affine(
        offset.offset + offset.offset // row * gap, tuple((x, by + by // row * gap) for x, by in offset.terms)
    )
