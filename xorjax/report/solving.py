"""The report's section on how soon the runs solved: a figure and a table."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from xorjax.core.formatting import counted
from xorjax.core.metrics import SOLVED_STEP
from xorjax.report.figures.solving import Staircase, solving_figure
from xorjax.report.picture import Picture, sentences, subject
from xorjax.report.sheets import MAX_SHEET_ROWS, Column, Sheet, cell_labels, side_by_side
from xorjax.report.solving_findings import NOT_REACHED, solving_cells, step_text
from xorjax.report.task_view import TaskView
from xorjax.stats.censored import share_solved

_MAX_LINES = 18


def solving_pictures(task: TaskView) -> Iterator[Picture]:
    cells = solving_cells(task)
    if cells.empty:
        return
    baselines = {base for _, base in task.design.pairs(task.name)}
    baseline = baselines.pop() if len(baselines) == 1 else None
    soonest = cells["mean"].nsmallest(_MAX_LINES).index
    lines = [_staircase(task, row, row == baseline) for row in cells.index if row in soonest or row == baseline]
    caption = [
        subject(task, f"The share of runs that had solved by each step ({SOLVED_STEP})"),
        "A line is a cell's Kaplan-Meier curve. It ends below 100% if some of its runs never solved.",
        *(f"The dashed line is the baseline, {line.name}." for line in lines if line.is_baseline),
    ]
    if not task.has_one_unit(SOLVED_STEP):
        caption.append("These cells differ in what counts as solved, or in the steps at which that was checked.")
    if len(lines) < len(cells):
        caption.append(f"Shown are {len(lines)} of {len(cells):,} cells, the soonest.")
    points = (pd.DataFrame({"cell": line.name, "step": line.steps, "share_solved": line.shares}) for line in lines)
    yield Picture("solving", "", " ".join(caption), partial(solving_figure, lines), numbers=pd.concat(points))


def _staircase(task: TaskView, row: int, is_baseline: bool) -> Staircase:
    runs = task.data.runs
    steps, shares = share_solved(runs.values[SOLVED_STEP][row])
    corners = {0.0: 0.0} | dict(zip(steps.tolist(), shares.tolist(), strict=True))
    corners[runs.last_steps[row]] = max(corners.values())
    return Staircase(task.design.name(row) or task.name, list(corners), list(corners.values()), is_baseline)


def solving_sheet(tasks: Sequence[TaskView]) -> Sheet | None:
    """Tabulates the cells of the tasks in which some run solved."""
    parts = [own for own in map(solving_cells, tasks) if len(own)]
    if not parts:
        return None
    every_cell, data = pd.concat(parts), tasks[0].data
    cells, design = every_cell[:MAX_SHEET_ROWS], data.summary.design
    intervals = list(map(_interval_text, cells["low"], cells["high"]))
    means = [
        step_text(mean) + "+" * bool(unsolved) for mean, unsolved in zip(cells["mean"], cells["unsolved"], strict=True)
    ]
    names = [
        Column("task", [design.tasks[row] if len(design.rows) > 1 else "" for row in cells.index], False),
        Column("cell", [design.name(row) for row in cells.index], False),
    ]
    figures = [
        Column("never solved", [f"{count}/{data.seeds}" for count in cells["unsolved"]], True),
        Column("median step", list(map(step_text, cells["median"])), True),
        Column("95% interval", intervals, True),
        Column("mean step", means, True),
        Column("last step", list(map(step_text, cells["last_step"])), True),
    ]
    note = sentences(
        f"The step at which each cell's runs first solved ({SOLVED_STEP}), from {counted(data.seeds, 'seed')}.",
        f"The median is Kaplan-Meier's, and is {NOT_REACHED} if under half of the seeds solved.",
        "Its 95% interval is exact, and covers the seeds." if any(intervals) else "",
        "The mean counts a run that never solved as the last step, so with a + it is a lower bound.",
        f"Capped at {len(cells):,} of {len(every_cell):,} rows." if len(cells) < len(every_cell) else "",
    )
    labels, columns = ([column for column in own if any(column.texts)] for own in (names, figures))
    numbers = side_by_side(cell_labels(data, list(cells.index)), cells.replace(np.inf, np.nan))
    return Sheet("solving", labels + columns, note, len(labels), numbers)


def _interval_text(low: float, high: float) -> str:
    if not np.isfinite(low):
        return ""
    return f"{step_text(low)} to {step_text(high)}" if np.isfinite(high) else f"{step_text(low)} or later"
