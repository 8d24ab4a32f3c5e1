"""What an attention function is given, and what it must return."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from xorjax.plugins.binding import Bound, Numbers
from xorjax.plugins.layer_part import Arguments, LayerPart, Maps, ParamGetter, checked_shape
from xorjax.plugins.layer_probes import CallSite, LayerInputs

SCORES = ("scores", "half_scores")
GIVEN = (*LayerInputs._fields, *SCORES, "real", "causal", "layer", "max_length", "sink", "dropout", "param", "show")


class AttentionContract(LayerPart):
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
