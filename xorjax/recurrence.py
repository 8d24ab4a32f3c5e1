"""What recurrent mixers are made of: a causal convolution, and the recurrence of a matrix of state.

Both take the `scan` that a plug-in is given. They hand it a form that goes token by token, and a parallel one.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

__all__ = ["causal_conv", "linear_recurrence"]

Scan = Callable[..., Any]

# The most writes in a chunk of the parallel form. A decay for each feature makes a chunk dearer.
_CHUNK, _CHUNK_WITH_A_VECTOR_DECAY = 32, 16
# In float32, a decay of e^-100 is as good as zero.
_LEAST_LOG_DECAY = -100.0


def causal_conv(
    scan: Scan, x: Float[Array, "tokens width"], weights: Float[Array, "taps width"], name: str = "conv_state"
) -> Float[Array, "tokens width"]:
    """Convolves each feature with a filter of its own, whose row j weighs the token j places back."""
    if x.ndim != 2 or weights.shape[1:] != x.shape[1:]:
        raise TypeError(
            f"causal_conv takes x (tokens, width) and weights (taps, width), not {x.shape} and {weights.shape}"
        )

    def step(earlier: Array, token: Array) -> tuple[Array, Array]:
        window = jnp.concatenate([token[None], earlier])
        return window[:-1], (weights * window).sum(0)

    parallel = partial(_convolved, weights)
    return scan(step, jnp.zeros_like(weights[1:]), x, parallel=parallel, name=name, prefer_parallel=True)


@jax.custom_jvp
def _convolved(weights: Array, x: Array) -> Array:
    return _from_padded(weights, jnp.pad(x, ((len(weights) - 1, 0), (0, 0))))


def _from_padded(weights: Array, padded: Array) -> Array:
    taps, tokens = len(weights), len(padded) - len(weights) + 1
    return reduce(jnp.add, (weights[back][None] * padded[taps - 1 - back :][:tokens] for back in range(taps)))


@_convolved.defjvp
def _convolved_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Shifts the products and not the input. So the gradient is padded once, and not for each tap."""
    (weights, x), (weights_tangent, x_tangent), taps = primals, tangents, len(primals[0])
    padded = jnp.pad(x, ((taps - 1, 0), (0, 0)))
    products = (
        weights[back][None] * x_tangent + weights_tangent[back][None] * padded[taps - 1 :] for back in range(taps)
    )
    shifted = (jnp.pad(product, ((back, taps - 1 - back), (0, 0))) for back, product in enumerate(products))
    return _from_padded(weights, padded), reduce(jnp.add, shifted)[: len(x)]


def linear_recurrence(
    scan: Scan,
    q: Float[Array, "#heads tokens d_k"],
    k: Float[Array, "#heads tokens *writes d_k"],
    v: Float[Array, "heads tokens *writes d_v"],
    log_decay: Float[Array, "heads tokens #d_k"] | None = None,
    beta: Float[Array, "heads tokens *writes"] | None = None,
    erase: Any = False,
) -> Float[Array, "heads tokens d_v"]:
    """Reads y = S^T q from each head's state S, of shape (d_k, d_v), after each token has changed it.

    A token first multiplies the rows of S by exp(log_decay). It then adds beta k v^T, or with `erase` the delta rule's
    beta k (v - S^T k)^T. If k, v and beta have an axis of writes, it makes those one after another.
    """
    beta = jnp.ones(v.shape[:-1], v.dtype) if beta is None else beta
    wrong = [x.shape for x in (q, k, v, log_decay) if x is not None and (x.ndim < 3 or x.shape[1] != v.shape[1])]
    if wrong:
        raise TypeError(f"linear_recurrence takes q, k, v and log_decay as (heads, tokens, width), not as {wrong[0]}")
    if k.ndim == 3:
        k, v, beta = k[:, :, None], v[:, :, None], beta[:, :, None]
    by_token = jax.tree.map(lambda array: array.swapaxes(0, 1), (q, k, v, beta[..., None], log_decay))
    state = jnp.zeros((len(v), k.shape[-1], v.shape[-1]), v.dtype)
    return scan(partial(_step, erase), state, by_token, parallel=partial(_in_chunks, erase)).swapaxes(0, 1)


def _step(erase: Any, state: Array, token: Any) -> tuple[Array, Array]:
    """Takes one token. It reads the state from before its last write, so that a gradient needs no other copy of it."""
    q, keys, values, betas, log_decay = token
    q, decay = q[:, None], None if log_decay is None else jnp.exp(log_decay)[:, None]

    def decayed(x: Array) -> Array:
        return x if decay is None else x * decay

    for write in range(keys.shape[1]):
        k, v, beta = (array[:, write, None] for array in (keys, values, betas))
        written = beta * (v if erase is False else v - erase * (decayed(k) @ state))
        read = decayed(q) @ state + (q * k).sum(-1, keepdims=True) * written
        state, decay = (state if decay is None else decay.mT * state) + k.mT * written, None
    return state, read[:, 0]


