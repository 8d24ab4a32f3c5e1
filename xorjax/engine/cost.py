"""Estimates how long work takes, and decides from that what kind of code a group gets.

The estimates are assumptions. Nothing is timed for a plan, since another plan would round the training differently.
"""

import math
from typing import NamedTuple

CHECKED_STEPS, CHECKED_EVALUATIONS = 4, 2
"""How many runs XLA takes through a step at a time, and how many it evaluates, to check generated code."""
ACCELERATOR_CORES = 100
"""How many CPU cores one accelerator is worth at arithmetic."""
_WIDTHS = (4, 8, 16)
# Estimates are rough, so generated code must promise to take at most this share of XLA's time.
_MUST_TAKE = 0.8
# The wait for one stage's code, as a share of the group's time to compile.
_OPTIMISED_WAIT, _GENERATED_WAIT, _UNOPTIMISED_WAIT = 0.6, 0.3, 0.2
_UNOPTIMISED_SLOWDOWN = 4
# The parameters, optimiser state and gradients, as arguments, as the states of two loops, and as results.
_SCRATCH_COPIES = 24
# On an accelerator, a step is a chain of kernels. Each takes a launch, for one run as for a thousand side by side.
_LAUNCH_SECONDS = 5e-6
# Once a chunk's arithmetic takes this many times as long as its launches, more lanes gain little.
_SATURATED = 4


class Cost(NamedTuple):
    """What one run takes, roughly."""

    seconds: float
    """Training time on one CPU core with XLA. It assumes the usual curves, so that closer watching changes no plan."""
    vector_seconds: float
    """Training time of 16 runs on one core, as generated code."""
    launches: int
    """How many kernels an accelerator runs one after another in the training."""
    compile_seconds: float
    working_bytes: int
    """What is held while the run trains or is evaluated."""
    param_bytes: int
    cpu_lanes: int
    """How many runs XLA trains side by side on a core at its best."""
    shared_bytes: int = 0
    """The size of the data set, of which each device has a copy."""
    evaluation_seconds: float = 0.0
    evaluation_launches: int = 0


class PlanHints(NamedTuple):
    """What the planner may do with a group, and what it must."""

    costly_settings: tuple[str, ...]
    """The traced settings that make the code faster when they are fixed, best first."""
    max_data_parallel_size: int = 1
    """How many devices can share one run's batch with profit."""
    max_slices: int = 1
    always_generated: bool = False
    """Whether even a few short runs get generated code. Then a run rounds alike, however many there are."""
    evaluates_in_lanes: bool = False
    """Whether the evaluation may be generated code too."""
    is_timed: bool = False
    """Whether the time of a step is to be measured, after the training."""
    remark: str = ""
    """What the user should know of how it computes on its platform."""


class Lanes(NamedTuple):
    """How many runs generated code trains side by side. If none, `why_none` says why."""

    width: int
    why_none: str = ""
    is_fault: bool = False
    """Whether this machine should have had some."""


def vector_seconds(cost: Cost, lanes: int) -> float:
    """Gives the training time of one vector. A narrower one takes as many instructions, and only moves less memory."""
    return cost.vector_seconds * (8 + lanes) / 24


def vector_evaluation_seconds(cost: Cost, lanes: int) -> float:
    """Gives the evaluation time of one vector, on which generated code gains as much as on the training."""
    return vector_seconds(cost, lanes) * cost.evaluation_seconds / cost.seconds


def choose_lanes(cost: Cost, hints: PlanHints, runs: int, cores: int, widest: Lanes, ready: int = 0) -> Lanes:
    """Gives the narrowest vector that holds a core's runs, if generated code promises to be the quickest way.

    `ready` is the width of any generated code that the group has already, which needs no wait.
    """
    if not widest.width or hints.always_generated:
        return widest
    per_core = math.ceil(runs / cores)
    lanes = min(width for width in _WIDTHS if width >= min(per_core, widest.width))
    on_xla, generated = runs * cost.seconds / cores, generated_seconds(cost, per_core, lanes)
    xla_with_wait = min(_with_wait(cost, on_xla))
    generated_with_wait = generated + _GENERATED_WAIT * cost.compile_seconds
    if ready and generated_seconds(cost, per_core, ready) <= min(xla_with_wait, generated_with_wait):
        return Lanes(ready)
    if vector_seconds(cost, widest.width) > _MUST_TAKE * widest.width * cost.seconds:
        return Lanes(0, "the model is too large to gain")
    if generated > _MUST_TAKE * on_xla:
        return Lanes(0, "there are too few runs to gain at this size")
    if generated_with_wait > xla_with_wait:
        return Lanes(0, "the training is too short to repay generating code")
    return Lanes(lanes)


def generated_seconds(cost: Cost, runs: int, lanes: int) -> float:
    """Gives the time in which a core trains so many runs as generated code."""
    return math.ceil(runs / lanes) * vector_seconds(cost, lanes)


def repays_generated_evaluation(cost: Cost, runs: int, cores: int, lanes: int) -> bool:
    """Whether runs that train in these lanes are also evaluated sooner in them, with the wait and the checks."""
    of_vector = vector_evaluation_seconds(cost, lanes)
    check = of_vector + CHECKED_EVALUATIONS * _UNOPTIMISED_SLOWDOWN * cost.evaluation_seconds
    # The check before the training shares the cores with other work. The one after it does not.
    checks = check / cores + check
    generated = math.ceil(runs / cores / lanes) * of_vector + checks + _GENERATED_WAIT * cost.compile_seconds
    return generated < min(_with_wait(cost, runs * cost.evaluation_seconds / cores))


def is_brief(cost: Cost, seconds: float) -> bool:
    """Whether work that takes each core so long is done sooner if XLA does not optimise its code."""
    optimised, unoptimised = _with_wait(cost, seconds)
    return unoptimised < optimised


def _with_wait(cost: Cost, seconds: float) -> tuple[float, float]:
    """Gives the time to compile and to run, with XLA's optimisations and without."""
    wait = cost.compile_seconds
    return _OPTIMISED_WAIT * wait + seconds, _UNOPTIMISED_WAIT * wait + _UNOPTIMISED_SLOWDOWN * seconds


def scratch_allowance(cost: Cost) -> int:
    """Gives the most scratch memory that generated code may take for each run, in bytes."""
    return cost.working_bytes + _SCRATCH_COPIES * cost.param_bytes + 4096


def accelerator_seconds(cost: Cost, lanes: float) -> tuple[float, float]:
    """Gives the times in which an accelerator trains, and evaluates, so many runs side by side."""
    training = cost.launches * _LAUNCH_SECONDS + lanes * cost.seconds / ACCELERATOR_CORES
    return training, cost.evaluation_launches * _LAUNCH_SECONDS + lanes * (cost.evaluation_seconds / ACCELERATOR_CORES)


def accelerator_lanes(cost: Cost, seconds: float) -> int:
    """Says how many runs an accelerator takes side by side, for calls of about this length.

    Training may take longer, since it can pause between any two bursts. Evaluation cannot pause.
    """
    training_launches, evaluation_launches = accelerator_seconds(cost, 0)
    training, evaluation = cost.seconds / ACCELERATOR_CORES, cost.evaluation_seconds / ACCELERATOR_CORES
    in_time = (seconds - training_launches - evaluation_launches) / (training + evaluation)
    lanes = max(in_time, _SATURATED * training_launches / training)
    if evaluation:
        # Where the launches alone fill the time, fewer lanes would only add more of them.
        lanes = min(lanes, max(seconds - evaluation_launches, seconds / 2) / evaluation)
    return max(1, int(lanes))
