"""Logit biases: functions that add terms to the logits of self-attention. The built-in ones are in `LOGIT_BIASES`."""

from collections.abc import Callable, Mapping
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from xorjax.parts.attention.scores import Term, dense
from xorjax.parts.biases.ascender import ascender
from xorjax.plugins.binding import Bound, Fault, with_options
from xorjax.plugins.checking import blaming
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_part import Arguments, LayerPart, checked_broadcast
from xorjax.plugins.layer_probes import CallSite, LayerInputs
from xorjax.plugins.linen import vmap_part

GIVEN = (*LayerInputs._fields, "param", "show")


class BiasContract(LayerPart):
    """Says what a logit bias is given, and what it must return."""

    is_square = True

    def check_signature(self, part: Part) -> None:
        if not part.takes(*GIVEN):
            raise Fault(f"a bias takes some of the arguments {', '.join(GIVEN)}, by those names")

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        return inputs._asdict()

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> dict[str, Term]:
        named = returned if isinstance(returned, Mapping) else {bound.name.rpartition(":")[2]: returned}
        return {str(name): _checked(term, name, arguments["q"]) for name, term in named.items()}

    def as_array(self, result: dict[str, Term], inputs: LayerInputs) -> Array:
        return _total(result, inputs.q)


LOGIT_BIASES = BiasContract("logit_bias", {"ascender": ascender}, GIVEN, other_names=("none",), takes_lists=False)


def _checked(term: Any, name: str, q: Array) -> Term:
    heads, tokens, _ = q.shape
    if not (isinstance(term, tuple) and len(term) == 2):
        return checked_broadcast(term, (heads, tokens, tokens), name, q.dtype)
    shape = (heads, tokens, *np.shape(term[0])[-1:])
    return checked_broadcast(term[0], shape, name, q.dtype), checked_broadcast(term[1], shape, name, q.dtype)


def _total(terms: Mapping[str, Term], q: Array) -> Array:
    return sum(map(dense, terms.values()), jnp.zeros((*q.shape[:2], q.shape[1]), q.dtype))


class LogitBias(nn.Module):
    """Gives the `bias` of `jax.nn.dot_product_attention`, from arrays in that function's layout.

    `function` is "ascender" or a bias function. `mask` must be the one that the attention uses, causality
    included: a bias that is computed without it and masked afterwards leaks.
    """

    function: str | Callable[..., Any] = "ascender"
    options: Mapping[str, Any] | None = None

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch tokens d_model"],
        query: Float[Array, "batch tokens heads d_k"],
        key: Float[Array, "batch tokens heads d_k"],
        value: Float[Array, "batch tokens heads d_v"],
        mask: Bool[Array, "#batch 1 #tokens tokens"] | None = None,
    ) -> Float[Array, "batch heads tokens tokens"]:
        chex.assert_rank([x, query, key, value], [3, 4, 4, 4])
        batch, tokens, _ = x.shape
        visible = jnp.broadcast_to(True if mask is None else mask, (batch, 1, tokens, tokens))[:, 0].astype(bool)
        inputs = LayerInputs(x, query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), visible)
        part = LOGIT_BIASES.find(self.function)
        with blaming(part):
            LOGIT_BIASES.check_signature(part)
        terms, _ = vmap_part(self, with_options(part, self.options or {}), {}, inputs._asdict())
        return jax.vmap(_total)(terms, inputs.q)
