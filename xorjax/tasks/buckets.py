"""Sorts examples into buckets of similar length, so that little of a batch is padding."""

import numpy as np
from numpy.typing import NDArray

# Each bucket compiles the model once more, which a small data set never repays.
_LEAST_SAVED_TOKENS = 20_000
_CANDIDATES = 64


def bucket_of_each(keys: NDArray[np.int64], lengths: NDArray[np.int64], most: int, saving: float) -> NDArray[np.int64]:
    """Cuts the range of `keys` so that the padded size is least. `lengths` has a column for each padded array.

    A further bucket is added only while it saves that share of the padded tokens.
    """
    if most == 1:
        return np.zeros(len(keys), np.int64)
    edges = np.unique(keys)
    if len(edges) > _CANDIDATES:
        edges = np.unique(np.geomspace(max(edges[0], 1), edges[-1], _CANDIDATES).round())
    _, group = np.unique(np.searchsorted(edges, keys), return_inverse=True)
    counts = np.bincount(group)
    widths = np.zeros((len(counts), lengths.shape[1]), np.int64)
    np.maximum.at(widths, group, lengths)

    def padded(start: int, stop: int) -> int:
        return int(counts[start:stop].sum() * widths[start:stop].max(0).sum())

    # For each number of leading groups: their least padded size in the buckets so far, and where those are cut.
    best: dict[int, tuple[int, tuple[int, ...]]] = {n: (padded(0, n), ()) for n in range(1, len(counts) + 1)}
    for _ in range(most - 1):
        finer = {
            n: min([best[n], *((best[cut][0] + padded(cut, n), (*best[cut][1], cut)) for cut in range(1, n))])
            for n in best
        }
        size = best[len(counts)][0]
        if size - finer[len(counts)][0] < max(saving * size, _LEAST_SAVED_TOKENS):
            break
        best = finer
    return np.searchsorted(best[len(counts)][1], group, side="right")
