"""Gives a group its generated code, and leaves the group to XLA if anything is amiss."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax

from xorjax.engine import agreement
from xorjax.engine.cluster import from_leader
from xorjax.engine.compiling import Types
from xorjax.engine.devices import Hardware
from xorjax.engine.effort import missed_gain, scratch_allowance
from xorjax.engine.group import Group, Tree
from xorjax.engine.loop import stage_of_run, usual_arguments
from xorjax.engine.plan import Shape
from xorjax.engine.simd.graph import UnsupportedError
from xorjax.engine.simd.kernel import Kernel

_NOTICED_SLOWDOWN = 1.5
_USUAL_LANES = 8


class Backend(NamedTuple):
    """What runs a group's `advance`: generated code, or else XLA, for the reason given."""

    kernel: Kernel | None
    why_xla: str = ""
    evaluator: tuple[str, Kernel] | None = None
    """The stage that evaluates and its generated code, where that pays too."""

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The generated code, by stage."""
        kernels = {"advance": self.kernel} if self.kernel else {}
        return kernels | dict([self.evaluator] if self.evaluator else [])

    @property
    def description(self) -> str:
        return f"simd: {self.kernel.lanes} lanes" if self.kernel else f"xla: {self.why_xla}"


def backend_name(descriptions: Iterable[str]) -> str | None:
    """Names the backend of these descriptions, which is "mixed" if there are two, and None if there are none."""
    names = {description.partition(":")[0] for description in descriptions}
    return "mixed" if len(names) > 1 else next(iter(names), None)


def start_backend(shape: Shape, data: Tree, runs: Tree) -> Backend:
    """Gives a group's backend, and starts to check any generated code."""
    backend = translated(shape, data, runs)
    stage = shape.evaluation_stage
    if backend.kernel and shape.generates_finish and (kernel := translated(shape, data, runs, stage).kernel):
        backend = backend._replace(evaluator=(stage, kernel))
    for stage, kernel in backend.kernels.items():
        agreement.start_check(stage, kernel, shape, data, runs)
    return backend


def checked(backend: Backend) -> Backend:
    """Waits for a backend's check at the initial weights, and gives XLA in its place if that has failed."""
    faults = filter(None, map(agreement.first_fault, backend.kernels.values()))
    return next((Backend(None, fault) for fault in faults), backend)


def checked_again(backend: Backend, data: Tree, runs: Tree) -> Backend:
    """Checks a backend on runs that start from their trained weights, and gives XLA in its place if that fails."""
    agrees = all(agreement.holds_for(kernel, data, runs) for kernel in backend.kernels.values())
    return backend if from_leader(agrees) else Backend(None, agreement.MISMATCH)


def fallback_warning(backend: Backend, shape: Shape, runs: int, hardware: Hardware) -> str:
    """Says so if generated code was wrong, or if the want of it costs much time. A choice of the plan is no news."""
    if backend.why_xla == agreement.MISMATCH:
        return f"{agreement.MISMATCH} in its check, so XLA trains in its place: the results stand, but take longer"
    is_planned = shape.why_xla and not hardware.lanes.is_fault
    if backend.kernel or is_planned:
        return ""
    slowdown = missed_gain(shape.group, runs, len(hardware.devices), hardware.lanes.width or _USUAL_LANES)
    if slowdown < _NOTICED_SLOWDOWN:
        return ""
    return f"training is slower without generated code, perhaps {slowdown:.0f} times: {backend.why_xla}"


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
    try:
        kernel = Kernel(function, (data, usual_arguments(stage, group)), (run, state), lanes)
    except UnsupportedError as error:
        return Backend(None, str(error))
    notes_bytes = 8 * group.curve_bytes + 16 * every_step * group.steps
    if kernel.scratch_bytes > lanes * (scratch_allowance(group.cost) + notes_bytes):
        return Backend(None, "its scratch would take more memory than was planned")
    return Backend(kernel)
