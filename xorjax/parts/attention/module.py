"""An attention function as a Flax Linen module."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xorjax.plugins.binding import Numbers
from xorjax.plugins.layer_part import Arguments
from xorjax.plugins.linen import vmap_part


class AttentionPart(nn.Module):
    """Gives the mixed values of a batch, and if the caller collects "intermediates", the weights of the keys."""

    bound: Any

    @nn.compact
    def __call__(self, numbers: Numbers, arrays: Arguments, **shared: Any) -> tuple[Array, Array | None]:
        def attend(v: Array) -> Any:
            return vmap_part(self, self.bound, numbers, arrays | {"v": v}, **shared)

        if not self.is_mutable_collection("intermediates") or self.is_initializing():
            return attend(arrays["v"])[0], None
        mixed, pull_back, maps = jax.vjp(attend, arrays["v"], has_aux=True)

        # Where it shows no weights, a weight is how far a query's result moves with a key's value. For an attention
        # that is linear in its values, those are the same.
        def weights_of(query: Array) -> Array:
            return pull_back(jnp.zeros_like(mixed).at[:, :, query, 0].set(1))[0][..., 0]

        weights = maps.pop("weights", None)
        if weights is None:
            weights = jnp.moveaxis(jax.lax.map(weights_of, jnp.arange(mixed.shape[2])), 0, 2)
        self.sow("intermediates", "maps", maps)
        return mixed, weights
