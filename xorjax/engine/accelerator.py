"""Estimates how long work takes on a GPU or a TPU. The figures are assumptions, and only shape the plan.

An accelerator is much faster than a core at arithmetic, but a step is a chain of kernels, and each takes a launch.
That time is the same for one run as for a thousand side by side.
"""

import math

from xorjax.core.runs import CURVE_INTERVALS
from xorjax.engine.group import Cost, Group

CORES = 100
"""How many CPU cores one accelerator is worth at arithmetic."""
_LAUNCH_SECONDS = 5e-6
_BURST_SECONDS = 0.05
# Once a chunk's arithmetic takes this many times as long as its launches, more lanes gain little.
_SATURATED = 4


def training_seconds(cost: Cost, lanes: float) -> float:
    """The time to train this many runs side by side."""
    return cost.launches * _LAUNCH_SECONDS + lanes * cost.seconds / CORES


def evaluation_seconds(cost: Cost, lanes: float) -> float:
    """The time to evaluate this many runs side by side."""
    return cost.evaluation_launches * _LAUNCH_SECONDS + lanes * _evaluation_arithmetic(cost)


def most_lanes(cost: Cost, seconds: float) -> int:
    """How many runs to take side by side, for calls of about this length.

    Training may take longer, since it can pause between any two bursts. Evaluation cannot pause.
    """
    launching, arithmetic = training_seconds(cost, 0), cost.seconds / CORES
    in_time = (seconds - launching - evaluation_seconds(cost, 0)) / (arithmetic + _evaluation_arithmetic(cost))
    lanes = max(in_time, _SATURATED * launching / arithmetic)
    if _evaluation_arithmetic(cost):
        # Where the launches alone fill the time, fewer lanes would only add more of them.
        spare = max(seconds - evaluation_seconds(cost, 0), seconds / 2)
        lanes = min(lanes, spare / _evaluation_arithmetic(cost))
    return max(1, int(lanes))


def burst_steps(group: Group) -> int:
    """How many steps the device takes with no word from the host. Whole bursts nearly fill the gaps of the curves."""
    gap = math.ceil(group.steps / max(group.curve_points - 1, CURVE_INTERVALS))
    step_seconds = training_seconds(group.cost, 1) / group.steps
    return math.ceil(gap / math.ceil(gap * step_seconds / _BURST_SECONDS))


def _evaluation_arithmetic(cost: Cost) -> float:
    return cost.evaluation_seconds / CORES if math.isfinite(cost.evaluation_seconds) else 0.0
