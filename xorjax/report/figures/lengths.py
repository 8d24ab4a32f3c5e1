"""The figure of a score against the length of the test examples."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, ScalarFormatter
from scipy.special import stdtrit

from xorjax.core.formatting import DIVERGED_NOTE, sentences, span
from xorjax.metrics.names import SOLVED, SOLVED_STEP
from xorjax.report.figures.canvas import COLUMN, MUTED
from xorjax.report.figures.series import Line, line_groups, panels_figure, part_caption
from xorjax.report.picture import Picture, has_intervals, part_name, subject
from xorjax.report.task_view import TaskView
from xorjax.stats.paired import ALPHA, MIN_SEEDS

_MAX_CELLS = 24
_SHADE = {"color": MUTED, "alpha": 0.18, "linewidth": 0}


def length_pictures(task: TaskView) -> Iterator[Picture]:
    metric = (task.notes.metric if task.metric in (SOLVED, SOLVED_STEP) else task.metric).partition("_at_")[0]
    scores = _scores(task, metric)
    if scores.empty:
        return
    caption = subject(task, f"Mean {metric} against the length of the test examples,")
    caption += " Bands are 95% intervals over the seeds." if has_intervals(task) else ""
    caption += f" {DIVERGED_NOTE}" if task.cells["diverged_seeds"].any() else ""
    trained = task.notes.trained_lengths
    if len(set(trained)) > 1:
        caption += " The cells trained on different lengths: the shading is darker where those ranges overlap."
    elif trained:
        caption += f" The shading marks what was trained on: {span(*trained[0])}."
    if len(task.rows) > _MAX_CELLS:
        caption += f" Capped at the first {_MAX_CELLS} of {len(task.rows):,} cells."
    groups = line_groups(task, list(scores["row"].unique()))
    for number, lines in enumerate(groups, 1):
        own = scores[scores["row"].isin([line.row for line in lines])].drop(columns="row")
        draw = partial(_figure, task, metric, scores, lines)
        yield Picture(
            part_name("lengths", number), "", sentences(caption, part_caption(groups, number)), draw, numbers=own
        )


def _scores(task: TaskView, metric: str) -> pd.DataFrame:
    """A row for each cell and test length. A cell that trains at one length has its main test as a point too."""
    prefix = f"{metric}_at_"
    suffixes = (name.removeprefix(prefix) for name in task.data.runs.values if name.startswith(prefix))
    at_length = {int(suffix): prefix + suffix for suffix in suffixes if suffix.isdecimal()}
    shown = {name: task.data.shown(name) for name in (metric, *at_length.values())}
    trained, points = dict(zip(task.rows, task.notes.trained_lengths, strict=False)), []
    for row in task.rows[:_MAX_CELLS]:
        own = {length: name for length, name in at_length.items() if not np.isnan(shown[name][row]).all()}
        shortest, longest = trained.get(row, (0, -1))
        if own and shortest == longest:
            own.setdefault(longest, metric)
        for length, measured in sorted(own.items()):
            values = shown[measured][row]
            values = values[~np.isnan(values)]
            if not len(values):
                continue
            margin = _margin(values) if len(values) >= MIN_SEEDS and np.isfinite(values).all() else np.nan
            low, high = np.clip(values.mean() + np.array([-margin, margin]), *task.data.runs.value_range(measured))
            name = task.cell_name(row)
            is_trained = shortest <= length <= longest if trained else None
            points.append((row, name, length, is_trained, values.mean(), low, high))
    scores = pd.DataFrame(points, columns=["row", "cell", "length", "trained", "mean", "low", "high"])
    return scores.dropna(axis="columns", how="all")


def _margin(values: np.ndarray) -> float:
    """Half of Student's interval for the mean."""
    return float(stdtrit(len(values) - 1, 1 - ALPHA / 2) * values.std(ddof=1) / np.sqrt(len(values)))


def _figure(task: TaskView, metric: str, scores: pd.DataFrame, lines: Sequence[Line]) -> Figure:
    key = [Patch(label="trained lengths", **_SHADE)] if task.notes.trained_lengths else []  # type: ignore[arg-type]
    return panels_figure(lines, [metric], partial(_panel, task, scores), COLUMN, 1, key)


def _panel(task: TaskView, scores: pd.DataFrame, axes: Axes, metric: str, lines: Sequence[Line]) -> None:
    spans = sorted(set(task.notes.trained_lengths))
    lengths = [*scores["length"], *(end for ends in spans for end in ends)]
    is_log = max(lengths) > 25 * min(lengths) > 0
    for shortest, longest in spans:
        ends = (shortest / 1.06, longest * 1.06) if is_log else (shortest - 0.4, longest + 0.4)
        axes.axvspan(*ends, **_SHADE)  # type: ignore[arg-type]
    for line in lines:
        own = scores[scores["row"] == line.row]
        if "low" in own:
            axes.fill_between(own["length"], own["low"], own["high"], color=line.colour, alpha=0.13, linewidth=0)
        style = line.style | {"marker": line.style.get("marker", ".")}
        axes.plot(own["length"], own["mean"], **style)
    if is_log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(ScalarFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 4, 5, 10]))
    if task.data.runs.is_share(metric) and scores["mean"].max() <= 1:
        axes.set_ylim(-0.04, 1.04)
    axes.set_ylabel(metric)
    axes.set_xlabel("length", labelpad=1)
    axes.grid(axis="y")
