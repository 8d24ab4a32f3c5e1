"""Finds for each run a small set of heads that is enough, by knocking out the others."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Verdicts = tuple[Flags, NDArray[np.floating]]
"""For each run and trial: whether its model is good enough, and its loss."""


def small_sets(judge: Callable[[Flags], Verdicts], without_each: Verdicts) -> Flags:
    """Gives the heads that each run keeps. No one of them can be dropped, though a smaller set may exist.

    A round orders the kept heads by how little each is missed, and drops as many of the first ones as it can. So it
    takes a few rounds of many trials side by side, where dropping one head at a time would take a round for each.

    Args:
        judge: Takes trials of shape (runs, trials, heads), which are true for the heads that are kept.
        without_each: The verdicts on each whole model without its first head, without its second, and so on.
    """
    is_spare, losses = without_each
    runs, heads = is_spare.shape
    kept = np.ones((runs, heads), bool)
    candidates = np.broadcast_to(np.eye(heads, dtype=bool), (runs, heads, heads))
    while is_spare.any():
        order = np.argsort(np.where(is_spare, losses, np.inf), axis=1, kind="stable")[:, : is_spare.sum(1).max()]
        in_order = np.take_along_axis(candidates & is_spare[..., None], order[..., None], 1)
        kept = _last_good(judge, kept[:, None] & ~np.logical_or.accumulate(in_order, axis=1))
        if not kept.any():
            break

        # Each candidate marks one kept head. A run that has fewer than the others fills up with empty ones.
        kept_first = np.argsort(~kept, axis=1, kind="stable")[:, : kept.sum(1).max()]
        candidates = np.eye(heads, dtype=bool)[kept_first] & kept[:, None]
        is_enough, losses = judge(kept[:, None] & ~candidates)
        is_spare = is_enough & candidates.any(2)
    return kept


def _last_good(judge: Callable[[Flags], Verdicts], trials: Flags) -> Flags:
    """Gives each run's last trial that is good enough. Its first drops one spare head or none, and is known to be."""
    runs, count, _ = trials.shape
    if count == 1:
        return trials[:, 0]
    is_enough, _ = judge(trials[:, 1:])
    return trials[np.arange(runs), (is_enough * np.arange(1, count)[None]).max(1)]
