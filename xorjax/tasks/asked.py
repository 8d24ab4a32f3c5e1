"""The positions at which answers are asked for. A model's last layer need compute no others."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.tasks.encoding import PAD, Dataset

# Picking rows has its own cost, so a few are not worth leaving out.
_LARGEST_SHARE = 0.75


class TargetPositions(NamedTuple):
    """The `size` adjacent positions of each example, out of `length`, at which a batch has targets."""

    start: int | Array
    """One number for all the examples, or one for each."""
    size: int
    length: int

    @property
    def positions(self) -> Array:
        """Lists the positions, in a row for each example or in one for all."""
        return jnp.reshape(self.start, (-1, 1)) + jnp.arange(self.size)[None]

    def of(self, x: Array, axis: int = -2) -> Array:
        """Keeps these positions along an axis of a batch. An array that has only them is left as it is."""
        if x.shape[axis] != self.length:
            return x
        if isinstance(self.start, int):
            return jax.lax.slice_in_dim(x, self.start, self.start + self.size, axis=axis)
        window = partial(jax.lax.dynamic_slice_in_dim, slice_size=self.size, axis=axis)
        return jax.vmap(window)(x, self.start)


def target_positions(targets: Array, dataset: Dataset) -> TargetPositions | None:
    """Gives positions that cover all that a batch asks for, or None if those are nearly all."""
    length, (start, count) = targets.shape[1], dataset.asked_span
    if count > _LARGEST_SHARE * length:
        return None
    if start is None or start + count > length:
        return TargetPositions(jnp.minimum((targets != PAD).argmax(1), length - count), count, length)
    return TargetPositions(start, count, length)
