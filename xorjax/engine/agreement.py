"""Checks that generated code computes what XLA does: at the initial weights, and again at the trained ones."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from xorjax.core.interrupts import interruptibly, result_of
from xorjax.engine.effort import CHECKED_EVALUATIONS, CHECKED_STEPS
from xorjax.engine.group import Run, Tree
from xorjax.engine.loop import State, stage_of_run, usual_arguments
from xorjax.engine.plan import Shape
from xorjax.engine.simd.kernel import Kernel
from xorjax.engine.workers import HASTY_OPTIONS, accepted, in_background

MISMATCH = "the generated code disagreed with XLA"
# Rounding can tip a ReLU or a tie the other way, so agreement to the last digits cannot be asked for.
_TOLERANCE = 0.01
# From moments of zero, Adam's step is the gradient's sign, which is noise wherever the gradient is.
_MOMENT = 1e-3
# Of each call, so many trained runs take a step both ways.
_STEPPED_AGAIN = 4 * CHECKED_STEPS
# How often and how far the weights are nudged to learn what rounding can do, and how much more is still put down to it.
_NUDGES, _NUDGE, _NUDGE_FACTOR = 4, 1e-6, 10


class _Check(NamedTuple):
    """A compiled comparison of one kernel with XLA."""

    program: Future[Callable[[Tree, Run], tuple[Tree, Tree, Tree]]]
    """Gives the state before, the generated code's result and XLA's, for a vector of a few `distinct` runs."""
    numbers: tuple[np.int32, ...]
    """What the stage takes beside its state."""
    lanes: int
    distinct: int
    trained_count: int
    """How many of the trained runs of a call are compared."""

    def holds(self, data: Tree, runs: Run, most: int) -> bool:
        """Compares up to so many runs, from the first to the last, so that all their switches are met."""
        spread = np.unique(np.linspace(0, len(runs.seed) - 1, most).astype(int))
        rounds = (spread[start : start + self.distinct] for start in range(0, len(spread), self.distinct))
        # Every lane has one of the runs.
        lanes = (np.resize(np.resize(chosen, self.distinct), self.lanes) for chosen in rounds)
        return all(self._holds_for_vector(data, _rows(runs, chosen)) for chosen in lanes)

    def _holds_for_vector(self, data: Tree, runs: Run) -> bool:
        before, ours, theirs = self._both_ways(data, runs)
        distance = _distance(before, ours, theirs)
        # At a sharp minimum or a tie, XLA itself gives another result once the weights move by a rounding.
        rng = np.random.default_rng(0)
        for _ in range(_NUDGES):
            if (distance <= 1).all():
                break
            noise = rng.standard_normal(runs.initial.shape, np.float32) * runs.trains.reshape(self.lanes, -1)
            _, _, nudged = self._both_ways(data, runs._replace(initial=runs.initial * (1 + _NUDGE * noise)))
            is_rounding = distance <= _NUDGE_FACTOR * _distance(before, nudged, theirs)
            distance = np.where(is_rounding, 0, distance)
        return bool((distance <= 1).all())

    def _both_ways(self, data: Tree, runs: Run) -> tuple[Tree, Tree, Tree]:
        return jax.device_get(self.program.result()((data, self.numbers), runs))


_checks: weakref.WeakKeyDictionary[Kernel, tuple[_Check, Future[str]]] = weakref.WeakKeyDictionary()


def start_check(stage: str, kernel: Kernel, shape: Shape, data: Tree, runs: Run) -> None:
    """Starts to have a kernel and XLA take a step of real runs, or evaluate them, unless that has been done."""
    if kernel in _checks:
        return
    is_training = stage == "advance"
    group = shape.group.for_training() if is_training else shape.group
    count = CHECKED_STEPS if is_training else CHECKED_EVALUATIONS
    # This step ends at a point of the curves, so that the runs are observed too.
    step = np.int32(group.points[len(group.points) // 2])
    numbers = (step - np.int32(1), step) if is_training else usual_arguments(stage, group)
    start = stage_of_run("start", group, shape.every_step)

    def both_ways(shared: Tree, runs: Run) -> tuple[Tree, Tree, Tree]:
        state = _under_way(jax.vmap(start, (None, 0))((shared[0], ()), (runs, None)), step - np.int32(1))
        ours = kernel(shared, (runs, state))
        theirs = kernel.on_xla(shared, _rows((runs, state), slice(count)))
        before = state if is_training else jax.tree.map(jnp.zeros_like, ours)
        return before, ours, _rows(theirs, np.arange(shape.lanes) % count)

    loading = in_background(kernel.load)
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu):
        lowered = jax.jit(both_ways).lower((data, numbers), _rows(runs, 0))
    options = {} if group.has_parts else accepted(HASTY_OPTIONS, cpu)

    def compiled() -> Any:
        loading.result()
        return lowered.compile(options)

    check = _Check(in_background(compiled), numbers, shape.lanes, count, _STEPPED_AGAIN if is_training else count)

    def fault() -> str:
        if error := loading.exception():
            return f"the compiler failed: {type(error).__name__}: {error}"
        return "" if check.holds(data, one_after_another(runs), count) else MISMATCH

    _checks[kernel] = check, in_background(fault)


def first_fault(kernel: Kernel) -> str:
    """Waits for the check at the initial weights, and names any fault that it found."""
    return result_of(_checks[kernel][1])


def holds_for(kernel: Kernel, data: Tree, trained: Run) -> bool:
    """Whether a kernel agrees with XLA on some of these runs, which start from their trained weights."""
    check, _ = _checks[kernel]
    return interruptibly(lambda: check.holds(data, trained, check.trained_count))


def one_after_another(tree: Tree) -> Tree:
    """Makes one axis of the leading two, which are the chunks and their lanes."""
    return jax.tree.map(lambda array: array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]), tree)


def _rows(tree: Tree, chosen: Any) -> Tree:
    return jax.tree.map(lambda array: array[chosen], tree)


def _under_way(state: State, step: Any) -> State:
    """Makes a new state like one in the middle of training, where the rate is not near zero."""

    def moved(moment: Array) -> Array:
        if moment.dtype not in (jnp.float32, jnp.int32):
            return moment
        return jnp.where(moment == 0, _MOMENT if moment.dtype == jnp.float32 else step, moment)

    notes = state.notes if state.notes.average is None else state.notes._replace(average=state.params)
    return state._replace(moments=jax.tree.map(moved, state.moments), notes=notes)


def _distance(before: Tree, ours: Tree, theirs: Tree) -> NDArray[np.float64]:
    """For each run, how far two results are apart in the worst of their arrays. Up to 1 is agreement."""
    return np.max(jax.tree.leaves(jax.tree.map(_distance_of_arrays, before, ours, theirs)), axis=0)


def _distance_of_arrays(*arrays: NDArray[Any]) -> NDArray[np.float64]:
    """Measures floats against the change that XLA made, and other types by the share that differs."""
    before, ours, theirs = (array.reshape(len(array), -1 if array.size else 0) for array in arrays)
    if theirs.dtype != np.float32:
        return (ours != theirs).sum(1) / max(theirs.shape[1], 1) / _TOLERANCE
    is_finite = np.isfinite(theirs)

    def length(values: NDArray[Any]) -> NDArray[np.float64]:
        return np.linalg.norm(np.where(is_finite, values, 0).astype(float), axis=1)

    with np.errstate(all="ignore"):
        allowed = _TOLERANCE * length(theirs - np.nan_to_num(before, posinf=0)) + 1e-6 * length(theirs)
        distance = length(ours - theirs) / np.maximum(allowed, np.finfo(np.float32).tiny)
    return np.where((np.isfinite(ours) == is_finite).all(1), distance, np.inf)
