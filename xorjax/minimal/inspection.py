"""What a trained model's attention does with one input."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Attention:
    """One attention of a model. Each array has the heads on its first axis."""

    queries: list[str]
    """The token at each query's position."""
    keys: list[str]
    q: NDArray[np.float32]
    """Of shape (heads, queries, d_k)."""
    k: NDArray[np.float32]
    v: NDArray[np.float32]
    weights: NDArray[np.float32]
    """Of shape (heads, queries, keys)."""
    terms: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """The parts whose sum is the logits, by name. Each has the shape of `weights`, and is NaN at hidden keys."""
    maps: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """What a logit bias shows besides, such as ASCender's neighbourhoods."""
