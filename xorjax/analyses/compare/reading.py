"""Turns a table of runs into the data of a report, and says how it was read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xorjax.analyses.compare.cells import Layout, arrange, design_of
from xorjax.analyses.compare.factors import follows, is_cost, is_name
from xorjax.analyses.compare.metrics import (
    is_result,
    last_steps,
    measure,
    metric_name,
    named_direction,
    other_metrics,
    read_steps,
)
from xorjax.analyses.compare.own_sweep import sweep_of, with_sweep
from xorjax.analyses.compare.states import run_states, said_diverged
from xorjax.analyses.compare.table import SEED, RunTable
from xorjax.core.errors import InputError
from xorjax.core.formatting import counted, listed, visible
from xorjax.metrics.names import SOLVED, SOLVED_STEP
from xorjax.report.data import ReportData, Summary, TaskNotes
from xorjax.stats.design import Design, Measurements
from xorjax.stats.verdicts import success_interval
from xorjax.study.spec import CASE


@dataclass(frozen=True)
class Question:
    """The flags that say what to compare."""

    metric: str
    better: int = 0
    """1 for higher, -1 for lower, and 0 to go by the metric's name."""
    factors: Sequence[str] = ()
    baseline: Sequence[str] = ()
    steps: int | None = None
    seed: str = SEED
    finished: Sequence[str] = ()
    diverged: Sequence[str] = ()
    """These two are states of runs, as the file calls them."""


def report_data(path: Path, table: RunTable, question: Question) -> ReportData:
    """Reads the runs. The summary's settings say what each column was taken for."""
    metric, name = table.named(question.metric), visible(path.name)
    factors = list(dict.fromkeys(map(table.named, question.factors)))
    if metric in (table.seed, *factors):
        raise InputError(f"--metric {metric}: the seed and the factors cannot be the metric")
    sweep = None if factors else sweep_of(path, table)
    directions = _directions(table, metric, question.better, sweep)

    results = [column for column in table.columns if is_result(table, column)]
    known = list(sweep.summary.design.factors) if sweep else factors
    states = run_states(table, {table.seed, metric, *known})
    diverged = said_diverged(table, states, question.finished, question.diverged)
    layout = arrange(table, known, {metric, *results, *directions, *states})
    design = design_of(layout, name, question.baseline, sweep.summary.design.baseline if sweep else None)
    runs = measure(table, layout, metric, other_metrics(table, layout, {metric, *states}), directions, diverged)

    added: dict[str, str] = {}
    if sweep:
        design, runs = with_sweep(design, runs, sweep)
        added["sweep"] = "its folder adds the baseline, the steps, the tuning and which cells are comparable"
    if SOLVED_STEP in runs.values and SOLVED_STEP not in runs.directions:
        if sweep and not question.steps:
            steps, origin = sweep.summary.last_steps, "in the sweep's steps"
        else:
            steps, origin = last_steps(table, layout, runs.values[SOLVED_STEP], question.steps)
        runs = dataclasses.replace(runs, last_steps=steps) if steps else _without_steps(table, runs, metric)
        if steps and np.isinf(runs.values[SOLVED_STEP]).any():
            added["censored"] = f"a run without a {SOLVED_STEP} did not reach the threshold {origin}"
    elif question.steps:
        for column in (column for column in table.columns if metric_name(column) == SOLVED_STEP):
            read_steps(table, column)  # why it was left out would be the better message
        raise InputError(
            f"--steps says how long the runs were trained, but {name} has no column {SOLVED_STEP} of steps"
        )

    goal = f"the column {SOLVED} says so" if SOLVED in runs.values else ""
    cautions = [] if sweep else _untested_settings(layout)
    summary = Summary(
        name="Comparison",
        description=f"The runs of {name}.",
        design=design,
        cells=_cells(runs),
        tuned=sweep.summary.tuned if sweep else {},
        tuning=sweep.summary.tuning if sweep else [],
        tasks={task: TaskNotes(metric_name(metric), goal, [], [], None, cautions) for task in design.rows},
        settings=[*_readings(table, layout, design, runs, metric, list(states)), *added.items()],
        tables={},
        has_units=True,
        directions=runs.directions,
        last_steps=list(runs.last_steps),
        warnings=list(map(visible, table.source.notes)),
    )
    return ReportData(summary, runs)


def _without_steps(table: RunTable, runs: Measurements, metric: str) -> Measurements:
    """Leaves out a `solved_step` of which some runs have none, when it is unknown how long they were trained."""
    problem = f"some runs have no {SOLVED_STEP}, and nothing says how long they were trained. Add --steps N"
    if metric_name(metric) == SOLVED_STEP:
        raise InputError(f"{table.source.name}: {problem}")
    if np.isfinite(runs.values[SOLVED_STEP]).any():
        table.source.notes.append(f"{table.source.name}: {problem}; until then the column is left out")
    return dataclasses.replace(runs, values={name: own for name, own in runs.values.items() if name != SOLVED_STEP})


def _untested_settings(layout: Layout) -> list[str]:
    """Names what changes from cell to cell and is no factor, so that no effect is taken for the factor's alone."""
    tasks = [layout.task] if layout.task else []
    varied = [name for name in layout.labels.columns if not follows(layout.labels, name, tasks)]
    names = [name for name in varied if name not in layout.factors and not (is_name(name) or is_cost(name))]
    if not names or CASE in layout.factors:
        return []
    return [f"Changing with the factors, and so part of their effects: {listed(names, 8).replace(';', ',')}."]


def _directions(table: RunTable, metric: str, better: int, sweep: ReportData | None) -> dict[str, int]:
    """The directions that the columns' names do not give. The metric must have one, from somewhere."""
    directions = dict(sweep.runs.directions) if sweep else {}
    known = directions.get(metric, named_direction(table, metric))
    if better and better != known:
        directions[metric] = better
    if not (better or known):
        table.numbers(metric)  # that it is no column of numbers would be the better message
        raise InputError(
            f"the direction of {metric!r} is unknown: its name and values do not say which way is better. "
            "Add --better higher or --better lower"
        )
    return directions


def _readings(
    table: RunTable, layout: Layout, design: Design, runs: Measurements, metric: str, states: Sequence[str]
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
    used = (layout.seed, metric, *states, *others, *layout.labels)
    cells, seeds = layout.runs.shape
    diverged = int(runs.diverged.sum())
    readings = {
        "runs": f"{counted(cells, 'cell')} x {counted(seeds, 'seed')}, paired by seed",
        "metric": with_direction(metric),
        "tasks": with_levels(layout.task, design.tasks) if layout.task else "",
        "factors": ", ".join(with_levels(factor, labels) for factor, labels in design.factors.items()),
        "baseline": ", ".join(f"{factor} = {level}" for factor, level in design.baseline.items()),
        "other metrics": ", ".join(map(with_direction, others)),
        "fixed in each cell": ", ".join(shared),
        "unused": ", ".join(column for column in table.columns if column not in used),
        "diverged": f"by {' and '.join([*states, metric])}, {counted(diverged, 'run')}" if diverged else "",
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
