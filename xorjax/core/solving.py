"""What `solved` means, for every model: a metric meets its threshold, and owes nothing to a lucky tie."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

TIE_MARGIN = 1e-4
"""About 800 roundings of float32. docs/reference/proofs.md says how far rounding was seen to move a logit."""
HALF_PRECISION_TIE_MARGIN = 2**-5
"""Four roundings of bfloat16."""


def least_lead(logits: Any, margin: float = TIE_MARGIN) -> Any:
    """Gives the amount by which each of these logits must exceed all others to be an answer, and not a tie."""
    return margin * (1 + abs(logits))


def meets(values: ArrayLike, threshold: float, sign: int) -> NDArray[np.bool_]:
    """Marks the finite values that are at least the threshold, or with a `sign` of -1 at most.

    A value may fall short by the last bits of its own type, so that a float32 share such as 495/500 meets 0.99.
    """
    values = np.asarray(values)
    allowance = 2 * float(np.finfo(values.dtype).eps) * abs(threshold)
    return np.isfinite(values) & (sign * values.astype(np.float64) >= sign * threshold - allowance)
