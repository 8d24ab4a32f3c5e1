"""The figures that compare a task's cells."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from xorjax.metrics.names import SOLVED
from xorjax.report.figures.canvas import (
    BLUE,
    COLUMN,
    INK,
    LINE,
    MARGIN,
    MUTED,
    ORANGE,
    SMALL_TYPE,
    TEXT_WIDTH,
    blank,
    fitted,
    legend_below,
    line_count,
    mark,
    panel,
    text_width,
)
from xorjax.report.grid import Grid, Tile
from xorjax.report.task_view import TaskView
from xorjax.stats.paired import DECIDED

_ROW = 0.19
_WIDTH = COLUMN - 2 * MARGIN
_PLOT = (2.5, 1.9)
"""The inches of the axes of parameters against success."""
_MAX_POINTS = 2000
_MAX_NAMED = 24
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 1}
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}


def grid_figure(grid: Grid) -> Figure:
    """Draws the grid. One that is wider than the text is cut into parts, one under the other."""
    room = TEXT_WIDTH - 2 * MARGIN
    labels = _row_labels(grid)
    widths = [text_width(own, SMALL_TYPE) + 0.1 for own in labels]
    factors = fitted(list(grid.headers), max(sum(widths), 1.4), SMALL_TYPE, 2)
    headers = {name: fitted(own, 0.8, SMALL_TYPE, 3) for name, own in zip(factors, grid.headers.values(), strict=True)}
    left = max(sum(widths), text_width(factors, SMALL_TYPE) + 0.1)
    texts = [*(tile.text for row in grid.tiles for tile in row), *itertools.chain(*headers.values())]
    wide, count = max(0.27, text_width(texts, SMALL_TYPE) + 0.08), len(grid.tiles[0])
    part_count = -(-count // max(1, int((room - left) / wide)))
    parts = np.array_split(np.arange(count), part_count)

    width, top = max(left + wide * len(parts[0]), _WIDTH), 0.0
    axes, boxes = blank(width, 0.1), []
    for columns in parts:
        for factor, levels in headers.items():
            high = LINE * line_count([factor, *levels]) + 0.02
            _label(axes, left - 0.08, top + high / 2, factor, MUTED)
            for x, column in enumerate(columns):
                axes.text(left + (x + 0.5) * wide, top + high / 2, levels[column], size=SMALL_TYPE, **_CENTRED)
            top += high
        for y, row in enumerate(zip(*labels, strict=True)):
            high = max(_ROW if y else 0, LINE * line_count(row) + 0.02)
            for i, label in enumerate(row):
                _label(axes, left - 0.08 - sum(widths[i + 1 :]), top + high / 2, label, INK if y else MUTED)
            tiles = [grid.tiles[y - 1][column] for column in columns] if y else []
            boxes += [(left + x * wide, top, wide, high, tile) for x, tile in enumerate(tiles)]
            top += high
        top += 0.12

    left = 0.0
    for tile, meaning in grid.key:
        needed = 0.33 + text_width([meaning], SMALL_TYPE)
        if left + needed > width:
            left, top = 0.0, top + _ROW + 0.03
        boxes.append((left, top, 0.27, _ROW, tile))
        axes.text(left + 0.33, top + _ROW / 2, meaning, size=SMALL_TYPE, va="center")
        left += needed + 0.2
    _tiles(axes, boxes)
    return axes.figure  # type: ignore[return-value]


def _row_labels(grid: Grid) -> list[list[str]]:
    """Gives a column of labels for each factor: its name, and then its level in each row in which that changes."""
    inches = min(2.0, 4.5 / len(grid.row_factors))
    columns = []
    for i, factor in enumerate(grid.row_factors):
        pairs = itertools.pairwise([(), *grid.rows])
        levels = [row[i] if row[: i + 1] != last[: i + 1] else "" for last, row in pairs]
        columns.append(fitted([factor, *levels], inches, SMALL_TYPE, 3))
    return columns


def _label(axes: Axes, right: float, middle: float, text: str, colour: str) -> None:
    axes.text(right, middle, text, size=SMALL_TYPE, color=colour, ha="right", va="center")


def _tiles(axes: Axes, boxes: Sequence[tuple[float, float, float, float, Tile]]) -> None:
    """Draws tiles, each given with its left, top, width and height."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    shapes = [corners * (wide - 0.03, high - 0.03) + (x + 0.015, y + 0.015) for x, y, wide, high, _ in boxes]
    fills, edges = [box[4].fill for box in boxes], [INK if box[4].is_saved else "none" for box in boxes]
    axes.add_collection(PolyCollection(shapes, facecolors=fills, edgecolors=edges, linewidths=1.2, clip_on=False))
    # The export must take in all the tiles, and measuring the text of each would double its time.
    reach = np.concatenate(shapes)
    axes.plot(*np.transpose([reach.min(0), reach.max(0)]), color="none", clip_on=False)
    for x, y, wide, high, tile in boxes:
        axes.text(x + wide / 2, y + high / 2, tile.text, size=SMALL_TYPE, color=tile.ink, in_layout=False, **_CENTRED)