def _in_chunks(erase: Any, inputs: Any) -> Array:
    """Computes the recurrence by matrix products within each chunk, and passes the state only between chunks.

    This is the algorithm of Yang et al. 2024, in which erasing takes the inverse of one triangular matrix a chunk.
    """
    q, k, v, beta, log_decay = inputs
    tokens, heads, writes, d_v = v.shape
    has_vector_decay = log_decay is not None and log_decay.shape[-1] > 1
    chunks = math.ceil(tokens * writes / (_CHUNK_WITH_A_VECTOR_DECAY if has_vector_decay else _CHUNK))
    size = math.ceil(tokens * writes / chunks)

    def chunked(array: Array) -> Float[Array, "chunks heads size width"]:
        rows = array.swapaxes(1, 2).reshape(tokens * writes, array.shape[1], -1)
        rows = jnp.pad(rows, ((0, chunks * size - len(rows)), (0, 0), (0, 0)))
        return rows.reshape(chunks, size, *rows.shape[1:]).swapaxes(1, 2)

    def at_write(write: int, array: Array) -> Array:
        return chunked(jnp.pad(array[:, :, None], ((0, 0), (0, 0), (write, writes - 1 - write), (0, 0))))

    # Each write counts as a token of its own. A token decays before its first write, and reads after its last.
    q, k, v, beta = at_write(writes - 1, q), chunked(k), chunked(v), chunked(beta)
    decay = _Decay(None if log_decay is None else at_write(0, log_decay))

    # A write adds k times what is `written`, less what its `erasing` key finds in the state before the chunk.
    written, erasing = beta * v, None
    if erase is not False:
        inverse = _unit_lower_inverse(erase * beta * decay.products(k, k))
        written, erasing = inverse @ written, inverse @ (erase * beta * decay.from_start(k))

    def through_chunk(state: Array, chunk: Any) -> tuple[Array, Any]:
        k, written, erasing, kept = chunk
        written = written if erasing is None else written - erasing @ state
        return kept * state + k.mT @ written, (state, written)

    read: Any = 0
    if chunks > 1:
        state = jnp.zeros((heads, k.shape[-1], d_v), v.dtype)
        kept = decay.from_start(jnp.ones_like(beta))[:, :, -1:].mT
        _, (states, written) = jax.lax.scan(through_chunk, state, (decay.to_end(k), written, erasing, kept))
        read = decay.from_start(q) @ states
    read += decay.products(q, k) @ written
    return read.swapaxes(1, 2).reshape(chunks * size, heads, d_v)[writes - 1 : tokens * writes : writes]


def _halvings(size: int) -> Iterator[tuple[int, Any]]:
    """Cuts a chunk into blocks of two tokens, then of four, and so on. Each pair i > j lies across one block's middle.

    For each size of block, it yields the size of a half and the mask of the pairs that do.
    """
    for half in (2**level for level in range((size - 1).bit_length())):
        halves = np.arange(size) // half
        yield half, ((halves[:, None] % 2 == 1) & (halves[:, None] == halves[None] + 1))[None, None]


def _before_middles(x: Float[Array, "chunks heads size width"], half: int) -> Array:
    """Gives each token the row of the last token in the first half of its block."""
    chunks, heads, size, width = x.shape
    filled = jnp.pad(x, ((0, 0), (0, 0), (0, -size % (2 * half)), (0, 0)), "edge")
    blocks = filled.reshape(chunks, heads, -1, 2 * half, width)
    return jnp.broadcast_to(blocks[:, :, :, half - 1 : half], blocks.shape).reshape(filled.shape)[:, :, :size]


@jax.custom_jvp
def _unit_lower_inverse(lower: Float[Array, "chunks heads size size"]) -> Array:
    """Inverts the matrix with ones on its diagonal and `lower`'s entries below, by joining the inverses of blocks.

    JAX's own triangular solve can hang on a CPU, where it waits for threads that other devices hold.
    """
    inverse = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    for half, is_across in _halvings(lower.shape[-1]):
        across = jnp.where(is_across, lower, 0)
        inverse -= inverse @ across @ inverse if half > 1 else across
    return inverse


@_unit_lower_inverse.defjvp
def _unit_lower_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse


class _Decay:
    """The decay between the tokens of each chunk. No exponent is ever positive, so nothing overflows."""

    def __init__(self, log_decay: Float[Array, "chunks heads size #d_k"] | None) -> None:
        self.sums = None
        if log_decay is not None:
            # Whole numbers add up exactly, so a strong decay does not round away the weak ones that follow it.
            log_decay = jnp.maximum(log_decay, _LEAST_LOG_DECAY)
            whole = jax.lax.stop_gradient(jnp.round(log_decay))
            self.sums = whole.cumsum(2), (log_decay - whole).cumsum(2)

    def from_start(self, x: Array) -> Array:
        """Multiplies each token's row by the decay from the start of the chunk up to that token."""
        return x if self.sums is None else x * jnp.exp(sum(self.sums))

    def to_end(self, x: Array) -> Array:
        """Multiplies each token's row by the decay after that token, up to the end of the chunk."""
        return x if self.sums is None else x * jnp.exp(sum(sums[:, :, -1:] - sums for sums in self.sums))

    def products(self, left: Array, right: Array) -> Float[Array, "chunks heads size size"]:
        """Gives the product of each row i of `left` with each row j <= i of `right`, decayed from j to i."""
        at = np.arange(left.shape[2])
        if self.sums is None:
            return jnp.tril(left @ right.mT)
        if self.sums[0].shape[-1] == 1:
            return jnp.tril(left @ right.mT * jnp.exp(jnp.tril(sum(sums - sums.mT for sums in self.sums), -1)))

        # A decay for each feature must go into the rows before their product. So each pair decays from j to the middle
        # that lies between them, and from there to i.
        products = (left * right).sum(-1, keepdims=True) * np.eye(len(at), dtype=left.dtype)[None, None]
        for half, is_across in _halvings(len(at)):
            gaps = sum(sums - _before_middles(sums, half) for sums in self.sums)
            decay = jnp.exp(jnp.where((at // half % 2 == 1)[None, None, :, None], gaps, -gaps))
            products += jnp.where(is_across, (left * decay) @ (right * decay).mT, 0)
        return products
