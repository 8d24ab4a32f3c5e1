"""The user's module as the engine sees it: pure functions of one flat dict of float32 tensors."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, keystr

from xorjax.core.tensors import Tensor
from xorjax.families.custom.cell import Sizes
from xorjax.families.custom.frameworks import State, framework_of
from xorjax.parts.plug_ins.binding import Bound, Fault, Numbers

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class FlatModule:
    """A module with its static fields. `numbers` are the fields that are traced."""

    bound: Bound
    sizes: Sizes
    example_numbers: Numbers = field(compare=False, repr=False)
    """Any cell's, since no shape depends on them."""

    def create(self, key: Array, numbers: Numbers, length: int = 0, **other_sizes: int) -> State:
        sizes = self.sizes._replace(**other_sizes)  # type: ignore[arg-type]
        return self._framework.create(self.bound, sizes, numbers, key, length or sizes.max_length)

    def initial(self, seed: Any, numbers: Numbers) -> dict[str, Any]:
        """Runs the module's own initialisers."""
        return jax.device_get(_initial(self, np.uint32(seed), dict(numbers)))

    def call(
        self, tensors: Tensors, numbers: Numbers, tokens: Array, key: Any = None, tap: Any = None
    ) -> tuple[Array, Tensors]:
        """Gives one example's logits, and the variables that do not train as the call leaves them."""
        logits, others = self._framework.call(self.bound, self.sizes, numbers, self._state(tensors), tokens, key, tap)
        shape = (len(tokens), self.sizes.vocabulary)
        if not isinstance(logits, jax.Array) or logits.shape != shape or not jnp.issubdtype(logits.dtype, jnp.floating):
            found = (
                f"{logits.dtype} of shape {logits.shape}" if isinstance(logits, jax.Array) else type(logits).__name__
            )
            raise Fault(
                f"it should give logits of shape (tokens, vocabulary), here {shape}, but gives {found}. "
                "There is no batch axis, and a field named `vocabulary` is filled in with that size"
            )
        return logits.astype(jnp.float32), flattened(State({}, others))

    def unwrapped(self, tensors: Tensors) -> tuple[Any, Any]:
        """Gives the user's module and its variables, as its own framework has them."""
        return self._framework.unwrapped(self.bound, self.sizes, self._state(jax.tree.map(jnp.array, tensors)))

    def shapes(self, length: int = 0, **other_sizes: int) -> dict[str, tuple[int, ...]]:
        """Gives the shapes that the tensors would have for another input or task."""
        return {name: leaf.shape for name, leaf in flattened(self._abstract(length, **other_sizes)).items()}

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        trained = flattened(self._shapes._replace(others={}))
        return {name: Tensor(leaf.shape, trains=name in trained) for name, leaf in flattened(self._shapes).items()}

    @functools.cached_property
    def task_sized(self) -> set[str]:
        """The tensors that have a row or a column for each token or position."""
        larger = self.shapes(vocabulary=2 * self.sizes.vocabulary, max_length=2 * self.sizes.max_length)
        return {name for name, tensor in self.tensors.items() if larger.get(name) != tensor.shape}

    @functools.cached_property
    def activations_of_a_token(self) -> float:
        """How many numbers the backward pass keeps for each token of the longest example."""

        def logits(tensors: Tensors, batch: Any) -> Array:
            return jax.vmap(lambda tokens: self.call(tensors, self.example_numbers, tokens)[0])(batch)

        def kept(examples: int) -> int:
            batch = np.ones((examples, self.sizes.max_length), np.int32)
            pull_back = jax.eval_shape(lambda own: jax.vjp(lambda own: logits(own, batch), own)[1], self.stand_ins)
            return sum(leaf.size for leaf in jax.tree.leaves(pull_back))

        # The difference leaves out the weights, which are kept once.
        return (kept(2) - kept(1)) / self.sizes.max_length + self.sizes.vocabulary

    @property
    def stand_ins(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(tensor.shape, np.float32) for name, tensor in self.tensors.items()}

    @functools.cached_property
    def _shapes(self) -> State:
        return self._abstract()

    def _state(self, tensors: Tensors) -> Any:
        leaves = [tensors[name].astype(leaf.dtype) for name, leaf in flattened(self._shapes).items()]
        return jax.tree.unflatten(jax.tree.structure(self._shapes), leaves)

    def _abstract(self, length: int = 0, **other_sizes: int) -> Any:
        return jax.eval_shape(lambda: self.create(jax.random.key(0), self.example_numbers, length, **other_sizes))

    @property
    def _framework(self) -> Any:
        return framework_of(self.bound.part.function)


def flattened(state: State) -> dict[str, Any]:
    """Names each array by its path, as in "Dense_0.kernel"."""

    def name(path: tuple[Any, ...]) -> str:
        # NNX ends a path with the attribute that holds the array, whose name differs between its releases.
        return keystr(path[:-1] if isinstance(path[-1], GetAttrKey) else path, simple=True, separator=".")

    return {name(path): leaf for tree in state for path, leaf in jax.tree.leaves_with_path(tree)}


def initial_tensors(module: FlatModule, seed: Array, numbers: Numbers) -> dict[str, Array]:
    state = module.create(jax.random.key(seed), numbers)
    return {name: jnp.asarray(leaf, jnp.float32) for name, leaf in flattened(state).items()}


_initial = jax.jit(initial_tensors, static_argnums=0)
