"""Decides, from estimates alone, what kind of code a group gets: generated, XLA's best, or XLA's quickest to make."""

import math
import os
from typing import NamedTuple

from xorjax.core.errors import InputError
from xorjax.engine.group import Cost, Group
from xorjax.engine.simd.graph import UnsupportedError
from xorjax.engine.simd.kernel import this_cpu

CHECKED_STEPS, CHECKED_EVALUATIONS = 4, 2
"""How many runs XLA takes through a step at a time, and how many it evaluates, to check generated code."""
_WIDTHS = (4, 8, 16)
# Estimates are rough, so generated code must promise to take at most this share of XLA's time.
_MUST_TAKE = 0.8
# The wait for one stage's code, as a share of the group's time to compile.
_OPTIMISED_WAIT, _GENERATED_WAIT, _HASTY_WAIT = 0.6, 0.3, 0.2
_HASTY_SLOWDOWN = 4
# The parameters, moments and gradients, as arguments, as the states of two loops, and as results.
_SCRATCH_COPIES = 24


class Lanes(NamedTuple):
    """How many runs generated code trains side by side. If none, `why_none` says why."""

    width: int
    why_none: str = ""
    is_fault: bool = False
    """Whether this machine should have had some."""


def widest_lanes() -> Lanes:
    """The most lanes that this machine offers."""
    switch = os.environ.get("XORJAX_SIMD") or "1"
    if switch not in ("0", "1"):
        raise InputError(f"XORJAX_SIMD={switch}: should be 0 to turn generated code off, or 1")
    if switch == "0":
        return Lanes(0, "XORJAX_SIMD is 0")
    try:
        return Lanes(this_cpu().lanes)
    except UnsupportedError as error:
        return Lanes(0, str(error), is_fault=isinstance(error.__context__, ImportError | OSError))


def choose_lanes(group: Group, runs: int, cores: int, widest: Lanes, ready: int = 0) -> Lanes:
    """Gives the narrowest vector that holds a core's runs, if generated code promises to be the quickest way.

    `ready` is the width of any generated code that the group has already, which needs no wait.
    """
    if not widest.width or group.always_generated:
        return widest
    cost, per_core = group.cost, math.ceil(runs / cores)

    def in_vectors(lanes: int) -> float:
        return math.ceil(per_core / lanes) * vector_seconds(cost, lanes)

    lanes = min(width for width in _WIDTHS if width >= min(per_core, widest.width))
    on_xla = runs * cost.seconds / cores
    all_of_xla = min(_with_wait(on_xla, cost))
    all_of_generated = in_vectors(lanes) + _GENERATED_WAIT * cost.compile_seconds
    if ready and in_vectors(ready) <= min(all_of_xla, all_of_generated):
        return Lanes(ready)
    if vector_seconds(cost, widest.width) > _MUST_TAKE * widest.width * cost.seconds:
        return Lanes(0, "the model is too large to gain")
    if in_vectors(lanes) > _MUST_TAKE * on_xla:
        return Lanes(0, "there are too few runs to gain at this size")
    if all_of_generated > all_of_xla:
        return Lanes(0, "the training is too short to repay generating code")
    return Lanes(lanes)


def missed_gain(group: Group, runs: int, cores: int, lanes: int) -> float:
    """How many times as long XLA takes as generated code of up to so many lanes would, if that had been chosen."""
    if not (width := choose_lanes(group, runs, cores, Lanes(lanes)).width):
        return 1.0
    per_core = math.ceil(runs / cores)
    return per_core * group.cost.seconds / (math.ceil(per_core / width) * vector_seconds(group.cost, width))


def generates_finish(group: Group, runs: int, cores: int, lanes: int) -> bool:
    """Whether a group that trains in these lanes is also evaluated sooner in them, with the wait and the check."""
    if not (lanes and group.evaluates_in_lanes):
        return False
    cost = group.cost
    of_vector = vector_seconds(cost, lanes) * cost.evaluation_seconds / cost.seconds
    check = of_vector + CHECKED_EVALUATIONS * _HASTY_SLOWDOWN * cost.evaluation_seconds
    # The check before the training shares the cores with other work. The one after it does not.
    checks = check / cores + check
    generated = math.ceil(runs / cores / lanes) * of_vector + checks + _GENERATED_WAIT * cost.compile_seconds
    return generated < min(_with_wait(runs * cost.evaluation_seconds / cores, cost))


def is_brief(seconds: float, cost: Cost) -> bool:
    """Whether work that takes each core so long is done sooner if XLA does not optimise its code."""
    optimised, hasty = _with_wait(seconds, cost)
    return hasty < optimised


def _with_wait(seconds: float, cost: Cost) -> tuple[float, float]:
    """The time to compile and to run, with XLA's optimisations and without."""
    wait = cost.compile_seconds
    return _OPTIMISED_WAIT * wait + seconds, _HASTY_WAIT * wait + _HASTY_SLOWDOWN * seconds


def vector_seconds(cost: Cost, lanes: int) -> float:
    """The training time of one vector. A narrower one takes as many instructions, and only moves less memory."""
    return cost.vector_seconds * (8 + lanes) / 24


def scratch_allowance(cost: Cost) -> int:
    """The most scratch memory that generated code may take for each run, in bytes."""
    return cost.working_bytes + _SCRATCH_COPIES * cost.param_bytes + 4096
