"""Lays out panels in which each cell is a line, with a legend below them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from xorjax.report.figures.canvas import INK, SERIES, legend_below, panel
from xorjax.report.task_view import TaskView
from xorjax.stats.design import ABSENT
from xorjax.study.spec import CASE

# Inches: beside a panel for its ticks, under it for those and a label, and over it for its title.
_LEFT, _BELOW, _ABOVE = 0.52, 0.4, 0.2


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
    shared = [row for row in rows if row == task.shared_baseline]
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
        name = task.cell_name(row)
    diverged = task.cells["diverged_seeds"][row]
    return name + (f" ({diverged} diverged)" if diverged else "")


def part_caption(groups: Sequence[Sequence[Line]], number: int) -> str:
    """Says which of the groups a figure shows, counted from 1, and names its baseline."""
    baselines = [f"The dashed line is {line.name}." for line in groups[number - 1] if "linestyle" in line.style]
    return " ".join([*baselines, *([f"This is part {number} of {len(groups)}."] if groups[1:] else [])])


def panels_figure(
    lines: Sequence[Line],
    panels: Sequence[str],
    draw: Callable[[Axes, str, Sequence[Line]], None],
    width: float,
    across: int,
    further_keys: Sequence[Any] = (),
) -> Figure:
    """Draws each of the named panels, so many across, within `width` inches."""
    across = min(across, len(panels))
    slot = (width - 0.3) / across
    high = min(1.8, 0.8 * (slot - _LEFT))
    row_height = _ABOVE + high + _BELOW
    rows = math.ceil(len(panels) / across)
    figure = Figure((across * slot, rows * row_height))
    for number, name in enumerate(panels):
        down, column = divmod(number, across)
        bottom = (rows - 1 - down) * row_height + _BELOW
        draw(panel(figure, column * slot + _LEFT, bottom, slot - _LEFT, high), name, lines)
    entries = {line.name: Line2D([], [], **line.style) for line in lines}
    legend_below(figure, entries | {key.get_label(): key for key in further_keys}, drop=0)
    return figure
