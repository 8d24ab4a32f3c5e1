"""Builds and compiles the functions that a program calls."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from xorjax.engine.group import TEAM, Group, Tree
from xorjax.engine.loop import Stage, stage_of_run, usual_arguments, whole_stretch, with_watching
from xorjax.engine.plan import Shape
from xorjax.engine.precision import FULL
from xorjax.engine.simd.kernel import Kernel
from xorjax.engine.workers import HASTY_OPTIONS, accepted, in_background

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # A product with a transpose folded into it misses YNNPACK, and attention's gradients then loop over tiny matrices.
    "xla_disable_hlo_passes": "transpose-folding",
}
GPU_OPTIONS = {
    # Adds up in a fixed order, and chooses kernels without timing them, so that a run repeats bit for bit.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Only a cluster's first process writes the cache. In a rerun the others would wait for its share of the tuning.
    "xla_gpu_shard_autotuning": False,
}
_programs = itertools.count()
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec("runs")

Kernels = tuple[Kernel | None, ...]


def mesh_of(shapes: Sequence[Shape], devices: Sequence[Any]) -> Mesh:
    """Arranges the devices in rows. Each is a team that trains the same runs, every device on a part of the batch."""
    grid = np.array(devices).reshape(-1, shapes[0].group.team)
    return Mesh(grid, ("runs", TEAM), axis_types=(AxisType.Auto,) * 2)


def placed(tree: Tree, mesh: Mesh, is_split: bool) -> Tree:
    """Puts NumPy arrays on the devices. Every host has them whole, and gives its own devices their parts."""
    sharding = NamedSharding(mesh, _SPLIT if is_split else _WHOLE)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), tree)


def _stage_of_chunk(name: str, shape: Shape, kernel: Kernel | None) -> Stage:
    """Gives a stage for the runs of a chunk, which lie on the first axis of their own arrays."""
    if name == "whole":
        start, finish = (_stage_of_chunk(stage, shape, None) for stage in ("start", "finish"))
        advance = _stage_of_chunk("advance", shape, kernel)

        def whole(shared: Tree, own: Tree) -> Tree:
            (data, _), (runs, _) = shared, own
            state = advance((data, whole_stretch(shape.group)), (runs, start(shared, own)))
            return finish(shared, (runs, state))

        return whole

    if name == "advance" and shape.group.watched:
        training = dataclasses.replace(shape, group=shape.group.for_training())
        watch = _stage_of_chunk("watch", shape, None)
        return with_watching(shape.group, _stage_of_chunk(name, training, kernel), watch)
    if kernel:
        return kernel
    stage = stage_of_run(name, shape.group, shape.every_step)

    def in_turn(shared: Tree, own: Tree) -> Tree:
        return jax.lax.map(functools.partial(stage, shared), own)

    def side_by_side(shared: Tree, own: Tree) -> Tree:
        try:
            return jax.vmap(stage, (None, 0))(shared, own)
        except NotImplementedError:
            # Not all can be vmapped. In JAX 0.7, the gradient of a convolution inside `shard_map` cannot.
            return in_turn(shared, own)

    # Even a batch axis of size 1 turns plain products into slower batched ones. And a long chunk that was planned
    # for generated code may hold more runs than XLA takes well side by side.
    is_wide = shape.group.platform == "cpu" and shape.lanes > shape.group.cost.cpu_lanes
    is_too_wide = is_wide and name in ("advance", "watch")
    return in_turn if shape.lanes == 1 or is_too_wide else side_by_side


def sharded_training(
    shapes: Sequence[Shape], devices: Sequence[Any], stage: str = "whole", kernels: Kernels = ()
) -> Any:
    """A jitted function of `(data, runs, states, stretch)`, which gives the stage's results.

    All but `stretch` have a tuple entry for each group. `runs` holds the traced settings, with leading axes
    (chunks over all teams, lanes). Each team trains its share of every group's chunks.
    """

    def train_all(data: Tree, runs: Tree, states: Tree, stretch: Tree) -> Tree:
        def train_group(shape: Shape, kernel: Kernel | None, data: Tree, *own: Tree) -> Tree:
            return jax.lax.map(functools.partial(_stage_of_chunk(stage, shape, kernel), (data, stretch)), own)

        nothing = [None] * len(shapes)
        with jax.default_matmul_precision(FULL):
            return tuple(map(train_group, shapes, kernels or nothing, data, runs, states or nothing))

    mesh, specs = mesh_of(shapes, devices), (_WHOLE, _SPLIT, _SPLIT, _WHOLE)
    # Tracing is much of a compile's time, so a program is traced once. chex counts by name, so each gets its own.
    train_all.__name__ = f"program {next(_programs)}"
    traced_once = chex.assert_max_traces(train_all, n=1)
    sharded = jax.shard_map(
        lambda *arguments: traced_once(*arguments), mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False
    )
    whole, split = NamedSharding(mesh, _WHOLE), NamedSharding(mesh, _SPLIT)
    return jax.jit(sharded, in_shardings=(whole, split, split, whole), out_shardings=split)


def compile_whole(shapes: tuple[Shape, ...], kernels: Kernels, devices: tuple[Any, ...], example: Tree) -> "Compiling":
    """Starts to compile the whole training of these groups, for data and runs like `example`."""
    return _compile("whole", shapes, kernels, devices, Types.of((*example, None, ())))


def compile_stages(
    shape: Shape, kernels: Mapping[str, Kernel], devices: tuple[Any, ...], example: Tree
) -> dict[str, "Compiling"]:
    """Starts to compile a group's stages, for data and a chunk like `example`. `kernels` are their generated code."""
    data, runs = example
    training = dataclasses.replace(shape.group, slices=1) if shape.group.watched else shape.group.for_training()
    evaluated = shape.lanes if shape.evaluation_stage in kernels else shape.xla_lanes
    stages = {}

    def add(name: str, group: Group, lanes: int, runs: Tree, state: Tree) -> Tree:
        # A stage's code depends on no more than this, so that the tuning and the table can share it.
        bare = Shape(group, shape.every_step, lanes, 1, False, "", (name,) * (name in shape.brief_stages))
        types = Types.of((data, runs, state, usual_arguments(name, group)))
        stages[name] = _compile(name, (bare,), (kernels.get(name),), devices, types)
        return stages[name].results

    def narrowed(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((array.shape[0], evaluated, *array.shape[2:]), array.dtype)

    def stacked(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*array.shape[:2], shape.group.slices, *array.shape[2:]), array.dtype)

    states = add("start", training, shape.lanes, runs, None)
    add("advance", training, shape.lanes, runs, states)
    runs, states = jax.tree.map(narrowed, (runs, states))
    if shape.group.slices > 1:
        (one_slice,) = add("evaluate_slice", shape.group, evaluated, runs, states)
        states = (states[0]._replace(slices=jax.tree.map(stacked, one_slice)),)
    add("finish", shape.group, evaluated, runs, states)
    return stages


