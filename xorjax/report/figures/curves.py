"""The figure of the learning curves."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from xorjax.core.formatting import sentences
from xorjax.report.data import MAX_CURVE_POINTS
from xorjax.report.figures.canvas import COLUMN, TEXT_WIDTH, shortened
from xorjax.report.figures.series import Line, line_groups, panels_figure, part_caption
from xorjax.report.picture import Picture, part_name, subject
from xorjax.report.task_view import TaskView

# Float32 cannot tell a smaller cross-entropy from 0, which a logarithmic axis has no place for.
_LEAST_LOSS = 1e-7
_MAX_PANELS = 9
_TITLES = {"loss": "training loss"}


def curves_pictures(task: TaskView) -> Iterator[Picture]:
    """Pictures the curves, in as many parts as it takes to give each cell a colour."""
    if not task.notes.curves:
        return
    names, groups = _panel_names(task), line_groups(task, [curve.row for curve in task.notes.curves])
    for number, lines in enumerate(groups, 1):
        draw = partial(panels_figure, lines, names, partial(_panel, task))
        narrow = partial(draw, COLUMN, 2 if names[3:] else 1)
        wide = partial(draw, TEXT_WIDTH, 3) if names[1:] else narrow
        caption = sentences(_caption(task, names), part_caption(groups, number))
        yield Picture(part_name("curves", number), "", caption, wide, numbers=_numbers(task, lines), draw_narrow=narrow)


def _caption(task: TaskView, names: Sequence[str]) -> str:
    curves = task.notes.curves
    parts = [subject(task, f"Learning curves ({', '.join(_TITLES.get(name, name) for name in names)})")]
    if task.data.seeds > 1:
        parts.append("Lines are medians over the seeds, and bands run from the 10th to the 90th percentile.")
    if any((_values(task, name) < _LEAST_LOSS).any() for name in names if _is_a_loss(task, name)):
        parts.append(f"A loss below {_LEAST_LOSS:g}, such as 0, is drawn at {_LEAST_LOSS:g}.")
    if not task.has_one_unit("validation_nll"):
        parts.append("The figures are per token, and these cells' tokens or data differ: compare shapes, not heights.")
    if any(curve.is_thinned for curve in curves):
        parts.append(f"Only {MAX_CURVE_POINTS} points of each curve are drawn; curves.csv has them all.")
    if len(curves) < len(task.rows):
        parts.append(f"Capped at {len(curves)} of {len(task.rows):,} cells, the saved models first.")
    return sentences(*parts)


def _panel_names(task: TaskView) -> list[str]:
    """Chooses the curves to draw, those on the training data first. Exact match shows where it is the metric."""
    measured = list(dict.fromkeys(name for curve in task.notes.curves for name in curve.bands))
    own = f"validation_{task.metric.partition('_at_')[0]}"
    first = ["loss", "train_accuracy", "train_r2", "weight_norm", "validation_nll", "validation_accuracy", own]
    others = [name for name in measured if name != "validation_exact_match"]
    return [name for name in dict.fromkeys(first + others) if name in measured][:_MAX_PANELS]


def _numbers(task: TaskView, lines: Sequence[Line]) -> pd.DataFrame:
    rows = {line.row for line in lines}
    frames = [
        pd.DataFrame({"cell": task.cell_name(curve.row), "curve": name, "step": curve.steps}).assign(
            percentile_10=low, median=middle, percentile_90=high
        )
        for curve in task.notes.curves
        if curve.row in rows
        for name, (low, middle, high) in curve.bands.items()
    ]
    return pd.concat(frames).replace([np.inf, -np.inf], np.nan)


def _panel(task: TaskView, axes: Axes, name: str, lines: Sequence[Line]) -> None:
    curves = {curve.row: curve for curve in task.notes.curves if name in curve.bands}
    is_log = any(curve.is_log for curve in task.notes.curves)
    least = _LEAST_LOSS if _is_a_loss(task, name) else -np.inf
    for number, line in enumerate(line for line in lines if line.row in curves):
        # Step 0 has no place on a logarithmic axis.
        steps, bands = curves[line.row].steps[is_log:], np.array(curves[line.row].bands[name], float)[:, is_log:]
        low, middle, high = np.where(np.isfinite(bands), np.maximum(bands, least), np.nan)
        axes.fill_between(steps, low, high, color=line.colour, alpha=0.13, linewidth=0)
        gap = max(1, len(steps) // 5)
        axes.plot(steps, middle, markevery=(number * gap // len(lines), gap), **line.style)
    _scale(axes, task, name)
    if is_log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_locator(
        LogLocator(numticks=5) if is_log else MaxNLocator(4, integer=True, steps=[1, 2, 5, 10])
    )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_title(shortened(_TITLES.get(name, name), 24))
    axes.set_xlabel("step", labelpad=1)


def _values(task: TaskView, name: str) -> Any:
    """All that a panel shows in any group of cells, so that every group gets the same axis."""
    values = np.concatenate([np.ravel(curve.bands[name]) for curve in task.notes.curves if name in curve.bands])
    return values[np.isfinite(values)]


def _is_a_loss(task: TaskView, name: str) -> bool:
    """Whether it gets a logarithmic axis. An error in the user's units may be of any size, and so has no floor."""
    return name in ("loss", "validation_nll") and (_values(task, name) > -_LEAST_LOSS).all()


def _scale(axes: Axes, task: TaskView, name: str) -> None:
    """Sets the y axis: logarithmic for a loss, and from 0 to 1 for a share."""
    values = _values(task, name)
    low, high = (values.min(), values.max()) if len(values) else (0.5, 1)
    if _is_a_loss(task, name):
        low, high = max(low, _LEAST_LOSS), max(high, _LEAST_LOSS)
        axes.set(yscale="log", ylim=(low / 1.2 / (high / low) ** 0.03, high * 1.2))
        subs = range(1, 10) if high < 3 * low else (1, 2, 5) if high < 100 * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=6))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        return
    if task.data.runs.is_share(name) and high <= 1:
        low, high = 0, 1
    margin = 0.04 * (high - low) or 0.5
    axes.set_ylim(low - margin, high + margin)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
