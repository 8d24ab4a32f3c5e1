"""Estimates how long work takes, and decides from that what kind of code a group gets.

The estimates are assumptions. Nothing is timed for a plan, since another plan would round the training differently.
"""

import math
from functools import partial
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


class ExampleCost(NamedTuple):
    """What one run takes as generated code with an example in each lane, roughly."""

    batch_size: int
    vector_seconds: float
    """The time that one vector of 16 examples in every step adds to the training."""
    other_seconds: float
    """The time of all else in the steps, such as the optimiser."""
    lane_bytes: int
    """What a lane holds."""


class Cost(NamedTuple):
    """What one run takes, roughly."""

    seconds: float
    """Training time on one CPU core with XLA. It assumes the usual curves, so that closer watching changes no plan."""
    vector_seconds: float
    """Training time of 16 runs on one core, as generated code with a run in each lane."""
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
    examples: ExampleCost | None = None
    """It is None if a step cannot be split into examples."""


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
    is_always_optimised: bool = False
    """Whether XLA's optimisations may not be left out, also in the check of generated code."""
    is_timed: bool = False
    """Whether the time of a step is to be measured, after the training."""
    remark: str = ""
    """What the user should know of how it computes on its platform."""


class Lanes(NamedTuple):
    """How many runs, or examples of one run, generated code takes side by side. If none, `why_none` says why."""

    width: int
    why_none: str = ""
    is_fault: bool = False
    """Whether this machine should have had some."""
    hold_examples: bool = False

    @property
    def runs(self) -> int:
        """How many runs it takes side by side, or 0 if it does not."""
        return 0 if self.hold_examples else self.width


def data_parallel_size(hints: PlanHints, runs: int, devices: int) -> int:
    """Says how many devices share each batch. Those that would have no run of their own help with the others'."""
    return largest_divisor(devices, min(devices // runs, hints.max_data_parallel_size))


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


def even_size(count: int, limit: int) -> int:
    """Gives the size of the fewest equal parts, each of at most `limit`, that hold so many things."""
    return math.ceil(count / math.ceil(count / max(limit, 1)))


def generated_seconds(cost: Cost, lanes: Lanes, sharing: int = 1) -> float:
    """Gives the time in which generated code trains a vector of runs, or one run on so many `sharing` cores."""
    # A narrower vector takes as many instructions, and only moves less memory.
    narrowness = (8 + lanes.width) / 24
    if not (lanes.hold_examples and cost.examples):
        return cost.vector_seconds * narrowness
    vectors = math.ceil(cost.examples.batch_size / sharing / lanes.width)
    return vectors * cost.examples.vector_seconds * narrowness + cost.examples.other_seconds


def generated_evaluation_seconds(cost: Cost, lanes: Lanes) -> float:
    """Gives the same for the evaluation, on which generated code gains as much as on the training."""
    return generated_seconds(cost, lanes) * cost.evaluation_seconds / cost.seconds


def seconds_of_all(cost: Cost, hints: PlanHints, runs: int, cores: int, lanes: Lanes) -> float:
    """Gives the time in which these cores train so many runs: in these lanes, or on XLA if there are none."""
    if not lanes.width:
        return runs * cost.seconds / cores
    if lanes.runs:
        return math.ceil(runs / cores / lanes.width) * generated_seconds(cost, lanes)
    sharing = data_parallel_size(hints, runs, cores)
    return runs * sharing * generated_seconds(cost, lanes, sharing) / cores


def choose_lanes(
    cost: Cost, hints: PlanHints, runs: int, cores: int, widest: Lanes, ready: Lanes | None = None
) -> Lanes:
    """Gives the quickest way: a run in each lane, an example in each lane, or XLA.

    A vector is no wider than it needs to be. `ready` is any generated code that the group has, which needs no wait.
    """
    if not widest.width or hints.always_generated:
        return widest

    def holding(count: float) -> int:
        return min(width for width in _WIDTHS if width >= min(count, widest.width))

    ways, seconds = [Lanes(holding(runs / cores))], partial(seconds_of_all, cost, hints, runs, cores)
    if cost.examples:
        examples = cost.examples.batch_size / data_parallel_size(hints, runs, cores)
        ways.append(Lanes(holding(examples), hold_examples=True))
    best, on_xla = min(ways, key=seconds), seconds(Lanes(0))
    xla_with_wait, generated_with_wait = _both_with_waits(cost, hints, on_xla, seconds(best))
    if ready and ready.width and seconds(ready) <= min(xla_with_wait, generated_with_wait):
        return ready
    if seconds(best) > _MUST_TAKE * on_xla:
        return Lanes(0, "at this size, there are too few runs and examples to gain")
    if generated_with_wait > xla_with_wait:
        return Lanes(0, "the training is too short to repay generating code")
    return best


def repays_generated_evaluation(cost: Cost, hints: PlanHints, runs: int, cores: int, lanes: Lanes) -> bool:
    """Whether runs that train in these lanes are also evaluated sooner in them, with the wait and the checks."""
    once = generated_evaluation_seconds(cost, lanes)
    # A check of examples in lanes takes only one vector of them.
    check = once + CHECKED_EVALUATIONS * _UNOPTIMISED_SLOWDOWN * cost.evaluation_seconds if lanes.runs else 0
    # The check before the training shares the cores with other work. The one after it does not.
    checks = check / cores + check
    generated = math.ceil(runs / cores / (lanes.runs or 1)) * once + checks
    xla_with_wait, generated_with_wait = _both_with_waits(
        cost, hints, runs * cost.evaluation_seconds / cores, generated
    )
    return generated_with_wait < xla_with_wait


def _both_with_waits(cost: Cost, hints: PlanHints, on_xla: float, generated: float) -> tuple[float, float]:
    """Adds to the times of XLA and of generated code what each takes to compile."""
    generated += _GENERATED_WAIT * cost.compile_seconds
    if hints.is_always_optimised:
        return _with_wait(cost, on_xla)[0], _with_wait(cost, generated)[0]
    return min(_with_wait(cost, on_xla)), generated


def is_brief(cost: Cost, seconds: float) -> bool:
    """Whether work that takes each core so long is done sooner if XLA does not optimise its code."""
    optimised, unoptimised = _with_wait(cost, seconds)
    return unoptimised < optimised


def _with_wait(cost: Cost, seconds: float) -> tuple[float, float]:
    """Gives the time to compile and to run, with XLA's optimisations and without."""
    wait = cost.compile_seconds
    return _OPTIMISED_WAIT * wait + seconds, _UNOPTIMISED_WAIT * wait + _UNOPTIMISED_SLOWDOWN * seconds


def scratch_allowance(cost: Cost, lanes: Lanes) -> int:
    """Gives the most scratch memory that generated code may take for each run, in bytes."""
    if lanes.hold_examples and cost.examples:
        return lanes.width * (cost.examples.lane_bytes + cost.param_bytes + 4096)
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