def compiler_options(platform: str, device: Any, is_brief: bool = False) -> dict[str, Any]:
    """Gives XLA's options for a platform's code. Code that runs only briefly is not worth optimising for a CPU."""
    cpu_options = _CPU_OPTIONS | (HASTY_OPTIONS if is_brief else {})
    wanted: dict[str, dict[str, Any]] = {"cpu": cpu_options, "gpu": GPU_OPTIONS}
    return accepted(wanted.get(platform, {}), jax.local_devices(backend=device.platform)[0])


def forget_programs() -> None:
    _compile.cache_clear()


class Types(NamedTuple):
    """The shapes and types of a tree of arrays, in a form that can be a key."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, tree: Tree) -> "Types":
        leaves, structure = jax.tree.flatten(tree)
        dtypes = (jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True) for leaf in leaves)
        return cls(structure, tuple(map(jax.ShapeDtypeStruct, (leaf.shape for leaf in leaves), dtypes)))

    @property
    def tree(self) -> Tree:
        return jax.tree.unflatten(self.structure, self.leaves)


class Compiling(NamedTuple):
    """A stage that is with the compiler."""

    code: Future[Any]
    results: Tree
    """The shapes and types of what it gives."""


@functools.lru_cache(maxsize=48)
def _compile(
    stage: str, shapes: tuple[Shape, ...], kernels: Kernels, devices: tuple[Any, ...], types: Types
) -> Compiling:
    """Traces a stage, and hands it to the compiler. It is kept, so that a repeated `fit` does not compile."""
    lowered = sharded_training(shapes, devices, stage, kernels).lower(*types.tree)
    options = compiler_options(shapes[0].group.platform, devices[0], is_brief=stage in shapes[0].brief_stages)

    def compiled() -> Any:
        for kernel in filter(None, kernels):
            kernel.load()
        return lowered.compile(options)

    return Compiling(in_background(compiled), lowered.out_info)
