"""How a part of a layer is called: on one example, with `param` and `show`. docs/reference/plug-ins.md says more."""

import abc
import re
from collections.abc import Callable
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
from xorjax.plugins.layer_probes import CallSite, LayerInputs, LayerSizes
from xorjax.plugins.probing import ParamGetter
from xorjax.plugins.scanning import Scanner, Scanning

Arguments = dict[str, Any]
Maps = dict[str, Array]
"""Holds what a part shows, by name."""


@dataclass(frozen=True, eq=False)
class LayerPart(Contract):
    """A kind of part that lies inside the Transformer, and may have parameters."""

    is_square: ClassVar[bool] = False
    """Says whether its result has the tokens on its last axis as well as on the one before."""
    is_token_wise: ClassVar[bool] = False
    """Says whether each token's result must follow from that token alone, as decoding assumes."""
    is_sublayer: ClassVar[bool] = False
    """Says whether it has projections of its own, so that the model learns nothing there unless its parameters do."""

    @abc.abstractmethod
    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        """Makes the arguments of a probe."""

    @abc.abstractmethod
    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Any:
        """Checks what the function returned, and puts it in the form that the model reads."""

    def as_array(self, result: Any, inputs: LayerInputs) -> Array:
        return jnp.concatenate(jax.tree.leaves(result), -1)

    def size_arguments(self, sizes: LayerSizes) -> dict[str, int]:
        """Gives those of the model's sizes that a part of this kind may take."""
        return {}

    def returned(self, bound: Bound, arguments: Arguments, numbers: Numbers) -> Any:
        """Calls the user's code."""
        return bound(arguments, numbers)

    def check_signature(self, part: Part) -> None:
        if not (self.first or part.takes(*self.given)):
            raise Fault(f"it takes none of the arguments that xorjax gives by name: {', '.join(self.given)}")

    def call(
        self, bound: Bound, arguments: Arguments, numbers: Numbers, get_param: ParamGetter, maps: Maps | None = None
    ) -> Any:
        """Calls a part on one example. `get_param` gives its parameters, and `maps` takes what it shows.

        The argument "scanning" may say how its scans and taps run.
        """
        *heads, queries, _ = arguments["q" if "q" in arguments else "x"].shape
        keys = arguments["k"].shape[1] if "k" in arguments else queries
        scanner = Scanner(arguments.get("scanning", Scanning()), arguments.get("real", np.ones(queries, bool)))

        def show(name: str, values: Any) -> None:
            if maps is None and callable(values):
                return
            values = scanner.untapped(values) if callable(values) else values
            # A mixer says by its maps how many heads it has.
            rows = heads or (np.shape(values)[:-2] if "scan" in self.given else ()) or [1]
            shown = checked_broadcast(values, (*rows, queries, keys), str(name), jnp.float32)
            if maps is not None:
                maps[str(name)] = shown

        names: set[str] = set()

        def get_new_param(name: str, tensor: Tensor) -> Any:
            # JAX may trace a step twice, so only the calls outside any loop are counted.
            if self.is_sublayer and scanner.is_outermost and not bound.part.is_built_in:
                if name in names:
                    raise TypeError(
                        f"the parameter {name!r} is created twice; rename one, or to share it keep the array"
                    )
                names.add(name)
            return get_param(name, tensor)

        tools = {"param": param_function(get_new_param), "get_param": get_param, "show": show}
        given = arguments | tools | {"scan": scanner.scan, "tap": scanner.tap}
        return self.result(bound, self.returned(bound, given, numbers), arguments)

    def rereads(self, bound: Bound, numbers: Numbers, sizes: LayerSizes) -> bool:
        return bound.part.is_given("scan") and layer_checks.mixes_outside_scans(bound, numbers, sizes)

    def programs(self, bound: Bound, numbers: Numbers, sizes: LayerSizes) -> list[Any]:
        return layer_probes.programs(bound, numbers, sizes)

    def check(self, bound: Bound, numbers: Numbers, sizes: LayerSizes) -> str:
        return layer_checks.check(bound, numbers, sizes)

    def sample(self, bound: Bound, numbers: Numbers, sizes: LayerSizes) -> Any:
        return layer_probes.sample(bound, numbers, sizes)


def param_function(get_param: ParamGetter) -> Callable[..., Array]:
    """Makes the `param` that a part is given."""

    def param(
        name: str, shape: Any = (), init: Any = 0.0, spread: Any = 0.0, trains: bool = True, decays: bool = True
    ) -> Array:
        tensor = Tensor((shape,) if isinstance(shape, int) else tuple(shape), init, spread, trains, decays)
        if callable(init):
            if spread:
                raise TypeError(f"the parameter {name!r} has a function as init, so it takes no spread")
            tensor = tensor._replace(centre=0.0, spread=1.0, initialiser=init)
        if not (isinstance(name, str) and re.fullmatch(r"\w+", name, re.ASCII) and tensor.size):
            raise TypeError(f"the parameter {name!r} needs a name of letters, digits and _, and a size above 0")
        return get_param(name, tensor)

    return param


def checked_shape(values: Any, shape: tuple[int, ...], name: str, dtype: Any) -> Array:
    """Checks that a function gave an array of exactly this shape."""
    if not isinstance(values, jax.Array | np.ndarray):
        raise TypeError(f"{name} should be an array of shape {shape}, not {type(values).__name__}")
    if values.shape != shape:
        raise TypeError(f"{name} has shape {values.shape}; expected {shape}")
    return jnp.asarray(values, dtype)


def checked_broadcast(values: Any, shape: tuple[int, ...], name: str, dtype: Any) -> Array:
    """Checks that a function gave an array that stands for one of this shape, and gives that."""
    if not isinstance(values, jax.Array | np.ndarray | float | int):
        raise TypeError(f"{name!r} should be an array of shape {shape}, not {type(values).__name__}")
    found = np.shape(values)
    broadcasts = all(size in (1, full) for size, full in zip(found[::-1], shape[::-1], strict=False))
    # One axis alone could mean heads, queries or keys.
    if len(found) not in (0, 2, 3) or not broadcasts:
        expected = f"{shape}, or that without its heads or with axes of size 1"
        raise TypeError(f"{name!r} has shape {found}; expected {expected}")
    return jnp.broadcast_to(jnp.asarray(values, dtype), shape)


class TokenWise(LayerPart):
    """A kind of part that maps each token's features to as many others."""

    is_token_wise = True

    def arguments(self, inputs: LayerInputs, place: CallSite) -> Arguments:
        return {"x": inputs.x, "gate": inputs.x[:, ::-1]}

    def result(self, bound: Bound, returned: Any, arguments: Arguments) -> Any:
        return checked_shape(returned, arguments["x"].shape, "its result", arguments["x"].dtype)
