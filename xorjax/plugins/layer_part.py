"""How a part of a layer is called: on one example, with `param` and `show`. docs/reference/plug-ins.md says more."""

import abc
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from xorjax.core.tensors import Tensor
from xorjax.plugins import layer_checks, layer_probes
from xorjax.plugins.binding import Bound, Contract, Fault, Numbers
from xorjax.plugins.finding import Part
from xorjax.plugins.layer_probes import Inputs, Place

Arguments = dict[str, Any]
Lookup = Callable[[str, Tensor], Array]
"""Gives the value of the parameter that a part asks for."""
Maps = dict[str, Array]


@dataclass(frozen=True, eq=False)
class LayerPart(Contract):
    """A kind of part that lies inside the Transformer, and may have parameters."""

    is_square: ClassVar[bool] = False
    """Whether its result has the tokens on its last axis as well as on the one before."""
    is_token_wise: ClassVar[bool] = False
    """Whether each token's result must follow from that token alone, as decoding assumes."""

    @abc.abstractmethod
    def arguments(self, inputs: Inputs, place: Place) -> Arguments:
        """Makes the arguments of a probe."""

    @abc.abstractmethod
    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Any:
        """Checks what the function returned, and puts it in the form that the model reads."""

    def as_array(self, result: Any, inputs: Inputs) -> Array:
        return jnp.concatenate(jax.tree.leaves(result), -1)

    def check_signature(self, part: Part) -> None:
        if not (self.first or part.takes(*self.given)):
            raise Fault(f"it takes none of the arguments that xorjax gives by name: {', '.join(self.given)}")

    def call(
        self, bound: Bound, arguments: Arguments, numbers: Numbers, lookup: Lookup, maps: Maps | None = None
    ) -> Any:
        """Calls a part on one example. `lookup` gives its parameters, and `maps` takes what it shows."""
        *heads, queries, _ = arguments["q" if "q" in arguments else "x"].shape
        keys = arguments["k"].shape[1] if "k" in arguments else queries

        def show(name: str, values: Any) -> None:
            shown = broadcast(values, (*(heads or [1]), queries, keys), str(name), jnp.float32)
            if maps is not None:
                maps[str(name)] = shown

        returned = bound(arguments | {"param": param_function(lookup), "show": show}, numbers)
        return self.result(bound, returned, arguments)

    def programs(self, bound: Bound, numbers: Numbers, sizes: Any) -> list[Any]:
        return layer_probes.programs(bound, numbers, sizes)

    def check(self, bound: Bound, numbers: Numbers, sizes: Any) -> str:
        return layer_checks.check(bound, numbers, sizes)

    def sample(self, bound: Bound, numbers: Numbers, sizes: Any) -> Any:
        return layer_probes.sample(bound, numbers, sizes)


def param_function(lookup: Lookup) -> Callable[..., Array]:
    """Makes the `param` that a part is given."""

    def param(name: str, shape: Any = (), init: Any = 0.0, spread: Any = 0.0, trains: bool = True) -> Array:
        tensor = Tensor((shape,) if isinstance(shape, int) else tuple(shape), init, spread, trains)
        if not (isinstance(name, str) and re.fullmatch(r"\w+", name, re.ASCII) and tensor.size):
            raise TypeError(f"the parameter {name!r} needs a name of letters, digits and _, and a size above 0")
        return lookup(name, tensor)

    return param


def of_shape(values: Any, shape: tuple[int, ...], name: str, dtype: Any) -> Array:
    """Checks that a function gave an array of exactly this shape."""
    if not isinstance(values, jax.Array | np.ndarray):
        raise TypeError(f"{name} should be an array of shape {shape}, not {type(values).__name__}")
    if values.shape != shape:
        raise TypeError(f"{name} has shape {values.shape}; expected {shape}")
    return jnp.asarray(values, dtype)


def broadcast(values: Any, shape: tuple[int, ...], name: str, dtype: Any) -> Array:
    """Checks that a function gave an array that stands for one of this shape, and gives that."""
    if not isinstance(values, jax.Array | np.ndarray | float | int):
        raise TypeError(f"{name!r} should be an array of shape {shape}, not {type(values).__name__}")
    own = np.shape(values)
    broadcasts = all(size in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False))
    # One axis alone could mean heads, queries or keys.
    if len(own) not in (0, 2, 3) or not broadcasts:
        raise TypeError(f"{name!r} has shape {own}; expected {shape}, or that without its heads or with axes of size 1")
    return jnp.broadcast_to(jnp.asarray(values, dtype), shape)


class TokenWise(LayerPart):
    """A kind of part that maps each token's features to as many others."""

    is_token_wise = True

    def arguments(self, inputs: Inputs, place: Place) -> Arguments:
        return {"x": inputs.x, "gate": inputs.x[:, ::-1]}

    def result(self, bound: Bound, returned: Any, arguments: Mapping[str, Any]) -> Any:
        return of_shape(returned, arguments["x"].shape, "its result", arguments["x"].dtype)
