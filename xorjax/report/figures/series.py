"""Lays out panels in which each cell is a line, with a legend below them."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from xorjax.core.family import CASE
from xorjax.report.figures.canvas import INK, SERIES, SMALL_TYPE, panel, shortened, text_width
from xorjax.report.task_view import TaskView
from xorjax.stats.design import ABSENT

# Inches: beside a panel for its ticks, under it for those and a label, and over it for its title.
_LEFT, _BELOW, _ABOVE = 0.52, 0.4, 0.2
_LEGEND_LINE, _LEGEND_HANDLE = 0.145, 0.5


class Line(NamedTuple):
    row: int
    name: str
    style: dict[str, Any]
    """Arguments for `Axes.plot`."""

    @property
    def colour(self) -> str:
        return str(self.style["color"])


def line_groups(task: TaskView, rows: Sequence[int]) -> list[list[Line]]:
    """Splits cells into groups of as many as there are colours. A baseline that they all share is in each group."""
    baselines = {base for _, base in task.design.pairs(task.name)}
    shared = list(baselines.intersection(rows)) if len(baselines) == 1 else []
    dashed = {"color": INK, "linestyle": "--", "linewidth": 1.1}
    first = [Line(row, f"{_name(task, row)} (baseline)", dashed) for row in shared]
    others = [row for row in rows if row not in shared]
    size = math.ceil(len(others) / math.ceil(len(others) / len(SERIES))) if others else 1
    styles = [{"color": colour, "marker": marker, "markersize": 3, "linewidth": 1.1} for colour, marker in SERIES]
    groups = (others[start : start + size] for start in range(0, len(others) or 1, size))
    return [first + [Line(row, _name(task, row), styles[i]) for i, row in enumerate(group)] for group in groups]


def _name(task: TaskView, row: int) -> str:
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
    return shortened(name, 110) + (f" ({diverged} diverged)" if diverged else "")


def panels_figure(
    groups: Sequence[Sequence[Line]],
    panels: Sequence[str],
    draw: Callable[[Axes, str, Sequence[Line]], None],
    width: float,
    across: int,
    further_keys: Sequence[Any] = (),
) -> Figure:
    """Draws each of the named panels for each group, so many across, within `width` inches."""
    across = min(across, len(panels))
    slot = (width - 0.3) / across
    high = min(1.8, 0.8 * (slot - _LEFT))
    figure, top = Figure((width, 1)), 0.0
    for lines in groups:
        for number, name in enumerate(panels):
            down, column = divmod(number, across)
            bottom = top - (down + 1) * (_ABOVE + high + _BELOW) + _BELOW
            draw(panel(figure, column * slot + _LEFT, bottom, slot - _LEFT, high), name, lines)
        top -= math.ceil(len(panels) / across) * (_ABOVE + high + _BELOW)
        top -= _legend(figure, lines, further_keys, top, width - 0.4)
    return figure


def _legend(figure: Figure, lines: Sequence[Line], further_keys: Sequence[Any], top: float, width: float) -> float:
    """Adds a legend under this height, and gives the inches that it takes."""
    handles = [*(Line2D([], [], **line.style) for line in lines), *further_keys]
    names = [textwrap.fill(line.name, 42) for line in lines] + [key.get_label() for key in further_keys]
    widest = text_width([part for name in names for part in name.splitlines()], SMALL_TYPE)
    columns = max(1, int(width / (widest + _LEGEND_HANDLE)))
    axes = panel(figure, 0.1, top - 0.01, width, 0.01)
    axes.set_axis_off()
    place: dict[str, Any] = {"loc": "upper left", "borderaxespad": 0, "columnspacing": 1, "labelspacing": 0.3}
    legend = axes.legend(handles, ["cell"] * len(handles), ncols=columns, fontsize=SMALL_TYPE, **place)
    # Set afterwards, since a legend drops labels that start with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
    tallest = max(len(name.splitlines()) for name in names)
    return math.ceil(len(names) / columns) * tallest * _LEGEND_LINE + 0.2
