"""The block as a Flax Linen module. This is the module that trains."""

from functools import partial
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from xorjax.models.block.config import NEUTRAL, NORM_EPSILON, OFFSETS, WEIGHTS, BlockConfig
from xorjax.models.taps import LOGITS, Taps
from xorjax.parts import switch
from xorjax.plugins.linen import param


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


class AttentionBlock(nn.Module):
    """The block as a Linen module: rows of -1/+1 tokens in, one logit a row out.

    Its parameters are the tensors that `config` trains. `masks` switches parts of that block off, and
    narrows it, with values that may be traced; it cannot add what `config` leaves out.
    """

    config: BlockConfig
    _are_params_masked: bool = False
    """Whether the parameters fit the masks already, as the engine's do."""
    _is_for_gpu: bool = False
    _taps: Taps = Taps()
    """These read and replace activations. With any, a call takes one row."""

    @nn.compact
    def __call__(
        self, tokens: Float[ArrayLike, "rows tokens"], masks: ComponentMasks | None = None
    ) -> Float[Array, " rows"]:
        chex.assert_rank(jnp.asarray(tokens), 2)
        masks = self._within_config(masks)
        p = {name: self._tensor(name, masks) for name in self.config.tensors}
        tokens = jnp.asarray(tokens, p["w_q"].dtype)
        if self._taps:
            return self._taps.through(LOGITS, self._logit(p, masks, tokens[0]))[None]
        return jax.vmap(partial(self._logit, p, masks))(tokens)

    @nn.nowrap
    def _logit(self, p: dict[str, Array], masks: ComponentMasks, x: Float[Array, " tokens"]) -> Float[Array, ""]:
        """Gives one row's logit. The first token asks, and every token is a key and a value."""
        d_k = masks.d_k if isinstance(masks.d_k, int) else jnp.asarray(masks.d_k, x.dtype)
        is_feature = np.arange(self.config.d_k) < d_k
        x = switch(masks.positional_encoding, lambda x: x + np.sin(np.arange(len(x))).astype(x.dtype), x)
        x = self._tapped("embedding", x)

        # Expanding k and v algebraically is faster, but rounds b_k's and b_v's gradients differently, and that
        # doubles the success rate of cells in which the two start tied (docs/results/xor.md).
        q = self._tapped("q", p["w_q"] * x[0] + p["b_q"]) * d_k**-0.5
        k = self._tapped("k", p["w_k"][None] * x[:, None] + p["b_k"][None])
        v = self._tapped("v", p["w_v"][None] * x[:, None] + p["b_v"][None])
        scores, v = self._apart((q[None] * k, v))
        if self.config.scoring == "dot":
            a = switch(masks.softmax, _softmax, scores.sum(-1))[:, None]
        else:
            a = switch(masks.softmax, lambda scores: _softmax(_only(is_feature[None], scores, -np.inf)), scores)
        a = self._apart(self._tapped("weights", a))
        y = self._tapped("output", self._apart((a * v).sum(0)))

        def layer_norm(y: Array) -> Array:
            # Where the norm is off it sees zeros: an overflow inside it would put NaN in the gradient even if unused.
            centred = _only(is_feature & masks.layer_norm, y - y.sum() * (1 / d_k), 0.0)
            variance = (centred * centred).sum() * (1 / d_k)
            return centred * jax.lax.rsqrt(variance + NORM_EPSILON) * p["gain"] + p["offset"]

        return (self._apart(switch(masks.layer_norm, layer_norm, y)) * p["head_w"]).sum() + p["head_b"][0]

    @nn.nowrap
    def _tapped(self, name: str, x: Array) -> Array:
        return self._taps.through(f"block.{name}", x)

    @nn.nowrap
    def _apart(self, arrays: Any) -> Any:
        """Ends a kernel here. XLA's GPU compiler otherwise takes minutes to weigh the ways of fusing the block."""
        return jax.lax.optimization_barrier(arrays) if self._is_for_gpu else arrays

    @nn.nowrap
    def _within_config(self, masks: ComponentMasks | None) -> ComponentMasks:
        built = ComponentMasks.of(self.config)
        if masks is None or self._are_params_masked:
            return masks or built
        switches = (on and mask for on, mask in zip(built[1:], masks[1:], strict=True))
        return ComponentMasks(jnp.minimum(masks.d_k, built.d_k), *switches)

    @nn.nowrap
    def _tensor(self, name: str, masks: ComponentMasks) -> Array:
        """Gives a tensor as a vector: neutral where it does not train, and zero past `masks.d_k`."""
        declared = self.config.declared(name)
        if self._are_params_masked:
            return param(self, name, declared).ravel()
        tensor = jnp.full(declared.shape, NEUTRAL[name])
        if declared.trains:
            is_on = masks.weights if name in WEIGHTS else masks.bias if name in OFFSETS else True
            tensor = jnp.where(is_on, param(self, name, declared), tensor)
        return jnp.where(jnp.arange(declared.size) < masks.d_k, tensor.ravel(), 0)


def _only(keep: Any, x: Array, elsewhere: float) -> Array:
    keeps_all = isinstance(keep, np.ndarray) and keep.all()
    return x if keeps_all else jnp.where(keep, x, elsewhere)


def _softmax(scores: Array) -> Array:
    # One reciprocal a row: `jax.nn.softmax` divides every entry, and again in the gradient.
    powers = jnp.exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True))
    return powers * (1 / powers.sum(-1, keepdims=True))
