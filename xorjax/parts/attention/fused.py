"""Softmax attention as one cuDNN kernel, which holds no scores. It needs bfloat16 and an NVIDIA GPU from 2020 on."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from xorjax.parts.attention.scores import attention_weights

_IMPLEMENTATION: Any = "cudnn"
_TYPE = jnp.bfloat16
# The kernel refuses odd lengths, and older ones any that are no multiple of this.
_TILE = 64
_TOLERANCE = 0.05
_PROBED_TOKENS = 301

Heads = Float[Array, "batch heads tokens width"]


def fused_attention(q: Heads, k: Heads, v: Heads, padding_mask: Bool[Array, "#batch keys"], is_causal: bool) -> Heads:
    """Gives softmax(q k^T) v over the real keys, which must come before all the padding. `q` is scaled already."""
    # The kernel does not promise a gradient of zero at padding.
    k, v = (jnp.where(padding_mask[:, None, :, None], x, 0) for x in (k, v))

    def for_each_example(length: Any) -> Array:
        # Under `vmap` the kernel needs a length for each run too. To depend on q gives it that axis.
        return jnp.where(q[:, 0, 0, 0] > 0, length, length).astype(jnp.int32)

    def in_tiles(x: Heads) -> Array:
        spare = -x.shape[2] % _TILE
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, spare), (0, 0), (0, 0))).astype(_TYPE)

    q_tiles, k_tiles, v_tiles = map(in_tiles, (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q_tiles,
        k_tiles,
        v_tiles,
        scale=1.0,
        is_causal=is_causal,
        query_seq_lengths=for_each_example(q_tiles.shape[1]),
        key_value_seq_lengths=for_each_example(padding_mask.sum(-1).clip(1)),
        implementation=_IMPLEMENTATION,
    )
    return mixed[:, : q.shape[2]].swapaxes(1, 2).astype(q.dtype)


def why_not_fused(width: int, is_causal: bool, options: Mapping[str, Any]) -> str:
    """Tries the kernel on the default device, against the plain way. Gives "" if their values and gradients agree.

    Which cards, widths and compiler `options` it takes differs between releases of cuDNN, and only it can say.
    """
    *arrays, weights = np.random.default_rng(0).normal(0, width**-0.25, (4, 2, 2, 2, _PROBED_TOKENS, width))
    padding_mask = np.arange(_PROBED_TOKENS) < np.array([[_PROBED_TOKENS], [77]])

    def plain(q: Heads, k: Heads, v: Heads, padding_mask: Array, is_causal: bool) -> Heads:
        visible = padding_mask[:, None] & (np.tri(_PROBED_TOKENS, dtype=bool) | (not is_causal))[None]
        return attention_weights(q @ k.mT, visible) @ v

    def results(attend: Any, arrays: list[Array]) -> list[Array]:
        mixed, pull_back = jax.vjp(jax.vmap(lambda q, k, v: attend(q, k, v, padding_mask, is_causal)), *arrays)
        return [mixed, *pull_back(weights.astype(mixed.dtype))]

    both_ways = jax.jit(lambda arrays: [results(attend, arrays) for attend in (fused_attention, plain)])
    try:
        ours, theirs = jax.device_get(both_ways.lower(arrays).compile(dict(options))(arrays))
    except (RuntimeError, ValueError, TypeError) as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    errors = (np.linalg.norm(our - their) / np.linalg.norm(their) for our, their in zip(ours, theirs, strict=True))
    return "" if all(error < _TOLERANCE for error in errors) else "it disagrees with the plain attention"
