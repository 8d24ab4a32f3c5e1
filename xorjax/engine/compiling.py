"""Builds and compiles the function that one call of a program runs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, PartitionSpec

from xorjax.engine.family import Outputs, Tree
from xorjax.engine.plan import Shape
from xorjax.engine.training import train_chunk

PRECISION = "highest"

_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# YNNPACK's reductions are several times slower on the block's tiny axes, and cannot go inside one kernel.
_BROADCAST_OPTIONS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
# A product with a transpose folded into it misses YNNPACK, and attention's gradients then loop over tiny matrices.
_MATRIX_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "transpose-folding"}


def sharded_training(shapes: Sequence[Shape], devices: Sequence[Any], tuned: bool = False) -> Any:
    """A jitted function of `(data, runs)`, a tuple entry for each group. `runs` holds the traced settings, with
    leading axes (chunks over all devices, lanes). Each device trains its share of every group's chunks."""

    def train_all(data: Tree, runs: Tree) -> tuple[Outputs, ...]:
        with jax.default_matmul_precision(PRECISION):
            return tuple(map(train_group, shapes, data, runs))

    def train_group(shape: Shape, data: Tree, runs: Tree) -> Outputs:
        return jax.lax.map(lambda chunk: train_chunk(shape.family, shape.every_step, tuned, data, chunk), runs)

    mesh = Mesh(devices, ("runs",), axis_types=(AxisType.Auto,))
    whole, split = PartitionSpec(), PartitionSpec("runs")
    return jax.jit(jax.shard_map(train_all, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False))


def compile_training(shapes: tuple[Shape, ...], devices: tuple[Any, ...], example: Tree) -> Any:
    """Compiles for arguments like `example`. Programs are kept, so that a repeated `fit` does not compile."""
    leaves, structure = jax.tree.flatten(example)
    types = tuple(jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves)
    return _compile(shapes, devices, structure, types)


@functools.lru_cache(maxsize=16)
def _compile(shapes: tuple[Shape, ...], devices: tuple[Any, ...], structure: Any, types: tuple[Any, ...]) -> Any:
    arguments = jax.tree.unflatten(structure, types)
    if devices[0].platform == "cpu":
        wanted = _CPU_OPTIONS | (_BROADCAST_OPTIONS if shapes[0].family.broadcasts else _MATRIX_OPTIONS)
        options = {name: value for name, value in wanted.items() if _is_accepted(name, value, devices[0])}
        try:
            return sharded_training(shapes, devices, tuned=True).lower(*arguments).compile(options)
        except jax.errors.JaxRuntimeError:
            # The tuning leans on XLA's internals. Where a release refuses it, only speed is lost.
            pass
    return sharded_training(shapes, devices).lower(*arguments).compile()


@functools.cache
def _is_accepted(name: str, value: Any, device: Any) -> bool:
    """XLA's options come and go between releases, and an unknown one is an error."""
    try:
        with jax.default_device(device):
            jax.jit(lambda x: x).lower(0.0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
