"""Tools for learning about a plug-in by calling it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np

from xorjax.core.formatting import counted
from xorjax.core.tensors import Tensor

TOLERANCE = 1e-4
"""A relative change above this is no rounding."""

_FEWEST_CUTS, _WORK_OF_ALL_CUTS = 8, 2**27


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


def changes(before: Any, after: Any) -> Any:
    """The differences between two arrays, each against the size of its entry and of a typical one."""
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    with np.errstate(invalid="ignore"):
        scale = 1 + np.abs(before) + np.median(np.abs(before))
        return np.nan_to_num(np.abs(before - after) / scale)


def change(before: Any, after: Any) -> float:
    return float(changes(before, after).max())


def cuts(tokens: int, work: int) -> list[int]:
    """Lists the places at which to cut a sequence when looking for a leak. `work` is the numbers that a call computes.

    A leak shows only at a cut that it crosses. So all are tried while that is cheap, and otherwise the likeliest:
    one inside a block, the last, the edges of blocks whose size is a power of two, and then others at random.
    """
    edges = [2**power for power in reversed(range(tokens.bit_length()))]
    at_random = np.random.RandomState(0).permutation(tokens).tolist()
    in_order = dict.fromkeys([tokens * 13 // 23, tokens - 1, *edges, *at_random])
    return [cut for cut in in_order if 0 < cut < tokens][: max(_FEWEST_CUTS, _WORK_OF_ALL_CUTS // work)]


@contextmanager
def trying(inputs: str) -> Iterator[None]:
    """Computes in full precision, and notes on an error what the plug-in was given."""
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except Exception as error:
        error.add_note(f"on {inputs}")
        raise


def trying_tokens(count: int) -> AbstractContextManager[None]:
    return trying(counted(count, "token"))
