"""The user's module as the engine sees it: pure functions of one flat dict of arrays."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, use_abstract_mesh

from xorjax.core.tensors import Tensor, packed_shape
from xorjax.core.tracing import is_key, with_key_as_bits
from xorjax.models.custom.frameworks import State, framework_of, named_leaves
from xorjax.models.custom.roles import Role, roles_of
from xorjax.models.custom.submodules import SubmoduleTap
from xorjax.plugins.binding import Bound, Fault, Numbers

Tensors = Mapping[str, Any]


class ModuleSizes(NamedTuple):
    """What a module is told of its task, and what it will meet there."""

    vocabulary: int
    max_length: int
    layout: str
    meets_padding: bool
    lengths: tuple[int, ...] = ()
    """These are all the numbers of tokens that the study calls it on, shortest first."""
    trained_lengths: tuple[int, ...] = ()
    """These are the lengths that occur in training."""


@dataclass(frozen=True)
class FlatModule:
    """A module with its static fields. `numbers` are the fields that are traced."""

    bound: Bound
    sizes: ModuleSizes
    example_numbers: Numbers = field(compare=False, repr=False)
    """Any cell's, since no shape depends on them."""

    def create(self, key: Array, numbers: Numbers, length: int = 0, **other_sizes: int) -> State:
        sizes = self.sizes._replace(**other_sizes)  # type: ignore[arg-type]
        return self.framework.create(self.bound, sizes, numbers, key, length or sizes.max_length)

    def initial(self, seed: Any, numbers: Numbers) -> dict[str, Any]:
        """Runs the module's own initialisers."""
        return jax.device_get(_initial(self, np.uint32(seed), dict(numbers)))

    def call(
        self,
        tensors: Tensors,
        numbers: Numbers,
        tokens: Array,
        key: Any = None,
        is_training: bool = False,
        tap: SubmoduleTap | None = None,
    ) -> tuple[Array, Tensors]:
        """Gives one example's logits, and the variables that a call could change, as it leaves them."""
        # A run lies on one device. Flax would apply the module's partitioning to the engine's mesh, if it saw that.
        with use_abstract_mesh(AbstractMesh((), ())):
            state = self._state(tensors)
            logits, after = self.framework.call(self.bound, self.sizes, numbers, state, tokens, key, is_training, tap)
        shape = (len(tokens), self.sizes.vocabulary)
        if not isinstance(logits, jax.Array) or logits.shape != shape or not jnp.issubdtype(logits.dtype, jnp.floating):
            found = (
                f"{logits.dtype} of shape {logits.shape}" if isinstance(logits, jax.Array) else type(logits).__name__
            )
            raise Fault(
                f"it should give logits of shape (tokens, vocabulary), here {shape}, but gives {found}. "
                "There is no batch axis, and a field named `vocabulary` is filled in with that size"
            )
        return logits.astype(jnp.float32), _arrays(after)

    def unwrapped(self, tensors: Tensors) -> tuple[Any, Any]:
        """Gives the user's module and its variables, as its own framework has them."""
        return self.framework.unwrapped(self.bound, self.sizes, self._state(tensors))

    def shapes(self, length: int = 0, **other_sizes: int) -> dict[str, tuple[int, ...]]:
        """Gives the shapes that the tensors would have for another input or task."""
        arrays = jax.eval_shape(_arrays, self._abstract(length, **other_sizes))
        return {name: array.shape for name, array in arrays.items()}

    def accepts(self, length: int) -> bool:
        """Whether the module can be called on so many tokens. It need not be, unless the study has that length."""
        try:
            return length in self.sizes.lengths or bool(self._program(length))
        except Exception:
            return False

    @functools.cached_property
    def stand_ins(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and the type of each variable."""
        arrays = jax.eval_shape(_arrays, self._shapes)
        names = filter(arrays.__contains__, named_leaves(self._shapes))
        return {name: jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype) for name in names}

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The variables as a run holds them, in float32. Parameters train unless they are whole numbers or keys."""
        params = self.param_names
        return {
            name: Tensor(packed_shape(array), trains=name in params and jnp.issubdtype(array.dtype, jnp.inexact))
            for name, array in self.stand_ins.items()
        }

    @property
    def param_names(self) -> set[str]:
        return self.stand_ins.keys() & named_leaves(self._shapes._replace(others={}))

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        return roles_of(self)

    @functools.cached_property
    def uses_half_precision(self) -> bool:
        """Whether any array of its evaluation is bfloat16 or float16."""
        return "f16[" in str(self._program(self.sizes.max_length))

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
    def framework(self) -> Any:
        return framework_of(self.bound.part.function)

    @functools.cached_property
    def _shapes(self) -> State:
        return self._abstract()

    def _state(self, tensors: Tensors) -> Any:
        def variable(name: str, like: Any) -> Array:
            if is_key(like):
                impl = jax.random.key_impl(jnp.zeros((), like.dtype))
                return jax.random.wrap_key_data(jnp.asarray(tensors[name]).astype(np.uint32), impl=impl)
            return jnp.asarray(tensors[name]).astype(like.dtype) if like.size else jnp.zeros(like.shape, like.dtype)

        leaves = [variable(name, like) for name, like in named_leaves(self._shapes).items()]
        return jax.tree.unflatten(jax.tree.structure(self._shapes), leaves)

    def _abstract(self, length: int = 0, **other_sizes: int) -> Any:
        return jax.eval_shape(lambda: self.create(jax.random.key(0), self.example_numbers, length, **other_sizes))

    def _program(self, length: int) -> Any:
        tokens: Any = np.ones(length, np.int32)
        return jax.make_jaxpr(lambda tensors: self.call(tensors, self.example_numbers, tokens)[0])(self.stand_ins)


def _arrays(state: State) -> dict[str, Array]:
    """Gives the variables by name, with a key's bits in its place. It leaves out empty ones, which Orbax refuses."""
    arrays = {name: jnp.asarray(leaf) for name, leaf in named_leaves(state).items() if np.size(leaf)}
    return {name: with_key_as_bits(array) for name, array in arrays.items()}


def initial_tensors(module: FlatModule, seed: Array, numbers: Numbers) -> dict[str, Array]:
    return _arrays(module.create(jax.random.key(seed), numbers))


_initial = jax.jit(initial_tensors, static_argnums=0)
