"""The report's sections on calibration, cost and a logit bias."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from xorjax.analysis.sensitivity import responses
from xorjax.report.evidence import Evidence
from xorjax.report.figures.diagnostics import bias_parameters_figure, reliability_figure, sensitivity_figure
from xorjax.report.picture import Picture
from xorjax.report.sheets import MAX_SHEET_ROWS, Column, Sheet
from xorjax.report.task_view import TaskView

_MAX_PANELS = 12


def _of_task(task: TaskView, name: str) -> tuple[pd.DataFrame, str]:
    """The task's first cells in one of the evidence's tables, and what the caption must say of the others."""
    table = task.evidence.table(name)
    rows = table.index.intersection(task.rows).unique()
    capped = f" Shown are {_MAX_PANELS} of {len(rows):,} cells; {name} has them all." if len(rows) > _MAX_PANELS else ""
    return table[table.index.isin(rows[:_MAX_PANELS])], capped


def reliability_pictures(task: TaskView) -> Iterator[Picture]:
    bins, capped = _of_task(task, "reliability.csv")
    if len(bins):
        caption = (
            "How often an answer is right against the model's confidence in it, over all seeds. A calibrated model "
            "follows the diagonal. Bars are each bin's share of the answers."
        )
        yield Picture("reliability", "", caption + capped, partial(reliability_figure, task, bins))


def bias_pictures(task: TaskView) -> Iterator[Picture]:
    values, capped = _of_task(task, "bias_parameters.csv")
    if len(values):
        caption = "The logit bias's parameters after training, by layer: a mark for each head and seed."
        yield Picture("bias-parameters", "", caption + capped, partial(bias_parameters_figure, task, values))


def sensitivity_pictures(task: TaskView) -> Iterator[Picture]:
    found = [r for r in responses(task.design, task.evidence.runs, task.name) if r.metric == task.metric]
    if found:
        caption = (
            "The change from the beta nearest to zero, paired by seed and averaged over any other factors, with "
            "95% intervals that are not corrected for their number."
        )
        yield Picture("sensitivity", "", caption, partial(sensitivity_figure, found[:_MAX_PANELS]))


def sensitivity_data(tasks: Sequence[TaskView]) -> list[dict[str, Any]]:
    """For the page's own chart, each task's main metric first. JSON has no NaN, so a curve with one is left out."""
    found = (
        response
        for task in tasks
        for response in sorted(
            responses(task.design, task.evidence.runs, task.name), key=lambda r: r.metric != task.metric
        )
    )
    return [dataclasses.asdict(r) for r in found if all(map(math.isfinite, (*r.changes, *r.lows, *r.highs)))]


def costs_sheet(evidence: Evidence) -> Sheet | None:
    costs, design = evidence.table("costs.csv")[:MAX_SHEET_ROWS], evidence.summary.design
    if costs.empty:
        return None
    columns = [Column("task", [design.tasks[row] for row in costs.index], False)] * (len(design.rows) > 1) + [
        Column("cell", [design.name(row) or design.tasks[row] for row in costs.index], False),
        Column("MFLOP a step", [f"{flops / 1e6:,.1f}" for flops in costs["step_flops"]], True),
        Column("ms a step", [f"{seconds * 1e3:,.2f}" for seconds in costs["step_seconds"]], True),
    ]
    return Sheet("costs", columns, "One training step of one run on one device. Times are as noisy as the machine.")
