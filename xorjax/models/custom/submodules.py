"""Names the outputs of a user's submodules, so that they can be read and replaced."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace
from jax.tree_util import keystr

from xorjax.models.taps import LOGITS, Taps

SubmoduleTap = Callable[[Sequence[Any], Any, Any], Any]
"""Takes a submodule's path, that submodule and what its call gave, and gives what to go on with."""


def submodule_tap(taps: Taps) -> SubmoduleTap:
    """Makes the tap for one call of the whole module. A submodule's second call is named as in "Dense_0#2"."""
    # The name of the model's own logits is taken from the start.
    calls, outermost = Counter([LOGITS]), current_trace()

    def tap(path: Sequence[Any], _: Any, output: Any) -> Any:
        # An array inside a scan or another transform of the user's cannot be taken out of it.
        if not path or current_trace() != outermost:
            return output
        name = ".".join(map(str, path))
        calls[name] += 1
        name += f"#{calls[name]}" if calls[name] > 1 else ""

        def of_leaf(place: tuple[Any, ...], leaf: Any) -> Any:
            if not (isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)):
                return leaf
            return taps.through(name + keystr(place), leaf)

        return jax.tree.map_with_path(of_leaf, output)

    return tap
