"""The mixers, which take the place of a layer's self-attention. The built-in ones are listed at the end.

A mixer is the whole sublayer, with its own projections. It maps one example's `x`, of shape (tokens, d_model), to an
array of that shape. It takes any of the arguments in `GIVEN` by name, and its other arguments are its options.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any

import flax.linen as nn
from jax import Array

from xorjax.parts.mixers.gated_conv import gated_conv
from xorjax.parts.mixers.lstm import lstm
from xorjax.parts.mixers.mamba2 import mamba2
from xorjax.parts.mixers.mlstm import mlstm
from xorjax.parts.mixers.recurrent import NAMED_FORMS, recurrent
from xorjax.plugins.binding import Bound, Fault, Numbers
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_part import Arguments, LayerPart, checked_shape
from xorjax.plugins.layer_probes import CallSite, LayerInputs, LayerSizes, part_calls, probe_inputs
from xorjax.plugins.linen import call_module
from xorjax.plugins.scanning import Scanning

SIZES = ("d_model", "heads", "d_k", "d_v", "layers")
GIVEN = ("x", "real", "causal", "layer", "param", "show", "tap", "scan", "parent", "name", *SIZES)


class MixerContract(LayerPart):
    """Says what a mixer is given, and what it must return."""

    is_sublayer = True

    def check_signature(self, part: Part) -> None:
        is_class = inspect.isclass(part.function)
        if isinstance(part.function, nn.Module) or (is_class and nn.Module not in inspect.getmro(part.function)):  # type: ignore[arg-type]
            raise Fault("it should be a function, or a class that extends flax.linen.Module, and not an instance")
        required = {name for name, (_, default) in part.options.items() if default is ...}
        if of_attention := sorted(required & {"q", "k", "v", "scores", "visible"}):
            raise Fault(f"it takes {', '.join(of_attention)}, as only an attention function does; write `attention =`")
        if not (is_class or part.takes("x")):
            raise Fault("it must take its input, of shape (tokens, d_model), by the name `x`")

    def traces_floats(self, part: Part) -> bool:
        # A module's initialisers may read its fields.
        return not inspect.isclass(part.function)

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        return {"x": inputs.x, "real": inputs.visible.any(0), "causal": place.causal, "layer": place.layer}

    def size_arguments(self, sizes: LayerSizes) -> dict[str, int]:
        return {name: getattr(sizes, name) for name in SIZES}

    def returned(self, bound: Bound, arguments: Arguments, numbers: Numbers) -> Any:
        if inspect.isclass(bound.part.function):
            return call_module(bound, arguments)
        return bound(arguments, numbers)

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Array:
        x = arguments["x"]
        return checked_shape(returned, x.shape, "its result, (tokens, d_model),", x.dtype)


@functools.lru_cache(maxsize=1024)
def heads_of(bound: Bound, sizes: LayerSizes, layer: int) -> tuple[int, int]:
    """Gives the number and the width of the heads in a mixer's activation "heads". Without one, both are 0."""
    calls, shapes = part_calls(bound, {}, sizes), list[tuple[int, ...]]([(0, sizes.max_length, 0)])

    def note(name: str, x: Array) -> Array:
        shapes.append(x.shape)
        return x

    call = next((call for call in calls if call.site.layer == layer), calls[0])
    noting = replace(call, scanning=lambda: Scanning(tap=note, wanted=lambda name: name == "heads"))
    noting.tensors(probe_inputs(sizes, sizes.max_length))
    return shapes[-1][0], shapes[-1][2]


_OTHERS = {function.__name__: function for function in (mamba2, mlstm, lstm, gated_conv)}
_FUNCTIONS = {"recurrent": recurrent, **NAMED_FORMS, **_OTHERS}
MIXERS = MixerContract("mixer", _FUNCTIONS, GIVEN, other_names=("attention",), given_if_required=SIZES)
