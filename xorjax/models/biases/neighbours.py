"""Each token's nearest neighbours."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def nearest(
    distances: Float[Array, "heads tokens tokens"], allowed: Bool[Array, "tokens tokens"], count: int
) -> Bool[Array, "heads tokens tokens"]:
    """In each row, the `count` nearest allowed entries, the lower index first on ties."""
    tokens = len(allowed)
    if count >= tokens - 1:
        return jnp.broadcast_to(allowed, distances.shape)
    # A float's bits sort as it does. With the index in the lowest bits, no two keys of a row are equal.
    low = (1 << max(8, (tokens - 1).bit_length())) - 1
    bits = jax.lax.bitcast_convert_type(jnp.abs(jax.lax.stop_gradient(distances)).astype(jnp.float32), jnp.int32) & ~low
    index, beyond = jnp.arange(tokens, dtype=jnp.int32), jnp.iinfo(jnp.int32).max
    keys = jnp.where(allowed[None], bits | index[None, None], beyond)
    # Steps from key to next key, down the columns: on a CPU that is far cheaper than `lax.top_k` or a sort.
    columns = jax.lax.optimization_barrier(keys.mT)
    limit = jax.lax.fori_loop(
        0,
        count,
        lambda _, last: jnp.where(columns > last[:, None], columns, beyond).min(1),
        jnp.full(keys.shape[:2], -1, jnp.int32),
    )
    return allowed[None] & (keys <= limit[:, :, None])