def forest_figure(task: TaskView, contrasts: pd.DataFrame, names: Sequence[str], label: str) -> Figure:
    """Plots each contrast with its interval. A filled dot is one that is clear after the correction."""
    names = fitted(names, 1.7, SMALL_TYPE, 5)
    edges = np.cumsum([0, *(0.112 * line_count([name]) + 0.06 for name in names)])
    rows, height = (edges[1:] + edges[:-1]) / 2, edges[-1] + 0.08
    left = max(text_width(names, SMALL_TYPE) + 0.08, 0.2)
    # The last number of the axis may reach past its end.
    figure, wide = Figure((_WIDTH, height)), _WIDTH - left - 0.18
    axes = panel(figure, left, 0, wide, height)

    scale, is_decided = 100 if task.metric == SOLVED else 1, contrasts["conclusion"].isin(DECIDED).to_numpy()
    effect, low, high = (scale * contrasts[column].to_numpy() for column in ("effect", "low", "high"))
    is_better = effect * (task.direction or 1) > 0
    colours = np.where(is_decided, np.where(is_better, BLUE, ORANGE), MUTED)
    markers = np.where(is_decided & ~is_better, "s", "o")
    axes.axvline(0, color=MUTED, linewidth=0.8)
    has_interval = np.isfinite(low)
    axes.hlines(
        rows[has_interval], low[has_interval], high[has_interval], colours[has_interval].tolist(), linewidth=1.2
    )
    for marker in dict.fromkeys(markers.tolist()):
        own, faces = markers == marker, np.where(is_decided, colours, "#ffffff")
        axes.scatter(effect[own], rows[own], 16, faces[own], marker=marker, edgecolors=colours[own].tolist(), zorder=3)
    beside: dict[str, Any] = {"ha": "right", "va": "center", "transform": axes.get_yaxis_transform()}
    for row, name in zip(rows, names, strict=True):
        axes.text(-0.06 / wide, row, name, size=SMALL_TYPE, linespacing=1.1, **beside)
    if 0 < (main := (contrasts["kind"] == "main").sum() if "kind" in contrasts else 0) < len(names):
        axes.axhline(edges[main], color=MUTED, linewidth=0.6, linestyle=":")
    (title,) = fitted([label + ", in points" * (task.metric == SOLVED)], wide + 0.3)
    axes.set(ylim=(height - 0.04, -0.04), yticks=[], xlabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(3 if wide < 2 else 5, steps=[1, 2, 5, 10], min_n_ticks=2))
    axes.ticklabel_format(axis="x", useOffset=False, scilimits=(-3, 5))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")

    better, worse = ("better", "worse") if task.direction else DECIDED
    is_untested = (contrasts["conclusion"] == "too_few_seeds").all()
    entries = [
        ((is_decided & is_better).any(), f"clearly {better}", mark(BLUE, "o")),
        ((is_decided & ~is_better).any(), f"clearly {worse}", mark(ORANGE, "s")),
        (not is_decided.all(), "too few seeds to test" if is_untested else "not clear", mark(MUTED, "o", mfc="white")),
        (has_interval.any(), "95% interval", mark(MUTED, line="-")),
    ]
    legend = {meaning: sample for is_used, meaning, sample in entries if is_used}
    legend_below(figure, legend, 0.32 + LINE * line_count([title]))
    return figure


