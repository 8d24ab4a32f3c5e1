"""Gives an NNX module the two functions that frameworks.py gives a Linen module."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from xorjax.core.tracing import is_key
from xorjax.models.custom.frameworks import State, built, mode_of, taken_by_call
from xorjax.models.custom.submodules import SubmoduleTap
from xorjax.plugins.binding import Bound, Numbers


class Nnx:
    @staticmethod
    def create(bound: Bound, sizes: Any, numbers: Numbers, key: Array, length: int) -> State:
        with _unsharded():
            return _state_of(built(bound, sizes, numbers, False, rngs=nnx.Rngs(key)))

    @staticmethod
    def call(
        bound: Bound, sizes: Any, numbers: Numbers, state: State, tokens: Array, key: Any, is_training: bool, tap: Any
    ) -> tuple[Any, State]:
        key = jax.random.key(0) if key is None else key
        module = _merged(bound, sizes, state, key, is_training)
        if tap:
            _tap_submodules(module, tap)
        output = module(tokens, **taken_by_call(bound, mode_of(is_training) | {"rngs": nnx.Rngs(key)}))
        return output, _state_of(module)

    @staticmethod
    def params_of(submodule: nnx.Module) -> Any:
        return nnx.state(submodule, nnx.Param)

    @staticmethod
    def unwrapped(bound: Bound, sizes: Any, state: State) -> tuple[Any, Any]:
        module = _merged(bound, sizes, state, jax.random.key(0), is_training=False)
        return module, nnx.state(module)


def _unsharded() -> AbstractContextManager[Any]:
    """Keeps annotated variables from asking for a mesh, as they do from Flax 0.12 on."""
    return nnx.use_eager_sharding(False) if hasattr(nnx, "use_eager_sharding") else nullcontext()


def _merged(bound: Bound, sizes: Any, state: State, key: Array, is_training: bool) -> Any:
    graph, generators = _structure(bound, sizes, is_training)
    module = nnx.merge(graph, state.params, _reseeded(generators, key), state.others)
    module.train() if is_training else module.eval()
    return module


def _tap_submodules(module: Any, tap: SubmoduleTap) -> None:
    """Gives each submodule of this copy a subclass whose call goes through the tap. NNX has no hook for that."""
    for path, node in list(nnx.iter_graph(module)):
        if path and isinstance(node, nnx.Module) and callable(node):
            object.__setattr__(node, "__class__", _tapped_class(type(node), functools.partial(tap, path)))


def _tapped_class(base: Any, tap: Any) -> type:
    class Tapped(base):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return tap(self, super().__call__(*args, **kwargs))

    return Tapped


def _split(module: Any) -> Any:
    pieces: Any = nnx.split(module, nnx.Param, nnx.RngState, nnx.Intermediate, ...)
    graph, params, generators, _, others = pieces
    return graph, params, generators, others


def _state_of(module: Any) -> State:
    _, params, _, others = _split(module)
    return State(params, others)


@functools.lru_cache(maxsize=256)
def _structure(bound: Bound, sizes: Any, is_training: bool) -> tuple[Any, Any]:
    """Gives an NNX module without its weights, and the shapes of its random generators."""
    with _unsharded():
        module = nnx.eval_shape(lambda: built(bound, sizes, {}, is_training, rngs=nnx.Rngs(0)))
    graph, _, generators, _ = _split(module)
    return graph, generators


def _reseeded(generators: Any, key: Array) -> Any:
    """Gives each generator a key of its own, and a count of zero."""
    leaves, structure = jax.tree.flatten(generators)

    def fresh(index: int, leaf: Any) -> Array:
        if not is_key(leaf):
            return jnp.zeros(leaf.shape, leaf.dtype)
        return jax.random.split(jax.random.fold_in(key, index), leaf.size).reshape(leaf.shape)

    return jax.tree.unflatten(structure, [fresh(index, leaf) for index, leaf in enumerate(leaves)])
