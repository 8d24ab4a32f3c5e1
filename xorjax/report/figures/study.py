"""The figures that compare a task's cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from xorjax.core.metrics import SOLVED
from xorjax.report.figures.canvas import BLUE, INK, MUTED, ORANGE, blank, panel, shortened, text_width
from xorjax.report.grid import Grid, Tile
from xorjax.report.task_view import TaskView
from xorjax.stats.paired import DECIDED

_ROW = 0.24
_MAX_POINTS = 2000
_MAX_NAMED = 24
_BACKING = {"facecolor": "white", "linewidth": 0, "pad": 1}
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}


def grid_figure(grid: Grid) -> Figure:
    headers = {factor: [shortened(level, 16) for level in levels] for factor, levels in grid.headers.items()}
    texts = [*(tile.text for row in grid.tiles for tile in row), *(t for levels in headers.values() for t in levels)]
    wide, top = max(0.27, text_width(texts, 8) + 0.06), 0.19 * max(len(headers), 1) + 0.05
    bottom = top + _ROW * len(grid.rows)
    axes = blank(wide * len(grid.tiles[0]), bottom)

    right = -0.08
    for i, factor in reversed(list(enumerate(grid.row_factors))):
        labels = [shortened(row[i], 40) for row in grid.rows]
        for y, label in enumerate(labels):
            if y == 0 or grid.rows[y][: i + 1] != grid.rows[y - 1][: i + 1]:
                axes.text(right, top + (y + 0.5) * _ROW, label, ha="right", va="center")
        axes.text(right, bottom + 0.12, factor, ha="right", va="center", color=MUTED)
        right -= text_width([*labels, factor]) + 0.1
    for y, (factor, levels) in enumerate(headers.items()):
        axes.text(-0.08, 0.19 * (y + 0.5), factor, ha="right", va="center", color=MUTED)
        for x, level in enumerate(levels):
            axes.text((x + 0.5) * wide, 0.19 * (y + 0.5), level, size=8, **_CENTRED)

    boxes = [(x * wide, top + y * _ROW, wide, t) for y, row in enumerate(grid.tiles) for x, t in enumerate(row)]
    left, line = 0.0, bottom + 0.3
    for tile, meaning in grid.key:
        width = 0.3 + 0.85 * text_width([meaning])
        if left and left + width > wide * len(grid.tiles[0]):
            left, line = 0.0, line + _ROW + 0.04
        boxes.append((left, line, 0.27, tile))
        axes.text(left + 0.33, line + _ROW / 2, meaning, va="center")
        left += width + 0.2
    _tiles(axes, boxes)
    return axes.figure  # type: ignore[return-value]


def _tiles(axes: Axes, boxes: Sequence[tuple[float, float, float, Tile]]) -> None:
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    shapes = [corners * (wide - 0.03, _ROW - 0.03) + (x + 0.015, y + 0.015) for x, y, wide, _ in boxes]
    fills, edges = [box[3].fill for box in boxes], [INK if box[3].is_saved else "none" for box in boxes]
    axes.add_collection(PolyCollection(shapes, facecolors=fills, edgecolors=edges, linewidths=1.5, clip_on=False))
    for x, y, wide, tile in boxes:
        # Only the key lies outside the axes, and measuring every tile's text would double the time.
        is_outside = y > axes.get_ylim()[0]
        axes.text(x + wide / 2, y + _ROW / 2, tile.text, size=8, color=tile.ink, in_layout=is_outside, **_CENTRED)


def forest_figure(task: TaskView, contrasts: pd.DataFrame, names: Sequence[str], label: str) -> Figure:
    """Plots each contrast with its interval. A filled dot is one that is clear after the correction."""
    height, scale = _ROW * (len(names) + 0.5), 100 if task.metric == SOLVED else 1
    axes = panel(Figure((3.6, height)), 0, 0, 3.6, height)
    rows, is_decided = np.arange(len(names)), contrasts["conclusion"].isin(DECIDED).to_numpy()
    effect, low, high = (scale * contrasts[column].to_numpy() for column in ("effect", "low", "high"))
    colours = np.where(is_decided, np.where(effect * (task.direction or 1) > 0, BLUE, ORANGE), MUTED)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    has_interval = np.isfinite(low)
    axes.hlines(
        rows[has_interval], low[has_interval], high[has_interval], colours[has_interval].tolist(), linewidth=1.4
    )
    axes.scatter(effect, rows, 22, np.where(is_decided, colours, "#ffffff"), edgecolors=colours.tolist(), zorder=3)
    for row, name in enumerate(names):
        axes.text(-0.02, row, shortened(name, 64), ha="right", va="center", transform=axes.get_yaxis_transform())
    if 0 < (main := (contrasts["kind"] == "main").sum() if "kind" in contrasts else 0) < len(names):
        axes.axhline(main - 0.5, color=MUTED, linewidth=0.6, linestyle=":")
    axes.set(ylim=(len(names) - 0.25, -0.75), yticks=[], xlabel=label + ", in points" * (task.metric == SOLVED))
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return axes.figure  # type: ignore[return-value]


def parameters_figure(task: TaskView) -> Figure:
    axes, cells = panel(Figure((4.8, 2.7)), 0, 0, 4.8, 2.7), task.cells.dropna(subset="mean")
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
            axes.scatter(points[:, 0], points[:, 1], 20, colour, **style)
    if sign := task.direction:
        front = sign * (sign * cells["mean"]).groupby(cells["num_params"]).max().cummax()
        axes.step(front.index, front.to_numpy(), where="post", color=INK, linewidth=0.8, label="best up to this size")
    saved = cells[cells["saved_as"].notna()]
    if len(saved):
        axes.scatter(saved["num_params"], saved["mean"], 90, "none", edgecolors=INK, label="saved model")
    if cells["num_params"].max() > 30 * cells["num_params"].min() > 0:
        _log_axis(axes, "x")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        _name_points(axes, task, cells if len(cells) <= _MAX_NAMED else cells[:0])
    if task.metric == SOLVED:
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="parameters that train", ylabel=task.label if task.metric == SOLVED else f"mean {task.metric}")
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
    return axes.figure  # type: ignore[return-value]


def _name_points(axes: Axes, task: TaskView, cells: pd.DataFrame) -> None:
    """Names as many as fit without touching, the best first."""
    points = cells[["num_params", "mean"]].to_numpy(float)
    taken: list[Any] = []
    for i in np.argsort(-(task.direction or 1) * points[:, 1], kind="stable"):
        name = shortened(task.design.name(cells.index[i]), 28)
        x, y = (points[i] - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-12) * (4.4, 2.45)
        side = -1 if x > 3.3 else 1
        start, end = sorted((x, x + side * (text_width([name], 7) + 0.1)))
        if not any(abs(y - at) < 0.12 and start < right and left < end for left, right, at in taken):
            taken.append((start, end, y))
            place: dict[str, Any] = {
                "xytext": (8 * side, 0),
                "textcoords": "offset points",
                "ha": "left" if side > 0 else "right",
            }
            axes.annotate(name, tuple(points[i]), size=7, color=MUTED, va="center", bbox=_BACKING, **place)


def _log_axis(axes: Axes, side: str) -> None:
    axes.set(**{f"{side}scale": "log"})
    axis = getattr(axes, f"{side}axis")
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
