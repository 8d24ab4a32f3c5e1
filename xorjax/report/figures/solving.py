"""The figure of the share of runs that had reached the threshold, against the step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from xorjax.report.figures.canvas import COLUMN
from xorjax.report.figures.series import Line, panels_figure

_LOG_RANGE = 50
"""The axis is logarithmic if the last step is this many times the first at which a run solved."""


class Staircase(NamedTuple):
    """A cell's curve, from step 0 to its last."""

    steps: list[float]
    shares: list[float]


def solving_figure(staircases: Mapping[int, Staircase], lines: Sequence[Line]) -> Figure:
    """Draws these lines' staircases, on an axis that suits all of them."""
    return panels_figure(lines, ["runs that have reached the threshold"], partial(_panel, staircases), COLUMN, 1)


def _panel(staircases: Mapping[int, Staircase], axes: Axes, label: str, lines: Sequence[Line]) -> None:
    for line in lines:
        steps, shares = staircases[line.row]
        # Marks where a line rises keep apart the lines that run together.
        rises = np.flatnonzero(np.diff(shares, prepend=0))
        marked = rises[:: -(len(rises) // 8 + 1)].tolist()
        axes.plot(steps, shares, drawstyle="steps-post", markevery=marked, **line.style)
    _set_step_axis(axes, np.concatenate([own.steps for own in staircases.values()]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylim=(-0.04, 1.04), yticks=np.linspace(0, 1, 5), ylabel=label)
    axes.grid(axis="y")


def _set_step_axis(axes: Axes, steps: np.ndarray) -> None:
    last = max(steps.max(), 1)
    first = steps[steps > 0].min(initial=last)
    if last > _LOG_RANGE * first:
        axes.set(xscale="log", xlim=(first / 2, last * 1.1))
        axes.xaxis.set_major_locator(LogLocator(numticks=5))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.set_xlim(0, last * 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("step", labelpad=1)
