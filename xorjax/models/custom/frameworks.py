"""Makes a Linen module and an NNX module look alike: a function that creates the state, and one that calls it."""

import inspect
import sys
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import GetAttrKey, keystr

from xorjax.models.custom.submodules import SubmoduleTap
from xorjax.plugins.binding import Bound, Numbers

MODES = ("train", "training", "is_training", "deterministic")


class State(NamedTuple):
    params: Any
    others: Any
    """Variables that do not train, such as fixed tables."""


def named_leaves(state: State) -> dict[str, Any]:
    """Names each array by its path, as in "Dense_0.kernel"."""

    def name(path: tuple[Any, ...]) -> str:
        # NNX ends a path with the attribute that holds the array, whose name differs between its releases.
        return keystr(path[:-1] if isinstance(path[-1], GetAttrKey) else path, simple=True, separator=".")

    return {name(path): leaf for tree in state for path, leaf in jax.tree.leaves_with_path(tree)}


def mode_of(is_training: bool) -> dict[str, bool]:
    return {name: is_training != (name == "deterministic") for name in MODES}


def built(bound: Bound, sizes: Any, numbers: Numbers, is_training: bool, **more: Any) -> Any:
    return bound(sizes._asdict() | mode_of(is_training) | more, numbers)


def taken_by_call(bound: Bound, offered: dict[str, Any]) -> dict[str, Any]:
    taken = inspect.signature(bound.part.function.__call__).parameters  # type: ignore[operator]
    return {name: value for name, value in offered.items() if name in taken}


class Linen:
    @staticmethod
    def create(bound: Bound, sizes: Any, numbers: Numbers, key: Array, length: int) -> State:
        module = built(bound, sizes, numbers, False, parent=None)
        variables = nn.unbox(module.init(key, jnp.ones(length, jnp.int32), **taken_by_call(bound, mode_of(False))))
        return State(variables.get("params", {}), {name: own for name, own in variables.items() if name != "params"})

    @staticmethod
    def call(
        bound: Bound, sizes: Any, numbers: Numbers, state: State, tokens: Array, key: Any, is_training: bool, tap: Any
    ) -> tuple[Any, State]:
        """Gives the output, and the variables that a call could change, as it leaves them."""
        module, mode = built(bound, sizes, numbers, is_training, parent=None), mode_of(is_training)
        variables = {"params": state.params, **state.others}
        # Flax serves a stream of any other name from that of "params".
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)} if is_training else None
        with nn.intercept_methods(partial(_intercepted, tap)) if tap else nullcontext():
            arguments = taken_by_call(bound, mode)
            output, others = module.apply(variables, tokens, **arguments, rngs=rngs, mutable=list(state.others))
        return output, State({}, others)

    @staticmethod
    def params_of(submodule: nn.Module) -> Any:
        return submodule.variables.get("params", {})

    @staticmethod
    def unwrapped(bound: Bound, sizes: Any, state: State) -> tuple[Any, Any]:
        return built(bound, sizes, {}, False, parent=None), {"params": state.params, **state.others}


def _intercepted(tap: SubmoduleTap, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    output = method(*args, **kwargs)
    is_a_call = context.method_name == "__call__" and context.module.scope is not None
    return tap(context.module.path, context.module, output) if is_a_call else output


def framework_of(module: Any) -> Any:
    """Gives `Linen` or `Nnx` for a module's class, and None for anything else."""
    if not inspect.isclass(module):
        return None
    if issubclass(module, nn.Module):
        return Linen
    # Only the user imports NNX. It leans on JAX's internals, so not every pair of their releases can load it.
    if (nnx := sys.modules.get("flax.nnx")) and issubclass(module, nnx.Module):
        from xorjax.models.custom.nnx_modules import Nnx

        return Nnx
    return None
