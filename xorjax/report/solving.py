"""The report's section on how soon the runs reached the threshold: a figure and a table."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from xorjax.core.formatting import counted, sentences
from xorjax.metrics.names import SOLVED_STEP
from xorjax.report.figures.series import line_groups, part_caption
from xorjax.report.figures.solving import Staircase, solving_figure
from xorjax.report.picture import Picture, part_name, subject
from xorjax.report.sheets import MAX_SHEET_ROWS, Column, Sheet, cell_labels, side_by_side
from xorjax.report.solving_findings import NOT_REACHED, solving_cells, step_text, threshold_text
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
        subject(task, f"The share of runs that had reached {threshold_text(task)} by each step ({SOLVED_STEP})"),
        "A line is a cell's Kaplan-Meier curve. It ends below 100% if some of its runs never did.",
    ]
    if not task.has_one_unit(SOLVED_STEP):
        caption.append("These cells differ in their threshold, or in the steps at which it was checked.")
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
    """Tabulates the cells of the tasks in which some run reached the threshold."""
    parts = [own for own in map(solving_cells, tasks) if len(own)]
    if not parts:
        return None
    every_cell, data = pd.concat(parts), tasks[0].data
    cells, design = every_cell[:MAX_SHEET_ROWS], data.summary.design
    intervals = list(map(_interval_text, cells["low"], cells["high"]))
    means = [
        f"about {step_text(mean)}{' or more' * bool(unsolved)}"
        for mean, unsolved in zip(cells["mean"], cells["unsolved"], strict=True)
    ]
    names = [
        Column("task", [design.tasks[row] if len(design.rows) > 1 else "" for row in cells.index], False),
        Column("cell", [design.name(row) for row in cells.index], False),
    ]
    figures = [
        Column(NOT_REACHED, [f"{count}/{data.seeds}" for count in cells["unsolved"]], True),
        Column("median", list(map(_by_step, cells["median"])), True),
        Column("95% interval", intervals, True),
        Column("mean step", means, True),
        Column("last step", list(map(step_text, cells["last_step"])), True),
    ]
    note = sentences(
        f"How soon each cell's runs reached {threshold_text(tasks[0])} ({SOLVED_STEP}),",
        f"from {counted(data.seeds, 'seed')}.",
        "Each step is that of a check, and a run may have reached the threshold at any time since the check before.",
        "Solving is judged apart, after the last step." if data.is_sweep else "",
        f"The median is Kaplan-Meier's, and is {NOT_REACHED} if under half of the seeds got there.",
        "Its 95% interval covers the seeds." if any(intervals) else "",
        "The mean counts a run that never did as the last step.",
        f"Capped at {len(cells):,} of {len(every_cell):,} rows." if len(cells) < len(every_cell) else "",
    )
    labels, columns = ([column for column in own if any(column.texts)] for own in (names, figures))
    numbers = side_by_side(cell_labels(data, list(cells.index)), cells.replace(np.inf, np.nan))
    return Sheet("solving", labels + columns, note, len(labels), numbers)


def _by_step(step: float) -> str:
    return f"by step {step_text(step)}" if np.isfinite(step) else NOT_REACHED


def _interval_text(low: float, high: float) -> str:
    if not np.isfinite(low):
        return ""
    if low == high:
        return _by_step(low)
    return f"{_by_step(low)} to {_by_step(high)}" if np.isfinite(high) else f"{_by_step(low)} or later"
