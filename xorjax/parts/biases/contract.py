"""What a logit bias is given, and what it must return."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.parts.attention.scores import Term, dense
from xorjax.plugins.binding import Bound, Fault
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_part import Arguments, LayerPart, checked_broadcast
from xorjax.plugins.layer_probes import CallSite, LayerInputs

GIVEN = (*LayerInputs._fields, "param", "show")

Terms = dict[str, Term]


class BiasContract(LayerPart):
    is_square = True

    def check_signature(self, part: Part) -> None:
        if not part.takes(*GIVEN):
            raise Fault(f"a bias takes some of the arguments {', '.join(GIVEN)}, by those names")

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        return inputs._asdict()

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Terms:
        named = returned if isinstance(returned, Mapping) else {bound.name.rpartition(":")[2]: returned}
        return {str(name): _checked(term, name, arguments["q"]) for name, term in named.items()}

    def as_array(self, result: Terms, inputs: LayerInputs) -> Array:
        return total(result, inputs.q)


def _checked(term: Any, name: str, q: Array) -> Term:
    heads, tokens, _ = q.shape
    if not (isinstance(term, tuple) and len(term) == 2):
        return checked_broadcast(term, (heads, tokens, tokens), name, q.dtype)
    shape = (heads, tokens, *np.shape(term[0])[-1:])
    return checked_broadcast(term[0], shape, name, q.dtype), checked_broadcast(term[1], shape, name, q.dtype)


def total(terms: Mapping[str, Term], q: Array) -> Array:
    return sum(map(dense, terms.values()), jnp.zeros((*q.shape[:2], q.shape[1]), q.dtype))
