"""Makes a Linen module and an NNX module look alike: as functions of their variables, with a tap on each submodule."""

import abc
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace
from jax import Array

from xorjax.core.tracing import is_key
from xorjax.models.taps import LOGITS, Taps
from xorjax.plugins.binding import Bound, Numbers

# Only the user imports NNX. It leans on JAX's internals, so not every pair of their releases can load it.
if TYPE_CHECKING:
    import flax.nnx

MODES = ("train", "training", "is_training", "deterministic")

Variables = tuple[Any, Any]
"""Holds the tree of a module's parameters, and that of its other variables, such as fixed tables."""
SubmoduleTap = Callable[[Sequence[Any], Any, Any], Any]
"""Takes a submodule's path, its parameters and what its call gave, and gives what to go on with."""


@dataclass(frozen=True)
class Framework(abc.ABC):
    """Runs a module's class. `sizes` are its `ModuleSizes`."""

    bound: Bound
    sizes: Any

    @abc.abstractmethod
    def init(self, key: Array, numbers: Numbers) -> Variables:
        """Runs the module's own initialisers."""

    @abc.abstractmethod
    def apply(self, variables: Variables, numbers: Numbers, tokens: Array, key: Any, train: bool, tap: Any) -> Any:
        """Gives the output, and the variables that a call could change, as it leaves them."""

    @abc.abstractmethod
    def unwrapped(self, variables: Variables) -> tuple[Any, Any]:
        """Gives the user's module and its variables, as its own framework has them."""

    def _build(self, numbers: Numbers, train: bool, **more: Any) -> Any:
        return self.bound(self.sizes._asdict() | _mode_flags(train) | more, numbers)

    def _call_arguments(self, train: bool, **more: Any) -> dict[str, Any]:
        taken = inspect.signature(self.bound.part.function.__call__).parameters  # type: ignore[operator]
        return {name: value for name, value in (_mode_flags(train) | more).items() if name in taken}


def _mode_flags(train: bool) -> dict[str, bool]:
    return {name: not train if name == "deterministic" else train for name in MODES}


class Linen(Framework):
    def init(self, key: Array, numbers: Numbers) -> Variables:
        module, tokens = self._build(numbers, False, parent=None), jnp.ones(self.sizes.max_length, jnp.int32)
        variables = dict(nn.unbox(module.init(key, tokens, **self._call_arguments(False))))
        return variables.pop("params", {}), variables

    def apply(self, variables: Variables, numbers: Numbers, tokens: Array, key: Any, train: bool, tap: Any) -> Any:
        def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            output, submodule = method(*args, **kwargs), context.module
            is_a_call = context.method_name == "__call__" and submodule.scope is not None
            return tap(submodule.path, submodule.variables.get("params", {}), output) if is_a_call else output

        params, others = variables
        module, arguments = self._build(numbers, train, parent=None), self._call_arguments(train)
        # Flax serves a stream of any other name from that of "params".
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)} if train else None
        with nn.intercept_methods(intercept) if tap else nullcontext():
            return module.apply({"params": params, **others}, tokens, **arguments, rngs=rngs, mutable=list(others))

    def unwrapped(self, variables: Variables) -> tuple[Any, Any]:
        params, others = variables
        return self._build({}, False, parent=None), {"params": params, **others}


class Nnx(Framework):
    def init(self, key: Any, numbers: Numbers) -> Variables:
        return _split(self._create(key, False))[2]

    def apply(self, variables: Variables, numbers: Numbers, tokens: Array, key: Any, train: bool, tap: Any) -> Any:
        key = jax.random.key(0) if key is None else key
        module = self._merge(variables, key, train)
        # NNX has no hook for a tap, so each submodule of this copy gets a subclass.
        for path, node in list(flax.nnx.iter_graph(module)) if tap else ():
            if path and isinstance(node, flax.nnx.Module) and callable(node):
                object.__setattr__(node, "__class__", _tapped_class(type(node), functools.partial(tap, path)))
        return module(tokens, **self._call_arguments(train, rngs=flax.nnx.Rngs(key))), _split(module)[2]

    def unwrapped(self, variables: Variables) -> tuple[Any, Any]:
        module = self._merge(variables, jax.random.key(0), train=False)
        return module, flax.nnx.state(module)

    def _create(self, key: Any, train: bool) -> Any:
        # From Flax 0.12 on, an annotated variable would ask for a mesh.
        with flax.nnx.use_eager_sharding(False) if hasattr(flax.nnx, "use_eager_sharding") else nullcontext():
            return self._build({}, train, rngs=flax.nnx.Rngs(key))

    def _merge(self, variables: Variables, key: Array, train: bool) -> Any:
        """Makes the module from its variables. Each random generator gets a key of its own, and a count of zero."""
        graph, generators, _ = _abstract_module(self, train)
        leaves, structure = jax.tree.flatten(generators)

        def reset(index: int, leaf: Any) -> Array:
            if not is_key(leaf):
                return jnp.zeros(leaf.shape, leaf.dtype)
            return jax.random.split(jax.random.fold_in(key, index), leaf.size).reshape(leaf.shape)

        generators = jax.tree.unflatten(structure, [reset(index, leaf) for index, leaf in enumerate(leaves)])
        module = flax.nnx.merge(graph, generators, *variables)
        module.train() if train else module.eval()
        return module


def _split(module: Any) -> tuple[Any, Any, Variables]:
    """Splits an NNX module into its graph, its random generators and its variables."""
    pieces: Any = flax.nnx.split(module, flax.nnx.Param, flax.nnx.RngState, flax.nnx.Intermediate, ...)
    graph, params, generators, _, others = pieces
    return graph, generators, (params, others)


@functools.lru_cache(maxsize=256)
def _abstract_module(framework: Nnx, train: bool) -> tuple[Any, Any, Variables]:
    return _split(flax.nnx.eval_shape(lambda: framework._create(0, train)))


def _tapped_class(base: Any, tap: Any) -> type:
    class Tapped(base):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            output = super().__call__(*args, **kwargs)
            return tap(flax.nnx.state(self, flax.nnx.Param), output)

    return Tapped


def framework_of(module: Any) -> Any:
    """Gives `Linen` or `Nnx` for a module's class, and None for anything else."""
    bases = inspect.getmro(module) if inspect.isclass(module) else ()
    if nn.Module in bases:
        return Linen
    return Nnx if "flax.nnx" in sys.modules and flax.nnx.Module in bases else None


def submodule_tap(taps: Taps) -> SubmoduleTap:
    """Makes the tap for one call of the whole module. A submodule's second call is named as in "Dense_0#2"."""
    # The name of the model's own logits is taken from the start.
    calls, outermost = Counter([LOGITS]), current_trace()

    def tap(path: Sequence[Any], _: Any, output: Any) -> Any:
        # An array inside a scan or another transform of the user's cannot be taken out of it.
        if not path or current_trace() != outermost:
            return output
        name = ".".join(map(str, path))
        calls[name] += 1
        name += f"#{calls[name]}" if calls[name] > 1 else ""

        def tap_leaf(leaf_path: tuple[Any, ...], leaf: Any) -> Any:
            is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
            return taps.through(name + jax.tree_util.keystr(leaf_path), leaf) if is_float else leaf

        return jax.tree.map_with_path(tap_leaf, output)

    return tap
