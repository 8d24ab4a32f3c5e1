"""The report's sections on a family's further tables, and on the betas of a logit bias."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from xorjax.core.formatting import counted, number, sentences, visible
from xorjax.report.data import ReportData
from xorjax.report.figures.diagnostics import bias_parameters_figure, reliability_figure, sensitivity_figure
from xorjax.report.picture import Picture, subject, wide_and_narrow
from xorjax.report.sheets import MAX_SHEET_ROWS, Column, Sheet, cell_labels, side_by_side
from xorjax.report.task_view import TaskView
from xorjax.stats.sensitivity import Response, responses

_MAX_PANELS = 12


class Chart(NamedTuple):
    """Curves that the page draws itself, one at a time as the reader chooses."""

    responses: list[dict[str, Any]]
    sheet: Sheet
    """The same numbers, for export."""


def _panels_of(
    task: TaskView, table_name: str, name: str, caption: str, draw: Callable[..., Figure]
) -> Iterator[Picture]:
    """Pictures one of the further tables, with a panel for each of the task's first cells."""
    table = task.data.table(table_name)
    rows = table.index.intersection(task.rows).unique()
    if len(rows):
        shown = table.loc[rows[:_MAX_PANELS]]
        titles = [task.cell_name(row) for row in rows[:_MAX_PANELS]]
        capped = f"Shown are {_MAX_PANELS} of {len(rows):,} cells; {table_name} has them all." * (
            len(rows) > _MAX_PANELS
        )
        numbers = side_by_side(cell_labels(task.data, list(shown.index)), shown)
        yield Picture(name, "", sentences(caption, capped), numbers=numbers, **wide_and_narrow(draw, titles, shown))


def reliability_pictures(task: TaskView) -> Iterator[Picture]:
    caption = sentences(
        subject(task, "Accuracy against the model's confidence in its answers"),
        "The seeds' answers are pooled. A calibrated model follows the diagonal.",
        "Bars are each bin's share of the answers.",
    )
    return _panels_of(task, "reliability.csv", "reliability", caption, reliability_figure)


def bias_pictures(task: TaskView) -> Iterator[Picture]:
    caption = f"{subject(task, 'The parameters of the logit bias after training')} Each mark is a head and a seed."
    return _panels_of(task, "bias_parameters.csv", "bias-parameters", caption, bias_parameters_figure)


def sensitivity_pictures(task: TaskView) -> Iterator[Picture]:
    found = [r for r in responses(task.design, task.data.runs, task.name) if r.metric == task.metric]
    if shown := found[:_MAX_PANELS]:
        caption = sentences(
            subject(task, f"The change in {task.metric} with beta"),
            _response_note(shown),
            f"Shown are {_MAX_PANELS} of {len(found):,} terms." if len(found) > _MAX_PANELS else "",
        )
        numbers = _response_frame(shown)
        yield Picture("sensitivity", "", caption, numbers=numbers, **wide_and_narrow(sensitivity_figure, shown))


def _response_note(found: Sequence[Response]) -> str:
    has_intervals = any(response.lows != response.highs for response in found)
    return sentences(
        "The baseline is the beta nearest to zero. Changes are paired by seed, and averaged over any other factors.",
        "The 95% intervals cover the seeds, and are not corrected for their number." if has_intervals else "",
    )


def _response_frame(found: Sequence[Response]) -> pd.DataFrame:
    """Gives a row for each point of the curves. Its ends are empty where it has no interval."""
    rows = [
        (r.task, r.term, r.metric, beta, change, *((low, high) if low < high else (math.nan, math.nan)))
        for r in found
        for beta, change, low, high in zip(r.betas, r.changes, r.lows, r.highs, strict=True)
    ]
    return pd.DataFrame(rows, columns=["task", "term", "metric", "beta", "change", "low", "high"])


def sensitivity_chart(tasks: Sequence[TaskView]) -> Chart | None:
    """Gives the curves of the page's own chart, each task's main metric first. JSON cannot hold one with a NaN."""
    found = [
        response
        for task in tasks
        for response in sorted(responses(task.design, task.data.runs, task.name), key=lambda r: r.metric != task.metric)
        if all(map(math.isfinite, (*response.changes, *response.lows, *response.highs)))
    ]
    if not found:
        return None
    numbers = _response_frame(found)
    shown = numbers[:MAX_SHEET_ROWS].dropna(axis=1, how="all")
    note = sentences(
        f"The change in each metric with beta, from {counted(tasks[0].data.seeds, 'seed')}.",
        _response_note(found),
        f"Capped at {len(shown):,} of {len(numbers):,} rows." if len(shown) < len(numbers) else "",
    )
    columns = [_column(str(title), values) for title, values in shown.items()]
    return Chart(list(map(dataclasses.asdict, found)), Sheet("sensitivity", columns, note, numbers=numbers))


def costs_sheet(data: ReportData) -> Sheet | None:
    costs = data.table("costs.csv")[:MAX_SHEET_ROWS]
    if costs.empty:
        return None
    labels = _cell_columns(data, costs)
    columns = [
        *labels,
        Column("MFLOP a step", [f"{flops / 1e6:,.1f}" for flops in costs["step_flops"]], True),
        Column("ms a step", [f"{seconds * 1e3:,.2f}" for seconds in costs["step_seconds"]], True),
    ]
    note = "One training step of one run on one device. Cells that share code share a time, which is noisy."
    return Sheet("costs", columns, note, len(labels), side_by_side(cell_labels(data, list(costs.index)), costs))


def other_sheets(data: ReportData) -> Iterator[Sheet]:
    """Shows as it is each further table that has no section of its own."""
    for name in data.summary.tables:
        if name not in ("reliability.csv", "bias_parameters.csv", "costs.csv"):
            table = data.table(name)[:MAX_SHEET_ROWS]
            columns = [_column(str(title), values) for title, values in table.items()]
            labels, numbers = _cell_columns(data, table), side_by_side(cell_labels(data, list(table.index)), table)
            yield Sheet(Path(name).stem, labels + columns, f"From {name}.", len(labels), numbers)


def _cell_columns(data: ReportData, table: pd.DataFrame) -> list[Column]:
    design = data.summary.design
    tasks = Column("task", [design.tasks[row] for row in table.index], False)
    cells = Column("cell", [design.name(row) or design.tasks[row] for row in table.index], False)
    return [tasks, cells] if len(design.rows) > 1 else [cells]


def _column(title: str, values: "pd.Series[Any]") -> Column:
    texts = [number(value) if isinstance(value, float) else visible(str(value)) for value in values]
    return Column(visible(title), texts, pd.api.types.is_numeric_dtype(values))
