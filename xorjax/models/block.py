"""The block: its forward function, and a thin Linen module over it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from xorjax.models.block_config import BIASES, NEUTRAL, NORM_EPSILON, WEIGHTS, BlockConfig, Scoring

# Inside `forward` every array has these four axes, of size 1 where it does not vary. XLA vectorises the
# last axis, and the others hold only 1 to 4 entries each, so the runs go last.
ROWS, TOKENS, FEATURES, RUNS = range(4)


class ComponentMasks(NamedTuple):
    """A block's flags as values that `jit` and `vmap` can trace.

    Where a flag is a Python value, the part that it turns off is not built at all.
    """

    d_k: Any
    weights: Any
    bias: Any
    positional_encoding: Any
    softmax: Any
    layer_norm: Any

    @classmethod
    def of(cls, config: BlockConfig) -> "ComponentMasks":
        return cls(*(getattr(config, name) for name in cls._fields))


def forward(
    params: Mapping[str, Float[Array, "features runs"]],
    tokens: Float[ArrayLike, "rows tokens"],
    scoring: Scoring,
    masks: ComponentMasks,
) -> Float[Array, "rows runs"]:
    """Logits for many runs at once. Frozen tensors must be neutral, and features past `d_k` zero."""
    p = {name: tensor[None, None] for name, tensor in params.items()}
    dtype = p["w_q"].dtype
    d_k = _each_run(masks.d_k).astype(dtype)
    is_feature = np.arange(p["w_q"].shape[FEATURES], dtype=dtype).reshape(1, 1, -1, 1) < d_k

    x = jnp.asarray(tokens, dtype)[:, :, None, None]
    positions = np.sin(np.arange(x.shape[TOKENS])).astype(dtype).reshape(1, -1, 1, 1)
    x = _switch(masks.positional_encoding, lambda x: x + positions, x)

    # Expanding k and v algebraically is faster, but rounds b_k's and b_v's gradients differently, and that
    # doubles the success rate of cells in which the two start tied (docs/xor.md).
    q = (p["w_q"] * x[:, :1] + p["b_q"]) * d_k**-0.5
    k = p["w_k"] * x + p["b_k"]
    v = p["w_v"] * x + p["b_v"]
    if scoring == "dot":
        a = _switch(masks.softmax, lambda s: _softmax(s, TOKENS), _sum(q * k, FEATURES))
    else:
        a = _switch(masks.softmax, lambda s: _softmax(_only(is_feature, s, -np.inf), FEATURES), q * k)
    y = _sum(a * v, TOKENS)

    def layer_norm(y: Array) -> Array:
        # Where the norm is off it sees zeros: an overflow inside it would put NaN in the gradient even if unused.
        centred = _only(is_feature & _each_run(masks.layer_norm), y - _sum(y, FEATURES) * (1 / d_k), 0.0)
        variance = _sum(centred * centred, FEATURES) * (1 / d_k)
        return centred * jax.lax.rsqrt(variance + NORM_EPSILON) * p["gain"] + p["offset"]

    y = _switch(masks.layer_norm, layer_norm, y)
    return (_sum(y * p["head_w"], FEATURES) + p["head_b"])[:, 0, 0]


def _each_run(flag: Any) -> Any:
    return (flag if isinstance(flag, jax.Array) else np.asarray(flag)).reshape(1, 1, 1, -1)


def _switch(flag: Any, part: Callable[[Array], Array], x: Array) -> Array:
    """`part(x)` where the flag is on, and `x` where it is off."""
    if isinstance(flag, bool):
        return part(x) if flag else x
    return jnp.where(_each_run(flag), part(x), x)


def _only(keep: Any, x: Array, elsewhere: float) -> Array:
    keeps_all = isinstance(keep, np.ndarray) and keep.all()
    return x if keeps_all else jnp.where(keep, x, elsewhere)


def _sum(x: Array, axis: int) -> Array:
    return x.sum(axis, keepdims=True)


def _softmax(scores: Array, axis: int) -> Array:
    # One reciprocal a row: `jax.nn.softmax` divides every entry, and again in the gradient.
    powers = jnp.exp(scores - jax.lax.stop_gradient(scores).max(axis, keepdims=True))
    return powers * (1 / _sum(powers, axis))


class AttentionBlock(nn.Module):
    """The block as a Linen module: rows of -1/+1 tokens in, one logit a row out.

    Its parameters are the tensors that `config` trains. `masks` switches parts of that block off, and
    narrows it, with values that may be traced; it cannot add what `config` leaves out.
    """

    config: BlockConfig

    @nn.compact
    def __call__(
        self, tokens: Float[ArrayLike, "rows tokens"], masks: ComponentMasks | None = None
    ) -> Float[Array, " rows"]:
        chex.assert_rank(jnp.asarray(tokens), 2)
        config = self.config
        built = ComponentMasks.of(config)
        if masks is not None:
            switches = (on and mask for on, mask in zip(built[1:], masks[1:], strict=True))
            built = ComponentMasks(jnp.minimum(masks.d_k, config.d_k), *switches)
        is_on = dict.fromkeys(WEIGHTS, built.weights) | dict.fromkeys(BIASES, built.bias)

        params = {}
        for name in config.tensors:
            tensor = jnp.full(config.shape(name), NEUTRAL[name])
            if name in config.trained:
                tensor = jnp.where(is_on.get(name, True), self.param(name, self._draw, name), tensor)
            tensor = tensor.reshape(-1, 1)
            params[name] = jnp.where(jnp.arange(len(tensor))[:, None] < built.d_k, tensor, 0)
        return forward(params, tokens, config.scoring, built)[:, 0]

    def _draw(self, key: Array, name: str) -> Array:
        centre, spread = self.config.initial_range(name)
        return centre + spread * jax.random.uniform(key, self.config.shape(name), minval=-1, maxval=1)
