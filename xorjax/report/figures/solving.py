"""The figure of the share of runs that had solved, against the step."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from xorjax.report.figures.canvas import COLUMN, INK, SERIES, SMALL_TYPE, panel, shortened

_WIDE, _HIGH = COLUMN - 0.85, 1.5
_BELOW_AXES, _LEGEND_LINE = 0.45, 0.15
_NAME_WIDTH = 46
_LOG_RANGE = 50
"""The axis is logarithmic if the last step is this many times the first at which a run solved."""


@dataclass(frozen=True)
class Staircase:
    """A cell's curve, from step 0 to its last."""

    name: str
    steps: list[float]
    shares: list[float]
    is_baseline: bool


def solving_figure(lines: Sequence[Staircase]) -> Figure:
    """A panel for every few cells, one below the other, with the baseline in each."""
    baselines = [line for line in lines if line.is_baseline]
    others = [line for line in lines if not line.is_baseline]
    groups = np.array_split(np.arange(len(others)), max(1, -(-len(others) // len(SERIES))))
    figure, top = Figure((_WIDE, _HIGH)), 0.0
    for group in groups:
        axes = panel(figure, 0, top - _HIGH, _WIDE, _HIGH)
        legend = _draw(axes, baselines, [others[index] for index in group])
        _set_axes(axes, lines)
        text_lines = sum(text.get_text().count("\n") + 1 for text in legend.get_texts())
        top -= _HIGH + _BELOW_AXES + _LEGEND_LINE * (text_lines + 1)
    return figure


def _draw(axes: Axes, baselines: Sequence[Staircase], others: Sequence[Staircase]) -> Legend:
    styles = [(INK, "")] * len(baselines) + list(SERIES)
    lines, handles = [*baselines, *others], []
    for line, (colour, marker) in zip(lines, styles, strict=False):
        # Marks where a line rises keep apart the lines that run together.
        rises = np.flatnonzero(np.diff(line.shares, prepend=0))
        marked = rises[:: -(len(rises) // 8 + 1)].tolist()
        handles += axes.plot(
            line.steps,
            line.shares,
            drawstyle="steps-post",
            linestyle="--" if line.is_baseline else "-",
            linewidth=1.2,
            color=colour,
            marker=marker,
            markevery=marked,
            markersize=3.5,
        )
    corner = (-0.2, -_BELOW_AXES / _HIGH + 0.05)
    legend = axes.legend(handles, ["cell"] * len(lines), loc="upper left", bbox_to_anchor=corner, fontsize=SMALL_TYPE)
    # Set afterwards, since a legend drops labels that start with an underscore.
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set_text(textwrap.fill(shortened(line.name, 120) + " (baseline)" * line.is_baseline, _NAME_WIDTH))
    return legend


def _set_axes(axes: Axes, lines: Sequence[Staircase]) -> None:
    steps = np.concatenate([line.steps for line in lines])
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
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylim=(-0.04, 1.04), yticks=np.linspace(0, 1, 5), xlabel="step", ylabel="runs that have solved")
    axes.grid(axis="y")
