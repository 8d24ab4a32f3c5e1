"""The figure of the learning curves."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from xorjax.core.family import CASE
from xorjax.core.metrics import direction
from xorjax.report.data import Curves
from xorjax.report.figures.canvas import INK, SERIES, panel, shortened
from xorjax.report.figures.study import _log_axis
from xorjax.report.task_view import TaskView
from xorjax.stats.design import ABSENT


def curves_figure(task: TaskView) -> Figure:
    """A row of panels for every few cells. A baseline that they all share is in each row."""
    curves = {curve.row: curve for curve in task.notes.curves}
    baselines = {base for _, base in task.design.pairs(task.name)}
    baseline = curves.pop(baselines.pop(), None) if len(baselines) == 1 else None
    count = -(-len(curves) // len(SERIES))
    groups = [list(group) for group in np.array_split(np.array(list(curves.values()), object), max(count, 1))]
    measured = task.notes.curves[0].bands
    own = f"validation_{task.metric.partition('_at_')[0]}"
    last = next((name for name in (own, "validation_accuracy") if name in measured), "loss")
    metrics = [name for name in dict.fromkeys(("loss", "validation_nll", last)) if name in measured]
    wide, high = (2.1, 1.7) if len(metrics) > 1 else (4.2, 2.6)

    figure = Figure((len(metrics) * (wide + 0.6), len(groups) * (high + 0.4)))
    for y, group in enumerate(groups):
        styles: list[tuple[Curves, tuple[str, str]]] = [(baseline, (INK, ""))] if baseline else []
        styles += zip(group, SERIES, strict=False)
        for x, metric in enumerate(metrics):
            axes = panel(figure, x * (wide + 0.6), (len(groups) - 1 - y) * (high + 0.4), wide, high)
            lines = [_band(axes, curve, metric, *style) for curve, style in styles]
            _scale(axes, metric, np.concatenate([np.ravel(curve.bands[metric]) for curve in task.notes.curves]))
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
            axes.set_title("" if y else "training loss" if metric == "loss" else metric)
            axes.set_xlabel("step" if y == len(groups) - 1 else "")
        names = [_curve_name(task, curve.row) + " (baseline)" * (curve is baseline) for curve, _ in styles]
        legend = axes.legend(lines, ["cell"] * len(lines), loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=8)
        # Set afterwards, since a legend drops labels that start with an underscore.
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)
    return figure


def _band(axes: Axes, curve: Curves, metric: str, colour: str, marker: str) -> Any:
    low, middle, high = (np.where(np.isfinite(values), values, np.nan) for values in curve.bands[metric])
    axes.fill_between(curve.steps, low, high, color=colour, alpha=0.13, linewidth=0)
    style = "-" if marker else "--"
    return axes.plot(curve.steps, middle, style, color=colour, marker=marker, markevery=4, markersize=3.5, lw=1.2)[0]


def _curve_name(task: TaskView, row: int) -> str:
    """Switches that are off go unsaid, which keeps the names of a large grid short."""
    levels = task.design.levels[task.name]
    labels = {factor: task.design.factors[factor][row] for factor in levels}
    if len(levels) > 2:
        said = {factor: level for factor, level in labels.items() if level not in ("false", ABSENT)}
        parts = (v if f == CASE else f if v == "true" else f"{f} {v}" for f, v in said.items())
        name = ", ".join(parts) or "all off"
    else:
        name = task.design.name(row) or task.name
    diverged = task.cells["diverged_seeds"][row]
    return textwrap.fill(shortened(name, 110), 40) + (f" ({diverged} diverged)" if diverged else "")


def _scale(axes: Axes, metric: str, values: Any) -> None:
    """Sets the y axis, logarithmic for a loss. `values` are those of every row of panels, so all rows match."""
    is_log = direction(metric) < 0
    shown = values[np.isfinite(values) & ((values > 0) | (not is_log))]
    low, high = (shown.min(), shown.max()) if len(shown) else (0.5, 1)
    if not is_log:
        axes.set_ylim(min(low, 0) - 0.03, max(high, 1) + 0.03)
        return
    axes.set_ylim(low / 1.2, high * 1.2)
    _log_axis(axes, "y")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=6))
