"""Gives a group its generated code, checks that against XLA, and leaves the group to XLA if anything is amiss."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xorjax.core.interrupts import result_of
from xorjax.engine.compiling import Types
from xorjax.engine.effort import CHECKED_RUNS, scratch_allowance
from xorjax.engine.group import Group, Tree
from xorjax.engine.loop import State, stage_of_run, whole_stretch
from xorjax.engine.plan import Shape
from xorjax.engine.simd.graph import UnsupportedError
from xorjax.engine.simd.kernel import Kernel
from xorjax.engine.workers import HASTY_OPTIONS, accepted, in_background

MISMATCH = "the generated code disagreed with XLA"
# Rounding can tip a ReLU or a tie the other way, so agreement to the last digits cannot be asked for.
_TOLERANCE = 0.01
# From moments of zero, Adam's step is the gradient's sign, which is noise wherever the gradient is.
_MOMENT = 1e-3
_checks: weakref.WeakKeyDictionary[Kernel, Future[str]] = weakref.WeakKeyDictionary()


class Backend(NamedTuple):
    """What runs a group's `advance`: generated code, or else XLA, for the reason given."""

    kernel: Kernel | None
    why_xla: str = ""
    finisher: Kernel | None = None
    """Generated code for `finish`, where that pays too."""

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The generated code, by stage."""
        return {stage: kernel for stage, kernel in (("advance", self.kernel), ("finish", self.finisher)) if kernel}

    @property
    def description(self) -> str:
        return f"simd: {self.kernel.lanes} lanes" if self.kernel else f"xla: {self.why_xla}"


def backend_name(descriptions: Iterable[str]) -> str | None:
    """Names the backend of these descriptions, which is "mixed" if there are two, and None if there are none."""
    names = {description.partition(":")[0] for description in descriptions}
    return "mixed" if len(names) > 1 else next(iter(names), None)


def checked(backend: Backend) -> Backend:
    """Waits for a backend's check, and gives XLA in its place if that has failed."""
    for kernel in backend.kernels.values():
        if fault := result_of(_checks[kernel]):
            return Backend(None, fault)
    return backend


def start_backend(shape: Shape, data: Tree, runs: Tree) -> Backend:
    """Gives a group's backend, and starts to check any generated code."""
    backend = translated(shape, data, runs)
    if backend.kernel and shape.generates_finish:
        backend = backend._replace(finisher=translated(shape, data, runs, "finish").kernel)
    for stage, kernel in backend.kernels.items():
        if kernel not in _checks:
            _checks[kernel] = _start_check(stage, kernel, shape, data, runs)
    return backend


def forget_backends() -> None:
    _translated.cache_clear()


def translated(shape: Shape, data: Tree, runs: Tree, stage: str = "advance") -> Backend:
    """Translates a stage of the group, without compiling it. `runs` has the leading axes (chunks, lanes)."""
    if shape.why_xla:
        return Backend(None, shape.why_xla)
    group = shape.group.for_training() if stage == "advance" else shape.group
    run = jax.tree.map(lambda array: array[0, 0], runs)
    return _translated(stage, group, shape.every_step, shape.lanes, Types.of((data, run)))


@functools.lru_cache(maxsize=32)
def _translated(stage: str, group: Group, every_step: bool, lanes: int, types: Types) -> Backend:
    group, (data, run) = dataclasses.replace(group, in_lanes=True), types.tree
    start, function = (stage_of_run(name, group, every_step) for name in ("start", stage))
    state = jax.eval_shape(start, (data, ()), (run, None))
    stretch = whole_stretch(group) if stage == "advance" else ()
    try:
        kernel = Kernel(function, (data, stretch), (run, state), lanes)
    except UnsupportedError as error:
        return Backend(None, str(error))
    notes_bytes = 8 * group.curve_bytes + 16 * every_step * group.steps
    if kernel.scratch_bytes > lanes * (scratch_allowance(group.cost) + notes_bytes):
        return Backend(None, "its scratch would take more memory than was planned")
    return Backend(kernel)


def _start_check(stage: str, kernel: Kernel, shape: Shape, data: Tree, runs: Tree) -> Future[str]:
    """Has the generated code and XLA take a step of real runs, or evaluate them. The result names any fault."""
    group = shape.group.for_training() if stage == "advance" else shape.group
    points, count = group.points, CHECKED_RUNS[stage]
    # This step ends at a point of the curves, so that the runs are observed too.
    step = np.int32(points[len(points) // 2])
    stretch = (step - np.int32(1), step) if stage == "advance" else ()
    # Runs from the first to the last, so that all their switches are met. Every lane has one of them.
    spread = np.linspace(0, runs.seed.size - 1, count).astype(int)
    chosen = np.unravel_index(np.resize(spread, shape.lanes), runs.seed.shape)
    arguments = (data, stretch), jax.tree.map(lambda array: array[chosen], runs)
    start = stage_of_run("start", group, shape.every_step)

    def both_ways(shared: Tree, runs: Tree) -> tuple[Tree, Tree, Tree]:
        state = _under_way(jax.vmap(start, (None, 0))((shared[0], ()), (runs, None)), step - np.int32(1))
        distinct = jax.tree.map(lambda array: array[:count], (runs, state))
        ours, theirs = kernel(shared, (runs, state)), kernel.on_xla(shared, distinct)
        return state if stage == "advance" else jax.tree.map(jnp.zeros_like, ours), ours, theirs

    loading = in_background(kernel.load)
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu):
        lowered = jax.jit(both_ways).lower(*arguments)
    options = accepted(HASTY_OPTIONS, cpu)

    def check() -> str:
        if error := loading.exception():
            return f"the compiler failed: {type(error).__name__}: {error}"
        before, ours, theirs = jax.device_get(lowered.compile(options)(*arguments))
        return "" if jax.tree.all(jax.tree.map(_agree, before, ours, theirs)) else MISMATCH

    return in_background(check)


def _under_way(state: State, step: Any) -> State:
    """Makes a new state like one in the middle of training, where the rate is not near zero."""

    def moved(moment: Array) -> Array:
        if moment.dtype not in (jnp.float32, jnp.int32):
            return moment
        return jnp.where(moment == 0, _MOMENT if moment.dtype == jnp.float32 else step, moment)

    notes = state.notes if state.notes.average is None else state.notes._replace(average=state.params)
    return state._replace(moments=jax.tree.map(moved, state.moments), notes=notes)


def _agree(before: Any, ours: Any, theirs: Any) -> bool:
    """Whether two results differ by little, for each run, beside how far XLA's is from where both began."""
    theirs = np.resize(theirs, ours.shape)
    if theirs.dtype != np.float32:
        return bool((ours != theirs).mean() <= _TOLERANCE) if ours.size else True
    is_finite = np.isfinite(theirs)

    def length(values: Any) -> Any:
        return np.linalg.norm(np.where(is_finite, values, 0).reshape(len(values), -1).astype(float), axis=1)

    with np.errstate(all="ignore"):
        allowed = _TOLERANCE * length(theirs - np.nan_to_num(before, posinf=0)) + 1e-6 * length(theirs)
        return bool((np.isfinite(ours) == is_finite).all() and (length(ours - theirs) <= allowed).all())
