"""The report's section on how soon the runs solved: a figure and a table."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from xorjax.core.formatting import counted, sentences
from xorjax.core.metrics import SOLVED_STEP
from xorjax.report.figures.series import line_groups, part_caption
from xorjax.report.figures.solving import Staircase, solving_figure
from xorjax.report.picture import Picture, part_name, subject
from xorjax.report.sheets import MAX_SHEET_ROWS, Column, Sheet, cell_labels, side_by_side
from xorjax.report.solving_findings import NOT_REACHED, solving_cells, step_text
from xorjax.report.task_view import TaskView
from xorjax.stats.censored import share_solved

_MAX_LINES = 20


def solving_pictures(task: TaskView) -> Iterator[Picture]:
    cells = solving_cells(task)
    if cells.empty:
        return
    shown = {*cells["mean"].nsmallest(_MAX_LINES).index, task.shared_baseline}
    staircases = {row: _staircase(task, row) for row in cells.index if row in shown}
    caption = [
        subject(task, f"The share of runs that had solved by each step ({SOLVED_STEP})"),
        "A line is a cell's Kaplan-Meier curve. It ends below 100% if some of its runs never solved.",
    ]
    if not task.has_one_unit(SOLVED_STEP):
        caption.append("These cells differ in what counts as solved, or in the steps at which that was checked.")
    if len(staircases) < len(cells):
        caption.append(f"Shown are {len(staircases)} of {len(cells):,} cells, the soonest.")
    groups = line_groups(task, list(staircases))
    for number, lines in enumerate(groups, 1):
        numbers = pd.concat(_numbers(task, line.row, staircases[line.row]) for line in lines)
        text, draw = sentences(*caption, part_caption(groups, number)), partial(solving_figure, staircases, lines)
        yield Picture(part_name("solving", number), "", text, draw, numbers=numbers)


def _staircase(task: TaskView, row: int) -> Staircase:
    runs = task.data.runs
    steps, shares = share_solved(runs.values[SOLVED_STEP][row])
    corners = {0.0: 0.0} | dict(zip(steps.tolist(), shares.tolist(), strict=True))
    corners[runs.last_steps[row]] = max(corners.values())
    return Staircase(list(corners), list(corners.values()))


def _numbers(task: TaskView, row: int, staircase: Staircase) -> pd.DataFrame:
    name = task.cell_name(row)
    return pd.DataFrame({"cell": name, "step": staircase.steps, "share_solved": staircase.shares})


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
        "A sweep judges that on validation data, and its verdicts on test data after the last step.",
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
