"""The mixers, which take the place of a layer's self-attention. To add one, write its file here and list it below.

A mixer is the whole sublayer, with its own projections. It maps one example's `x`, of shape (tokens, d_model), to an
array of that shape. It takes any of the arguments in `GIVEN` by name, and its other arguments are its options.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xorjax.plugins.binding import Bound, Numbers
from xorjax.plugins.layer_part import Arguments, LayerPart, Maps, ParamGetter, checked_shape
from xorjax.plugins.layer_probes import CallSite, LayerInputs

BUILT_IN: list[str] = []
"""The name of each built-in mixer, which is also that of its file and of its function."""

GIVEN = ("x", "real", "causal", "layer", "param", "show", "scan")


class MixerContract(LayerPart):
    """Says what a mixer is given, and what it must return."""

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        return {"x": inputs.x, "real": inputs.visible.any(0), "causal": place.causal, "layer": place.layer}

    def call(
        self, bound: Bound, arguments: Arguments, numbers: Numbers, get_param: ParamGetter, maps: Maps | None = None
    ) -> Any:
        return super().call(bound, arguments | {"scan": partial(_scan, arguments["real"])}, numbers, get_param, maps)

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Array:
        x = arguments["x"]
        return checked_shape(returned, x.shape, "its result, (tokens, d_model),", x.dtype)


def _scan(real: Array, step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any) -> Any:
    """Gives the outputs of `jax.lax.scan` over the tokens, where padding leaves the state as it was."""

    def step_unless_padding(state: Any, item: tuple[Array, Any]) -> tuple[Any, Any]:
        is_real, token = item
        new_state, output = step(state, token)
        return jax.tree.map(partial(jnp.where, is_real), new_state, state), output

    return jax.lax.scan(step_unless_padding, state, (real, inputs))[1]


_FUNCTIONS = {name: pkgutil.resolve_name(f"{__name__}.{name}:{name}") for name in BUILT_IN}
MIXERS = MixerContract("mixer", _FUNCTIONS, GIVEN, takes_plug_ins=False, other_names=("attention",))
