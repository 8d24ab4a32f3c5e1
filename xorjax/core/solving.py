"""What `solved` means, for every family: a metric meets its threshold, and owes nothing to a lucky tie."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

TIE_MARGIN = 1e-4
"""About 800 roundings of float32. docs/reference/proofs.md says how far rounding was seen to move a logit."""
HALF_PRECISION_TIE_MARGIN = 2**-5
"""Four roundings of bfloat16."""
# A float32 share such as 495/500 must not miss 0.99 by a rounding.
_THRESHOLD_TOLERANCE = 2e-7
_LAST_RELEASE_TO_COUNT_TIES = (0, 1, 6)


def least_lead(logits: Any, margin: float = TIE_MARGIN) -> Any:
    """Gives the amount by which each of these logits must exceed all others to be an answer, and not a tie."""
    return margin * (1 + abs(logits))


def meets(values: ArrayLike, threshold: float, sign: int) -> NDArray[np.bool_]:
    """Marks the finite values that are at least the threshold, or with a `sign` of -1 at most."""
    values = np.asarray(values, np.float64)
    return np.isfinite(values) & (sign * values >= sign * threshold - _THRESHOLD_TOLERANCE * abs(threshold))


def counted_ties(release: str) -> bool:
    """Whether this release of xorjax let rounding, or the order of the labels, settle a tie in a model's favour."""
    return tuple(map(int, release.split(".")[:3])) <= _LAST_RELEASE_TO_COUNT_TIES
