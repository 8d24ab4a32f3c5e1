"""Holds parameters in Flax Linen modules: those of the built-in models, and those that a part asks for."""

import functools
import operator
from contextlib import nullcontext
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from xorjax.core.tensors import Tensor
from xorjax.plugins.binding import Bound, Fault, Numbers
from xorjax.plugins.checking import blaming
from xorjax.plugins.layer_part import Arguments, Maps
from xorjax.plugins.probing import ParamGetter, trace_params
from xorjax.plugins.scanning import Scanner, Scanning

DECLARED = "declared"
"""In a dry run, which makes this collection alone mutable, a module notes each `Tensor` there and uses zeros."""


def is_dry_run(module: nn.Module) -> bool:
    return module.scope is not None and module.scope.mutable == DECLARED


def param(module: nn.Module, name: str, tensor: Tensor) -> Array:
    """Gives a parameter of the module. One that does not train has a gradient of zero."""
    if is_dry_run(module):
        module.put_variable(DECLARED, name, tensor)
        return jnp.zeros(tensor.shape)
    value = _stored(module, name)
    # `module.param` traces the random draw again at every call, so it is left to create, unbox or refuse a value.
    if getattr(value, "shape", None) != tensor.shape:
        draw = tensor.initialiser or partial(jax.random.uniform, minval=-1, maxval=1)
        value = module.param(name, lambda key: tensor.centre + tensor.spread * jnp.asarray(draw(key, tensor.shape)))
    return jnp.asarray(value) if tensor.trains else jax.lax.stop_gradient(value)


def _stored(module: nn.Module, name: str) -> Any:
    """Looks a parameter up. One whose name has dots may lie in nested dicts."""
    first, *others = name.split(".")
    if module.has_variable("params", name) or not module.has_variable("params", first):
        return module.get_variable("params", name)
    return functools.reduce(operator.getitem, others, module.get_variable("params", first))


def call_module(bound: Bound, arguments: Arguments) -> Any:
    """Calls a part that is a Linen module. Its parameters become the part's, and start as its initialisers say."""
    x, plain = arguments["x"], tuple(item for item in arguments.items() if isinstance(item[1], int))
    initial = partial(_initial_variables, bound, plain, jax.ShapeDtypeStruct(x.shape, x.dtype))
    variables, params = jax.eval_shape(lambda: initial(jax.random.key(0))), {}
    for name, array in variables.items():
        if not name.startswith("params.") or array.dtype != x.dtype:
            raise Fault(f"its variable {name!r} is no parameter of type {x.dtype}, and a mixer can hold no others")
        tensor = Tensor(array.shape, spread=1.0, initialiser=lambda key, _, name=name: initial(key)[name])
        params[name] = arguments["get_param"](name.removeprefix("params."), tensor)
    module, call_arguments = _module_of(bound, arguments)
    return module.apply(unflatten_dict(params, sep="."), x, **call_arguments)


def _module_of(bound: Bound, arguments: Arguments) -> tuple[nn.Module, Arguments]:
    """Makes a part's module, and gives the further arguments of its call."""
    cls: Any = bound.part.function
    given = {name: value for name, value in arguments.items() if bound.part.is_given(name) and name != "x"}
    fields = {name: given.pop(name) for name in cls.__dataclass_fields__ if name in given}
    return cls(**fields, **dict(bound.options), parent=None), given


@partial(jax.jit, static_argnums=(0, 1, 2))
def _initial_variables(bound: Bound, plain: Any, like_x: jax.ShapeDtypeStruct, key: Array) -> dict[str, Array]:
    x, real = jnp.zeros(like_x.shape, like_x.dtype), jnp.ones(like_x.shape[0], bool)
    scanner = Scanner(Scanning("forward_only"), real)
    tools = {"real": real, "scan": scanner.scan, "tap": scanner.tap, "show": lambda name, values: None}
    module, call_arguments = _module_of(bound, dict(plain) | tools)
    return dict(flatten_dict(nn.unbox(module.init(key, x, **call_arguments)), sep="."))


def vmap_part(module: nn.Module, bound: Bound, numbers: Numbers, batched: Arguments, **shared: Any) -> tuple[Any, Maps]:
    """Calls a part on each example of a batch, with its parameters in `module`. Gives its result and what it shows."""
    scanning = shared.get("scanning", Scanning())
    is_shown = module.is_mutable_collection("intermediates") and not module.is_initializing()

    def on_example(get_param: ParamGetter, arrays: Arguments) -> tuple[Any, Maps]:
        maps: Maps = {}
        return bound.part.kind.call(bound, arrays | shared, numbers, get_param, maps if is_shown else None), maps

    def on_batch(get_param: ParamGetter, arrays: Arguments) -> tuple[Any, Maps]:
        if scanning.tap is None and scanning.states is None:
            return jax.vmap(partial(on_example, get_param))(arrays)
        # No activation or state could be taken out of `jax.vmap`. Whoever wants those gives a batch of one example.
        example = jax.tree.map(partial(jnp.squeeze, axis=0), arrays)
        return jax.tree.map(lambda array: array[None], on_example(get_param, example))

    if not (module.is_mutable_collection("params") or is_dry_run(module)):
        return on_batch(partial(param, module), batched)
    # Flax cannot create a parameter inside `jax.vmap`, so a first trace only finds out which there are.
    # A built-in part is not probed, so this is where it may refuse its sizes or the kind of model.
    with blaming(bound.part) if bound.part.is_built_in else nullcontext():
        tensors, shapes = trace_params(on_batch, batched)
    params = {name: param(module, name, tensor) for name, tensor in tensors.items()}
    if is_dry_run(module):
        return jax.tree.map(jnp.zeros_like, shapes)
    return on_batch(lambda name, _: params[name], batched)


def apply_part(module: nn.Module, bound: Bound, numbers: Numbers, batched: Arguments, **shared: Any) -> Any:
    """Gives a part's result on a batch, and leaves what it shows in "intermediates"."""
    result, maps = vmap_part(module, bound, numbers, batched, **shared)
    if maps:
        module.sow("intermediates", "maps", maps)
    return result


class PartModule(nn.Module):
    """Holds one part's parameters, under a name of its own."""

    bound: Any

    @nn.compact
    def __call__(self, numbers: Numbers, batched: Arguments, **shared: Any) -> Any:
        return apply_part(self, self.bound, numbers, batched, **shared)
