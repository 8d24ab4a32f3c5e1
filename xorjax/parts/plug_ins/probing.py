"""Tools for learning about a plug-in by calling it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from xorjax.core.tensors import Tensor
from xorjax.parts.plug_ins.identity import program_digest as program_digest

TOLERANCE = 1e-4
"""A relative change above this is no rounding."""


def moved_params(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Moves parameters away from their start, since one that starts at zero hides whatever it multiplies."""
    # Checkpoints hold figures that follow from these draws, and only RandomState promises never to change them.
    rng = np.random.RandomState(2)

    def moved(t: Tensor) -> Any:
        signs = rng.choice([1] if t.centre > 0 else [-1, 1], t.shape)
        return np.float32(t.centre + (t.spread or 0.1) * signs * rng.uniform(0.5, 1, t.shape))

    return {name: moved(tensor) for name, tensor in tensors.items()}


def are_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def change(before: Any, after: Any) -> float:
    """The largest difference between two arrays, against the size of the entry and of a typical one."""
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    with np.errstate(invalid="ignore"):
        scale = 1 + np.abs(before) + np.median(np.abs(before))
        return float(np.nan_to_num(np.abs(before - after) / scale).max())


@contextmanager
def trying(inputs: str) -> Iterator[None]:
    """Computes in full precision, and notes on an error what the plug-in was given."""
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except Exception as error:
        error.add_note(f"on {inputs}")
        raise
