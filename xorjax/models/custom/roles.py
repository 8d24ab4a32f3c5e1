"""Works out what an optimiser must know of a module's tensors: their kinds, and which are stacks of layers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from xorjax.models.custom.frameworks import State, named_leaves
from xorjax.parts.optimisers.matrices import TOKENS, Matrix, matrices, stack_axes

if TYPE_CHECKING:
    from xorjax.models.custom.module import FlatModule


class Role(NamedTuple):
    kind: str
    stack_axes: tuple[int, ...]
    """The axes along which it holds several layers."""
    input_axes: int
    """How many of one layer's axes come before those of its outputs."""


def roles_of(module: "FlatModule") -> dict[str, Role]:
    """Gives the role of each tensor that trains."""
    seen_shapes, products = _traced(module)
    task_sized, roles = _task_sized(module), {}
    for name in (name for name, tensor in module.tensors.items() if tensor.trains):
        whole, matrix = module.stand_ins[name], products.get(name)
        views = [*seen_shapes.get(name, ()), *([matrix.shape] if matrix else [])]
        axes = max((stack_axes(whole.shape, view) for view in views), key=len, default=())
        layer = tuple(size for axis, size in enumerate(whole.shape) if axis not in axes)
        # The real and the imaginary part lie along a further axis, and train as two tensors would.
        axes += (whole.ndim,) if whole.dtype == np.complex64 else ()
        roles[name] = Role(_kind(name, layer, matrix, name in task_sized), axes, _input_axes(layer, matrix))
    return roles


def _kind(name: str, shape: tuple[int, ...], matrix: Matrix | None, is_task_sized: bool) -> str:
    """Goes by the names that Flax's own layers use, and by what the tensor is used for."""
    *_, owner, last = ["", "", *(word for word in name.split(".") if not word.isdigit())]
    is_matrix = matrix is not None and (len(shape) == 2 or (last == "kernel" and len(shape) > 2))
    is_in_a_norm = "norm" in last.lower() or (len(shape) == 1 and "norm" in owner.lower())
    if not is_matrix and (last == "scale" or is_in_a_norm):
        return "norm"
    if last == "bias":
        return "bias"
    if last == "embedding" or is_task_sized:
        return "embedding"
    return "matrix" if is_matrix else "other"


def _input_axes(shape: tuple[int, ...], matrix: Matrix | None) -> int:
    counts = (count for count in range(1, len(shape)) if matrix and math.prod(shape[:count]) == matrix.fan_in)
    return next(counts, len(shape) - 1)


def _traced(module: "FlatModule") -> tuple[dict[str, list[tuple[int, ...]]], dict[str, Matrix]]:
    """Gives the shapes in which submodules see each tensor, and the tensors that are used as matrices.

    Inside a scan or a vmap, a submodule sees one layer of a stack.
    """
    seen_shapes: dict[str, list[tuple[int, ...]]] = {}

    def note_shapes(path: Sequence[Any], submodule: Any, output: Any) -> Any:
        for name, leaf in named_leaves(State(module.framework.params_of(submodule), {})).items():
            seen_shapes.setdefault(".".join(map(str, [*path, name])), []).append(np.shape(leaf))
        return output

    def logits(tokens: Any, tensors: Any) -> Any:
        return module.call(tensors, module.example_numbers, tokens, tap=note_shapes)[0]

    program = jax.make_jaxpr(logits)(np.ones(module.sizes.max_length, np.int32), module.stand_ins)
    return seen_shapes, matrices(program, [TOKENS, *sorted(module.stand_ins)])


def _task_sized(module: "FlatModule") -> set[str]:
    """Finds the tensors that have a row or a column for each token or position."""
    names = set()
    for field in filter(module.bound.part.takes, ("vocabulary", "max_length")):
        # The study does not have this size, so the module need not work at it.
        with suppress(Exception):
            larger = module.shapes(**{field: 2 * getattr(module.sizes, field)})
            names |= {name for name, tensor in module.stand_ins.items() if larger.get(name) != tensor.shape}
    return names
