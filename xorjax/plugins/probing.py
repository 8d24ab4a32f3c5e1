"""Tools for learning about a plug-in by calling it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.core.formatting import counted
from xorjax.core.tensors import Tensor

TOLERANCE = 1e-4
"""A relative difference above this is no rounding."""

ParamGetter = Callable[[str, Tensor], Array]
"""Gives the value of the parameter that a part asks for."""

_FEWEST_CUTS, _WORK_OF_ALL_CUTS = 8, 2**27


@contextmanager
def probed_on(inputs: str | int) -> Iterator[None]:
    """Computes in full precision, and notes on an error what the plug-in was given: words, or a number of tokens."""
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except Exception as error:
        error.add_note(f"on {inputs if isinstance(inputs, str) else counted(inputs, 'token')}")
        raise


def trace_params(function: Callable[[ParamGetter, Any], Any], inputs: Any) -> tuple[dict[str, Tensor], Any]:
    """Traces a function, and gives the parameters that it asks for and the shapes of its results."""
    tensors: dict[str, Tensor] = {}

    def declare(name: str, tensor: Tensor) -> Array:
        # The host draws the initial values.
        if not all(isinstance(value, int | float | np.number) for value in (tensor.centre, tensor.spread)):
            raise TypeError(
                f"the parameter {name!r} needs plain numbers as init and spread; add any array to it afterwards"
            )
        tensors[name] = tensor._replace(centre=float(tensor.centre), spread=float(tensor.spread))
        return jnp.zeros(tensor.shape)

    return tensors, jax.eval_shape(lambda inputs: function(declare, inputs), inputs)


def are_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def relative_difference(before: Any, after: Any, axis: int | None = None) -> Any:
    """Gives the largest difference between two arrays, against the size of its entry and of a typical one."""
    before, after = np.asarray(before, np.float64), np.asarray(after, np.float64)
    with np.errstate(invalid="ignore"):
        scale = 1 + np.abs(before) + np.median(np.abs(before))
        return np.nan_to_num(np.abs(before - after) / scale).max(axis)


def cut_points(tokens: int, work: int) -> list[int]:
    """Lists the places at which to cut a sequence when looking for a leak. `work` is the numbers that a call computes.

    A leak shows only at a cut that it crosses. So all are tried while that is cheap, and otherwise the likeliest:
    one inside a block, the last, the edges of blocks whose size is a power of two, and then others at random.
    """
    edges = [2**power for power in reversed(range(tokens.bit_length()))]
    at_random = np.random.RandomState(0).permutation(tokens).tolist()
    in_order = dict.fromkeys([tokens * 13 // 23, tokens - 1, *edges, *at_random])
    return [cut for cut in in_order if 0 < cut < tokens][: max(_FEWEST_CUTS, _WORK_OF_ALL_CUTS // work)]


def find_leak(run: Callable[[slice], Any], cuts: Iterable[int], window: int = 0) -> tuple[int, float]:
    """Finds the first cut at which changing later tokens moves earlier results, and by how much. Zeros mean none.

    `run` gives a row for each token, with a slice of the tokens changed. With a `window`, the earlier tokens are
    changed, and the results whose window holds none of them are watched.
    """
    before = run(slice(0))
    for cut in cuts:
        changed, watched = (slice(cut), slice(cut + window - 1, None)) if window else (slice(cut, None), slice(cut))
        if (by := relative_difference(before[watched], run(changed)[watched])) > TOLERANCE:
            return cut, by
    return 0, 0.0
