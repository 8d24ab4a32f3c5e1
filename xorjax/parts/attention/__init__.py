"""Attention functions, which take the softmax's place in self-attention. The built-in ones are listed at the end."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from xorjax.parts.attention.variants import differential, gated_linear, linear, relu, sigmoid, softpick
from xorjax.parts.mixers import MIXERS
from xorjax.plugins.binding import Bound, Numbers
from xorjax.plugins.layer_part import Arguments, LayerPart, Maps, ParamGetter, checked_shape
from xorjax.plugins.layer_probes import CallSite, LayerInputs
from xorjax.plugins.linen import vmap_part

SCORES = ("scores", "half_scores")
_TOOLS = ("dropout", "param", "show", "scan")
GIVEN = (*LayerInputs._fields, *SCORES, "real", "causal", "layer", "max_length", "sink", *_TOOLS)


class AttentionContract(LayerPart):
    """Says what an attention function is given, and what it must return."""

    def hint(self, name: Any) -> str:
        is_a_mixer = isinstance(name, str) and name in MIXERS.built_in
        return f"That is a mixer: write mixer = {name!r}." if is_a_mixer else super().hint(name)

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        q, k = inputs.q, inputs.k
        middle = q.shape[-1] // 2
        halves = [q[..., half] @ k[..., half].mT for half in (slice(middle), slice(middle, None))]
        scores = {"scores": sum(halves) * q.shape[-1] ** -0.5, "half_scores": jnp.stack(halves) * (middle or 1) ** -0.5}
        # A model without a sink gives -inf, so the probes try both.
        others = {"real": inputs.visible.any(0), "sink": jnp.where(jnp.arange(len(q)) % 2, 0, -jnp.inf)}
        return inputs._asdict() | scores | others | {"kept": jnp.ones(())} | place._asdict()

    def call(
        self, bound: Bound, arguments: Arguments, numbers: Numbers, get_param: ParamGetter, maps: Maps | None = None
    ) -> Any:
        def dropout(weights: Array) -> Array:
            return weights if arguments["kept"] is None else weights * arguments["kept"]

        return super().call(bound, arguments | {"dropout": dropout}, numbers, get_param, maps)

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Array:
        q, v = arguments["q"], arguments["v"]
        return checked_shape(returned, (*q.shape[:2], v.shape[2]), "its result, (heads, tokens, d_v),", v.dtype)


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


_FUNCTIONS = {f.__name__: f for f in (sigmoid, relu, softpick, differential, linear, gated_linear)}
ATTENTIONS = AttentionContract("attention", _FUNCTIONS, GIVEN, other_names=("softmax",), given_if_required=("scan",))

TAKE_ONE_QUERY = (sigmoid, relu, softpick, differential)
"""These treat each query alone. So they can be given a block of queries, or in decoding the newest and a KV cache."""
