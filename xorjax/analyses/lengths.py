"""How a score changes with the length of the test examples."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from xorjax.core.formatting import DIVERGED_NOTE, sentences, span
from xorjax.metrics import SOLVED, SOLVED_STEP
from xorjax.report.canvas import MUTED, Canvas, count_axis
from xorjax.report.contents import Analysis
from xorjax.report.document import Plot, Section
from xorjax.report.lines import BAND, Line, line_plots
from xorjax.report.task_view import TaskView, for_each_task, subject
from xorjax.stats.paired import MIN_SEEDS, mean_interval

_MAX_CELLS = 24


def length_plots(task: TaskView) -> Iterator[Plot]:
    metric = (task.notes.metric if task.metric in (SOLVED, SOLVED_STEP) else task.metric).partition("_at_")[0]
    scores, trained = _scores(task, metric), set(task.notes.trained_lengths)
    if scores.empty:
        return
    caption = sentences(
        subject(task, f"Mean {metric} against the length of the test examples,"),
        "Bands are 95% intervals over the seeds." if task.data.seeds >= MIN_SEEDS else "",
        DIVERGED_NOTE if task.cells["diverged_seeds"].any() else "",
        f"The shading marks what was trained on: {span(*min(trained))}." if len(trained) == 1 else "",
        "The cells trained on different lengths: the shading is darker where those ranges overlap."
        if len(trained) > 1
        else "",
        f"Capped at the first {_MAX_CELLS} of {len(task.rows):,} cells." if len(task.rows) > _MAX_CELLS else "",
    )
    yield from line_plots(task, "lengths", caption, scores, partial(_draw, task, metric, scores))


def _scores(task: TaskView, metric: str) -> pd.DataFrame:
    """Gives a row for each cell and test length. A cell that trains at one length has its main test as a point too."""
    runs, prefix = task.data.runs, f"{metric}_at_"
    suffixes = (name.removeprefix(prefix) for name in runs.values if name.startswith(prefix))
    at_length = {int(suffix): prefix + suffix for suffix in suffixes if suffix.isdecimal()}
    shown = {name: task.data.shown(name) for name in (metric, *at_length.values())}
    trained, points = dict(zip(task.rows, task.notes.trained_lengths, strict=False)), []
    for row in task.rows[:_MAX_CELLS]:
        tests = {length: name for length, name in at_length.items() if not np.isnan(shown[name][row]).all()}
        shortest, longest = trained.get(row, (0, -1))
        if tests and shortest == longest:
            tests.setdefault(longest, metric)
        for length, name in sorted(tests.items()):
            if len(values := shown[name][row][~np.isnan(shown[name][row])]):
                low, high = np.clip(mean_interval(values), *runs.value_range(name))
                is_trained = shortest <= length <= longest if trained else None
                points.append((row, length, is_trained, values.mean(), low, high))
    scores = pd.DataFrame(points, columns=["row", "length", "trained", "mean", "low", "high"]).set_index("row")
    return scores.dropna(axis="columns", how="all")


def _draw(task: TaskView, metric: str, scores: pd.DataFrame, canvas: Canvas, lines: Sequence[Line]) -> None:
    (axes,) = canvas.panels([""], "length", metric)
    spans = sorted(set(task.notes.trained_lengths))
    lengths = [*scores["length"], *(end for ends in spans for end in ends)]
    is_log = max(lengths) > 25 * min(lengths) > 0
    for shortest, longest in spans:
        left, right = (shortest / 1.06, longest * 1.06) if is_log else (shortest - 0.4, longest + 0.4)
        axes.axvspan(left, right, color=MUTED, alpha=0.18, linewidth=0)
        canvas.legend["trained lengths"] = {"color": MUTED, "alpha": 0.18, "linewidth": 5}
    for _, points, style in lines:
        if "low" in points:
            axes.fill_between(points["length"], points["low"], points["high"], color=style["color"], **BAND)
        axes.plot(points["length"], points["mean"], **(style | {"marker": style.get("marker", ".")}))
    axes.locator_params("x", nbins=7, steps=[1, 2, 4, 5, 10])
    count_axis(axes, is_log)
    if task.data.runs.is_share(metric) and scores["mean"].max() <= 1:
        axes.set_ylim(-0.04, 1.04)
    axes.grid(axis="y")


LENGTHS = Analysis(sections=lambda data, tasks: [Section("Score against length", for_each_task(tasks, length_plots))])