def parameters_figure(task: TaskView, cells: pd.DataFrame) -> Figure:
    """Plots each cell's `mean` against its `num_params`."""
    figure = Figure((_WIDTH, _PLOT[1]))
    axes = panel(figure, 0.56, 0, *_PLOT)
    marks = {"impossible": ("x", MUTED), "not_found": ("^", ORANGE), "solved": ("o", BLUE), "": ("o", BLUE)}
    for verdict, (marker, colour) in marks.items():
        points = cells[cells["verdict"].fillna("") == verdict][["num_params", "mean"]].drop_duplicates().to_numpy()
        if len(points):
            name = verdict.replace("_", " ") or "a cell"
            style: dict[str, Any] = {
                "marker": marker,
                "alpha": 0.7,
                "label": name,
                "rasterized": len(points) > _MAX_POINTS,
            }
            axes.scatter(points[:, 0], points[:, 1], 14, colour, linewidths=1, **style)
    if sign := task.direction:
        front = sign * (sign * cells["mean"]).groupby(cells["num_params"]).max().cummax()
        axes.step(front.index, front.to_numpy(), where="post", color=INK, linewidth=0.8, label="best up to this size")
    saved = cells[cells["saved_as"].notna()]
    if len(saved):
        axes.scatter(saved["num_params"], saved["mean"], 65, "none", edgecolors=INK, label="saved model")
    if cells["num_params"].max() > 30 * cells["num_params"].min() > 0:
        _log_axis(axes, "x")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        _name_points(axes, task, cells if len(cells) <= _MAX_NAMED else cells[:0])
    if task.metric == SOLVED:
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    (title,) = fitted([task.label if task.metric == SOLVED else f"mean {task.metric}"], _PLOT[1], most_lines=1)
    axes.set(xlabel="parameters that train", ylabel=title)
    axes.grid(axis="y")
    samples, meanings = axes.get_legend_handles_labels()
    legend_below(figure, dict(zip(meanings, samples, strict=True)), 0.45)
    return figure


def _name_points(axes: Axes, task: TaskView, cells: pd.DataFrame) -> None:
    """Names as many as fit whole within the axes and without touching another name or point, the best first."""
    points = cells[["num_params", "mean"]].to_numpy(float)
    if not len(points):
        return
    inside = np.multiply(_PLOT, 0.91)
    places = (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-12) * inside
    taken = [(x - 0.03, x + 0.03, y, 0.06) for x, y in places]
    for i in np.argsort(-(task.direction or 1) * points[:, 1], kind="stable"):
        name, (x, y) = task.design.name(cells.index[i]), places[i]
        side = -1 if x > inside[0] / 2 else 1
        start, end = sorted((x + side * 0.08, x + side * (text_width([name], SMALL_TYPE) + 0.1)))
        is_free = not any(abs(y - at) < gap and start < right and left < end for left, right, at, gap in taken)
        if is_free and start > -0.1 and end < inside[0] + 0.1:
            taken.append((start, end, y, 0.12))
            place: dict[str, Any] = {
                "xytext": (7 * side, 0),
                "textcoords": "offset points",
                "ha": "left" if side > 0 else "right",
            }
            axes.annotate(name, tuple(points[i]), size=SMALL_TYPE, color=MUTED, va="center", bbox=_BACKING, **place)


def _log_axis(axes: Axes, side: str) -> None:
    axes.set(**{f"{side}scale": "log"})
    axis = getattr(axes, f"{side}axis")
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
