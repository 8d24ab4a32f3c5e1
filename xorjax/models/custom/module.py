"""The user's module as the engine sees it: pure functions of one flat dict of arrays."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, use_abstract_mesh
from jax.tree_util import GetAttrKey, keystr

from xorjax.core.tensors import Tensor, packed_shape
from xorjax.core.tracing import is_key, with_key_as_bits
from xorjax.models.custom.frameworks import Framework, SubmoduleTap, Variables, framework_of
from xorjax.plugins.binding import Bound, Fault, Numbers
from xorjax.plugins.matrices import MatrixUse, find_matrices

Tensors = Mapping[str, Any]


class ModuleSizes(NamedTuple):
    """What a module is told of its task, and what it will meet there."""

    vocabulary: int
    max_length: int
    layout: str
    meets_padding: bool
    lengths: tuple[int, ...] = ()
    """Lists every number of tokens that the study calls it on, shortest first."""
    trained_lengths: tuple[int, ...] = ()
    """Lists the lengths that occur in training."""


class TensorRole(NamedTuple):
    """What an optimiser must know of a tensor."""

    kind: str
    stack_axes: tuple[int, ...]
    """Lists the axes along which it holds several layers."""
    input_axes: int
    """Says how many of one layer's axes come before those of its outputs."""


@dataclass(frozen=True)
class FlatModule:
    """A module with its static fields. `numbers` are the fields that are traced."""

    bound: Bound
    sizes: ModuleSizes
    example_numbers: Numbers = field(compare=False, repr=False)
    """Those of any cell will do, since no shape depends on them."""

    def init(self, seed: Any, numbers: Numbers) -> dict[str, Array]:
        """Runs the module's own initialisers. The seed may be traced."""
        return _flatten(self._framework.init(jax.random.key(seed), numbers))

    def initial(self, seed: Any, numbers: Numbers) -> dict[str, Any]:
        """Compiles `init`, and gives NumPy's arrays."""
        return jax.device_get(_compiled_init(self, np.uint32(seed), dict(numbers)))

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
            logits, variables = self._framework.apply(self._unflatten(tensors), numbers, tokens, key, is_training, tap)
        shape, is_array = (len(tokens), self.sizes.vocabulary), isinstance(logits, jax.Array)
        if not (is_array and logits.shape == shape and jnp.issubdtype(logits.dtype, jnp.floating)):
            found = f"{logits.dtype} of shape {logits.shape}" if is_array else type(logits).__name__
            raise Fault(
                f"it should give logits of shape (tokens, vocabulary), here {shape}, but gives {found}. "
                "There is no batch axis, and a field named `vocabulary` is filled in with that size"
            )
        return logits.astype(jnp.float32), _flatten(variables)

    def unwrapped(self, tensors: Tensors) -> tuple[Any, Any]:
        """Gives the user's module and its variables, as its own framework has them."""
        return self._framework.unwrapped(self._unflatten(tensors))

    def accepts(self, length: int) -> bool:
        """Whether the module can be called on so many tokens. It need not be, unless the study has that length."""
        try:
            return length in self.sizes.lengths or bool(self._jaxpr(length))
        except Exception:
            return False

    @cached_property
    def stand_ins(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Gives the shape and the type of each variable."""
        arrays = jax.eval_shape(_flatten, self._abstract_variables)
        names = [name for name in _named_leaves(self._abstract_variables) if name in arrays]
        return {name: jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype) for name in names}

    @property
    def param_names(self) -> set[str]:
        return self.stand_ins.keys() & _named_leaves(self._abstract_variables[0])

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Describes the variables as a run holds them, in float32. Parameters train, except whole numbers and keys."""
        params = self.param_names
        return {
            name: Tensor(packed_shape(array), trains=name in params and jnp.issubdtype(array.dtype, jnp.inexact))
            for name, array in self.stand_ins.items()
        }

    @cached_property
    def roles(self) -> dict[str, TensorRole]:
        """Gives the role of each tensor that trains."""
        seen_shapes = defaultdict(list)

        def note_shapes(path: Sequence[Any], params: Any, output: Any) -> Any:
            for name, leaf in _named_leaves(params, prefix=path).items():
                seen_shapes[name].append(np.shape(leaf))
            return output

        def logits(tensors: Tensors, tokens: Array) -> Array:
            return self.call(tensors, self.example_numbers, tokens, tap=note_shapes)[0]

        uses = find_matrices(logits, self.stand_ins, np.ones(self.sizes.max_length, np.int32))
        task_sized = self._sized_by("vocabulary") | self._sized_by("max_length")
        return {
            name: _role(name, self.stand_ins[name], seen_shapes[name], uses.get(name), name in task_sized)
            for name, tensor in self.tensors.items()
            if tensor.trains
        }

    @cached_property
    def uses_half_precision(self) -> bool:
        """Whether any array of its evaluation is bfloat16 or float16."""
        return "f16[" in str(self._jaxpr(self.sizes.max_length))

    @cached_property
    def activations_of_a_token(self) -> float:
        """Counts the numbers that the backward pass keeps for each token of the longest example."""

        def residuals(examples: int) -> int:
            batch = np.ones((examples, self.sizes.max_length), np.int32)

            def logits(tensors: Tensors) -> Array:
                return jax.vmap(lambda tokens: self.call(tensors, self.example_numbers, tokens)[0])(batch)

            pull_back = jax.eval_shape(lambda tensors: jax.vjp(logits, tensors)[1], self.stand_ins)
            return sum(leaf.size for leaf in jax.tree.leaves(pull_back))

        # The difference leaves out the weights, which are kept once.
        return (residuals(2) - residuals(1)) / self.sizes.max_length + self.sizes.vocabulary

    @property
    def _framework(self) -> Framework:
        return framework_of(self.bound.part.function)(self.bound, self.sizes)

    @cached_property
    def _abstract_variables(self) -> Variables:
        return jax.eval_shape(lambda: self._framework.init(jax.random.key(0), self.example_numbers))

    def _unflatten(self, tensors: Tensors) -> Variables:
        def variable(name: str, like: Any) -> Array:
            if is_key(like):
                impl = jax.random.key_impl(jnp.zeros((), like.dtype))
                return jax.random.wrap_key_data(jnp.asarray(tensors[name]).astype(np.uint32), impl=impl)
            return jnp.asarray(tensors[name]).astype(like.dtype) if like.size else jnp.zeros(like.shape, like.dtype)

        leaves = [variable(name, like) for name, like in _named_leaves(self._abstract_variables).items()]
        return jax.tree.unflatten(jax.tree.structure(self._abstract_variables), leaves)

    def _jaxpr(self, length: int) -> Any:
        tokens: Any = np.ones(length, np.int32)
        return jax.make_jaxpr(lambda tensors: self.call(tensors, self.example_numbers, tokens)[0])(self.stand_ins)

    def _sized_by(self, size: str) -> set[str]:
        """Names the tensors whose shapes change when one of the task's sizes is doubled."""
        if self.bound.part.takes(size):
            # The study does not have that size, so the module need not work at it.
            with suppress(Exception):
                doubled = replace(self, sizes=self.sizes._replace(**{size: 2 * getattr(self.sizes, size)})).stand_ins
                return {name for name, array in self.stand_ins.items() if doubled.get(name) != array}
        return set()


_compiled_init = jax.jit(FlatModule.init, static_argnums=0)


def _named_leaves(trees: Any, prefix: Sequence[Any] = ()) -> dict[str, Any]:
    """Names each array of one tree, or of a tuple of them, by its path, as in "Dense_0.kernel"."""

    def name(path: tuple[Any, ...]) -> str:
        # NNX ends a path with the attribute that holds the array, whose name differs between its releases.
        path = path[:-1] if isinstance(path[-1], GetAttrKey) else path
        return keystr((*prefix, *path), simple=True, separator=".")

    trees = trees if isinstance(trees, tuple) else [trees]
    return {name(path): leaf for tree in trees for path, leaf in jax.tree.leaves_with_path(tree)}


def _flatten(variables: Any) -> dict[str, Array]:
    """Gives the variables by name, with a key's bits in its place. It leaves out empty ones, which Orbax refuses."""
    leaves = _named_leaves(variables)
    return {name: with_key_as_bits(jnp.asarray(leaf)) for name, leaf in leaves.items() if np.size(leaf)}


def _role(name: str, array: Any, seen_shapes: list[Any], use: MatrixUse | None, is_task_sized: bool) -> TensorRole:
    """Works out a tensor's role from its name, and from the shapes in which submodules and products see it."""
    # Inside a scan or a vmap, those see one layer of a stack.
    layer_shapes = [*seen_shapes, use.shape] if use else seen_shapes
    stack_axes = max((_stack_axes(array.shape, shape) for shape in layer_shapes), key=len, default=())
    shape = tuple(size for axis, size in enumerate(array.shape) if axis not in stack_axes)
    if array.dtype == np.complex64:
        # The real and the imaginary part lie along a further axis, and train as two tensors would.
        stack_axes += (array.ndim,)
    input_axes = (count for count in range(1, len(shape)) if use and math.prod(shape[:count]) == use.fan_in)
    return TensorRole(_kind(name, shape, use is not None, is_task_sized), stack_axes, next(input_axes, len(shape) - 1))


def _stack_axes(stack: tuple[int, ...], layer: tuple[int, ...]) -> tuple[int, ...]:
    """Gives the axes that a stack has beside those of one layer, the first ones if in doubt. Else it gives none."""
    axes, unmatched = [], list(layer)
    for axis in reversed(range(len(stack))):
        if unmatched and unmatched[-1] == stack[axis]:
            unmatched.pop()
        else:
            axes.append(axis)
    return () if unmatched else tuple(sorted(axes))


def _kind(name: str, shape: tuple[int, ...], is_in_a_product: bool, is_task_sized: bool) -> str:
    """Goes by the names that Flax's own layers use, and by what the tensor is used for."""
    *_, owner, last = ["", "", *(word for word in name.split(".") if not word.isdigit())]
    is_matrix = is_in_a_product and (len(shape) == 2 or (last == "kernel" and len(shape) > 2))
    is_in_a_norm = "norm" in last.lower() or (len(shape) == 1 and "norm" in owner.lower())
    if not is_matrix and (last == "scale" or is_in_a_norm):
        return "norm"
    if last == "bias":
        return "bias"
    if last == "embedding" or is_task_sized:
        return "embedding"
    return "matrix" if is_matrix else "other"
