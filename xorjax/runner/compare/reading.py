"""Turns a table of runs into the data of a report, and says how it was read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, listed, visible
from xorjax.core.metrics import SOLVED, SOLVED_STEP
from xorjax.report.data import ReportData, Summary, TaskNotes
from xorjax.runner.compare.cells import Layout, arrange, design_of
from xorjax.runner.compare.metrics import (
    is_result,
    last_steps,
    measure,
    metric_name,
    named_direction,
    other_metrics,
    read_steps,
    status_column,
)
from xorjax.runner.compare.own_sweep import sweep_of, with_sweep
from xorjax.runner.compare.table import SEED, RunTable
from xorjax.stats.design import Design, Measurements
from xorjax.stats.verdicts import success_interval


@dataclass(frozen=True)
class Question:
    """The flags that say what to compare."""

    metric: str
    better: int = 0
    """1 for higher, -1 for lower, and 0 to go by the metric's name."""
    factors: Sequence[str] = ()
    baseline: Sequence[str] = ()
    steps: int | None = None


def report_data(path: Path, table: RunTable, question: Question) -> ReportData:
    """Reads the runs. The summary's settings say what each column was taken for."""
    metric, name = table.named(question.metric), visible(path.name)
    factors = list(dict.fromkeys(map(table.named, question.factors)))
    if metric in (table.named(SEED), *factors):
        raise InputError(f"--metric {metric}: the seed and the factors cannot be the metric")
    sweep = None if factors else sweep_of(path, table)
    directions = _directions(table, metric, question.better, sweep)

    results = [column for column in table.columns if is_result(table, column)]
    known = list(sweep.summary.design.factors) if sweep else factors
    layout = arrange(table, known, {metric, *results, *directions, *filter(None, [status_column(table)])})
    design = design_of(layout, name, question.baseline, sweep.summary.design.baseline if sweep else None)
    runs = measure(table, layout, metric, other_metrics(table, layout, metric), directions)
    readings = _readings(table, layout, design, runs, metric)

    if sweep:
        design, runs = with_sweep(design, runs, sweep)
        readings.append(("sweep", "its folder adds the baseline, the steps, the tuning and which cells are comparable"))
    if SOLVED_STEP in runs.values and SOLVED_STEP not in runs.directions:
        steps, origin = last_steps(table, layout, runs.values[SOLVED_STEP], question.steps)
        if sweep and not question.steps:
            steps, origin = sweep.summary.last_steps, "in the sweep's steps"
        runs = dataclasses.replace(runs, last_steps=steps)
        if np.isinf(runs.values[SOLVED_STEP]).any():
            readings.append(("censored", f"a run without a {SOLVED_STEP} never solved {origin}"))
    elif question.steps:
        for column in (column for column in table.columns if metric_name(column) == SOLVED_STEP):
            read_steps(table, column)  # why it was left out would be the better message
        raise InputError(f"--steps says how long runs had to solve, but {name} has no column {SOLVED_STEP} of steps")

    goal = f"the column {SOLVED} says so" if SOLVED in runs.values else ""
    summary = Summary(
        name="Comparison",
        description=f"The runs of {name}.",
        design=design,
        cells=_cells(runs),
        tuned=sweep.summary.tuned if sweep else {},
        tuning=sweep.summary.tuning if sweep else [],
        tasks={task: TaskNotes(metric_name(metric), goal, [], [], None) for task in design.rows},
        settings=readings,
        tables={},
        has_units=True,
        directions=runs.directions,
        last_steps=list(runs.last_steps),
        warnings=list(map(visible, table.source.notes)),
    )
    return ReportData(summary, runs)


def _directions(table: RunTable, metric: str, better: int, sweep: ReportData | None) -> dict[str, int]:
    """The directions that the columns' names do not give. The metric must have one, from somewhere."""
    directions = dict(sweep.runs.directions) if sweep else {}
    if better and better != directions.get(metric, named_direction(metric)):
        directions[metric] = better
    if not directions.get(metric, named_direction(metric)):
        table.numbers(metric)  # that it is no column of numbers would be the better message
        raise InputError(
            f"the direction of {metric!r} is unknown: its name does not say whether higher or lower is better. "
            "Add --better higher or --better lower"
        )
    return directions


def _readings(
    table: RunTable, layout: Layout, design: Design, runs: Measurements, metric: str
) -> list[tuple[str, str]]:
    """Says what each column was taken for."""

    def with_levels(column: str, labels: Sequence[str]) -> str:
        return f"{column} ({listed(list(dict.fromkeys(labels)), 6).replace(';', ',')})"

    def with_direction(column: str) -> str:
        better = {1: ["higher is better"], -1: ["lower is better"], 0: []}[runs.direction(metric_name(column))]
        remarks = better + ["50% is read as 0.5"] * table.is_percent(column)
        return f"{column} ({', '.join(remarks)})" if remarks else column

    others = [column for column in table.columns if column != metric and metric_name(column) in runs.values]
    shared = [column for column in layout.labels.columns if column not in (layout.task, *layout.factors)]
    status = status_column(table)
    used = (layout.seed, metric, status, *others, *layout.labels)
    cells, seeds = layout.runs.shape
    readings = {
        "runs": f"{counted(cells, 'cell')} x {counted(seeds, 'seed')}, paired by seed",
        "metric": with_direction(metric),
        "tasks": with_levels(layout.task, design.tasks) if layout.task else "",
        "factors": ", ".join(with_levels(factor, labels) for factor, labels in design.factors.items()),
        "baseline": ", ".join(f"{factor} = {level}" for factor, level in design.baseline.items()),
        "other metrics": ", ".join(map(with_direction, others)),
        "fixed in each cell": ", ".join(shared),
        "unused": ", ".join(column for column in table.columns if column not in used),
        "diverged": (f"as {status} says" if status else f"where {metric} is nan or inf") * bool(runs.diverged.any()),
    }
    return [(title, text) for title, text in readings.items() if text]


def _cells(runs: Measurements) -> dict[str, list[Any]]:
    """The columns of a sweep's `cells.csv` that the report reads. Of runs made elsewhere, most are unknown."""
    seeds, cells = runs.diverged.shape[1], []
    unknown = ("num_params", "solved_seeds", "success_low", "success_high", "verdict", "reason", "witness", "saved_as")
    for row, diverged in enumerate(runs.diverged):
        cell = dict.fromkeys(unknown) | {"seeds": seeds, "diverged_seeds": int(diverged.sum())}
        cell |= {"on_front": False, "best": False}
        if SOLVED in runs.values and not runs.lacks(SOLVED, [row]).item():
            cell |= _verdict(int(np.nansum(runs.values[SOLVED][row])), seeds)
        cells.append(cell)
    return {name: [cell[name] for cell in cells] for name in cells[0]}


def _verdict(solved: int, seeds: int) -> dict[str, Any]:
    low, high = success_interval(solved, seeds)
    return {
        "solved_seeds": solved,
        "success_low": low,
        "success_high": high,
        "verdict": "solved" if solved else "not_found",
        "reason": f"{solved:,} of {counted(seeds, 'seed')} solved it",
    }
