"""Turns a finished study into the data of its report."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xorjax.core.formatting import counted, listed, number, visible
from xorjax.metrics.names import SOLVED, SOLVED_STEP, direction, is_share
from xorjax.report import question
from xorjax.report.data import (
    MAX_CURVE_POINTS,
    MAX_DRAWN_TASKS,
    MAX_TASKS,
    Curves,
    Mistakes,
    ReportData,
    Summary,
    TaskNotes,
)
from xorjax.report.mistakes import find_mistakes, mistake_sentences
from xorjax.report.outcome import Outcome
from xorjax.report.overview import overview_sentences
from xorjax.stats.design import ABSENT, Design, Measurements, numbered
from xorjax.stats.minimality import Minimality
from xorjax.stats.tuning import Tuned
from xorjax.stats.verdicts import JudgedCell, TrainedCell
from xorjax.study import describing
from xorjax.study.sequences import metric_name, solved_steps
from xorjax.study.spec import TASK, CellSpec, Variant
from xorjax.study.study import Study

_ALL_CURVES = 20
_SELECTED_CURVES = 6
_GOALS = 3


def gather(
    outcome: Outcome,
    cells: pd.DataFrame,
    provenance: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    warnings: Sequence[str],
) -> ReportData:
    """Collects all that the report needs. `cells` is the frame of `cells.csv`, and `tables` are the family's own."""
    study, rows, choices = outcome.study, outcome.rows, outcome.choices

    def column(name: str) -> list[str]:
        return [_label(variant, name) for variant in study.variants]

    tasks = [visible(variant.labels.get(TASK, describing.task_name(variant.cell))) for variant in study.variants]
    baseline = {factor: question.value_text(value) for factor, value in study.baseline.items()}
    runs = measurements([row.trained for row in rows], choices)
    design = Design(tasks, {factor: column(factor) for factor in study.factors}, baseline, _units(study, runs))
    goal_of = {judged.cell.id: goal for goal in outcome.goals for judged in goal.cells}
    outcomes = cells.iloc[:, len(study.variants[0].labels) :].astype(object)
    summary = Summary(
        name=visible(study.name),
        description=visible(study.description),
        design=design,
        cells={str(name): values.where(values.notna(), None).tolist() for name, values in outcomes.items()},
        tuned={name: column(name) for name in study.tuned},
        tuning=[*_tuning_sentences(study, choices), *edge_warnings(choices)] if choices else [],
        tasks={
            task: _task_notes(design, runs, {row: rows[row] for row in own}, goal_of, tables, place)
            for place, (task, own) in enumerate(design.rows.items())
        },
        settings=question.settings(study, provenance),
        cases=question.cases(study),
        overview=overview_sentences(outcome.goals, {own.cell.id: design.name(row) for row, own in enumerate(rows)}),
        tables={
            name: {str(column): values.tolist() for column, values in table.reset_index(names="row").items()}
            for name, table in tables.items()
            if name != "predictions.csv"
        },
        has_units=True,
        directions=runs.directions,
        last_steps=list(runs.last_steps),
        warnings=list(map(visible, warnings)),
    )
    return ReportData(summary, runs)


def measurements(rows: Sequence[TrainedCell], choices: Sequence[Tuned]) -> Measurements:
    """Collects what the statistics read: the runs of each variant, and of its tuned values that are still in doubt."""
    return dataclasses.replace(_measurements(rows), rivals=_rivals(choices))


def edge_warnings(choices: Sequence[Tuned]) -> list[str]:
    edges = ((name, side, choice.chosen.variant.labels[name]) for choice in choices for name, side in choice.edges)
    counts = Counter(edges)
    return [
        f"{name} = {value} is the {side} value that was tried, and was chosen for {count:,} of "
        f"{counted(len(choices), 'variant')}: a better one may lie beyond it."
        for (name, side, value), count in counts.items()
    ]


def _label(variant: Variant, column: str) -> str:
    return ABSENT if column in variant.lacks else question.value_text(variant.labels[column])


def _measurements(rows: Sequence[TrainedCell]) -> Measurements:
    diverged = np.array([trained.runs["diverged"] for trained in rows])
    values: dict[str, Any] = defaultdict(lambda: np.full(diverged.shape, np.nan))
    for row, trained in enumerate(rows):
        if trained.is_judged:
            values[SOLVED][row] = trained.runs["solved"]
        for name in trained.runs["metrics"].dtype.names or ():
            values[name][row] = trained.runs["metrics"][name]
        if (steps := solved_steps(trained.cell, trained.runs)) is not None:
            values[SOLVED_STEP][row] = steps
    directions = {name: sign for trained in rows for name, sign in _directions(trained.cell).items()}
    last_steps = [trained.cell.train.steps for trained in rows] if SOLVED_STEP in values.keys() - directions else []
    return Measurements(diverged, dict(values), directions=directions, last_steps=last_steps)


def _rivals(choices: Sequence[Tuned]) -> tuple[Measurements, ...]:
    """Collects every variant's first rival, then every variant's second, and so on. A tuned study has at least one."""

    def runs_of(choice: Tuned, number: int) -> Any:
        return (choice.rivals[number] if number < len(choice.rivals) else choice.chosen).trained

    most = max((len(choice.rivals) or 1 for choice in choices), default=0)
    return tuple(_measurements([runs_of(choice, number) for choice in choices]) for number in range(most))


def _units(study: Study, runs: Measurements) -> dict[str, list[int]]:
    cells = [variant.cell for variant in study.variants]
    units = {metric: numbered([describing.unit_of(cell, metric) for cell in cells]) for metric in runs.values}
    return {metric: numbers for metric, numbers in units.items() if any(numbers)}


def _task_notes(
    design: Design,
    runs: Measurements,
    judged_cells: Mapping[int, JudgedCell],
    goal_of: Mapping[str, Minimality],
    tables: Mapping[str, pd.DataFrame],
    place: int,
) -> TaskNotes:
    is_described, is_drawn = place < MAX_TASKS, place < MAX_DRAWN_TASKS
    rows, cells = list(judged_cells), [judged.cell for judged in judged_cells.values()]
    row_of = {judged.cell.id: row for row, judged in reversed(list(judged_cells.items()))}
    names = {cell_id: design.name(row) for cell_id, row in row_of.items()}
    metric, cautions = describing.comparison(cells)
    means = runs.means(cells[0].goal.chosen_by, rows) if cells[0].goal.chosen_by else ()
    losses = {cell.id: mean for cell, mean in zip(cells, means, strict=False)}
    goals = list({id(goal_of[cell.id]): goal_of[cell.id] for cell in cells}.values())
    sentences = [sentence for goal in goals[:_GOALS] for sentence in _model_sentences(goal, names, losses)]
    if len(goals) > 1:
        sentences.insert(
            0, f"The task has {len(goals):,} settings, each with its own models; cells.csv marks them all."
        )
    drawn = _curve_rows(judged_cells, goals[0], row_of) if is_drawn else []
    shown = goals[0].best_with_part or goals[0].best or goals[0].smallest
    mistakes = _mistakes(goals[0], row_of) if is_drawn else None
    if len(goals) == 1:
        sentences += mistake_sentences(mistakes, has_test_lengths=bool(cells[0].settings.get("task.test_lengths")))
    trained_lengths = [lengths for cell in cells if (lengths := describing.trained_lengths(cell))]
    return TaskNotes(
        metric=metric,
        goal=" or ".join(dict.fromkeys(cell.goal.text for cell in cells if cell.goal.text)),
        models=sentences,
        curves=[_curves(row, judged_cells[row]) for row in drawn],
        shown_row=row_of.get(shown.cell.id) if shown and is_drawn else None,
        cautions=cautions,
        asked=question.asked(cells, names) if is_described else [],
        trained_lengths=trained_lengths if len(trained_lengths) == len(cells) else [],
        mistakes=mistakes,
        holds_out=any(judged.trained.holds_out for judged in judged_cells.values()),
    )


def _mistakes(goal: Minimality, row_of: Mapping[str, int]) -> Mistakes | None:
    # What a second try found has no mistakes, and is no seed's.
    if goal.best is None or goal.best.cell.id not in row_of or goal.best.witness_source == "search":
        return None
    cell, run = goal.best.cell, goal.saved_run(goal.best)
    if "answers" not in (run.dtype.names or ()):
        return None
    row = row_of[cell.id]
    answers = pd.DataFrame(cell.data.kind.tabulate(cell.data.dataset, run["answers"][0]))
    return find_mistakes(answers, row, int(run["seed"][0]), cell.data.kind.name == "label")


def _model_sentences(goal: Minimality, names: Mapping[str, str], losses: Mapping[str, float]) -> list[str]:
    def named(judged: JudgedCell) -> str:
        cell = judged.cell
        name = describing.model_text(cell) or names.get(cell.id)
        return counted(cell.num_params, "parameter") + (f" ({name})" if name else "")

    sentences = []
    if goal.smallest:
        sentences.append(f"The smallest successful model has {named(goal.smallest)}: {goal.smallest.reason}.")
        if goal.smaller.impossible:
            sentences[0] += " " + goal.smaller.sentence("with fewer")
        sentences += [*_ties(goal, goal.smallest, names), *goal.test_cautions]
    if goal.sets and len(goal.cells) > 1:
        sets = [minimal.name for minimal in goal.sets]
        is_proved = all(minimal.is_proved for minimal in goal.sets)
        sureness = "every subset is proved impossible" if is_proved else "no subset solved it in this study"
        sentences.append(f"Each of these sets of components suffices, and {sureness}: {listed(sets, 6)}.")
    if goal.best:
        loss, seed = losses[goal.best.cell.id], goal.saved_run(goal.best)["seed"][0]
        saved = "The weights of its second try are" if goal.best.witness_source == "search" else f"Its seed {seed} is"
        sentences.append(
            f"The best model on validation data has {named(goal.best)}, with a {_mean_loss_name(goal.best.cell)} of "
            f"{number(loss)}. {saved} saved."
        )
    if other := goal.best_with_part:
        loss, seed = losses[other.cell.id], goal.saved_run(other)["seed"][0]
        sentences.append(
            f"The best with {describing.added_part(other.cell)} has {named(other)}, with {number(loss)}. "
            f"Its seed {seed} is saved too, and is the model whose attention the report draws."
        )
    return sentences


def _ties(goal: Minimality, smallest: JudgedCell, names: Mapping[str, str]) -> list[str]:
    """Names all the successful cells of the least size, the most reliable first, where sizes differ at all."""
    size = smallest.cell.num_params
    tied = [judged for judged in goal.cells if judged.witness and judged.cell.num_params == size]
    if len(tied) < 2 or all(judged.cell.num_params == size for judged in goal.cells):
        return []

    def named(judged: JudgedCell) -> str:
        trained = judged.trained
        seeds = f"{trained.solved_seeds:,} of {counted(len(trained.runs), 'seed')}"
        name = (
            describing.model_text(judged.cell)
            or names.get(judged.cell.id)
            or visible(describing.task_name(judged.cell))
        )
        return f"{name} ({seeds if trained.solved_seeds else 'on a second try'})"

    tied.sort(key=lambda judged: -judged.trained.solved_seeds)
    return [f"{len(tied):,} successful cells tie at {counted(size, 'parameter')}: {listed(list(map(named, tied)), 6)}."]


def _curve_rows(judged_cells: Mapping[int, JudgedCell], goal: Minimality, row_of: Mapping[str, int]) -> list[int]:
    """Chooses whose curves to draw: all of a small task, or the saved, most reliable, best, median and worst cells."""
    if len(judged_cells) <= _ALL_CURVES:
        return list(judged_cells)
    ranked = sorted(judged_cells.values(), key=lambda judged: judged.trained.standing)
    notable = [*goal.models[:3], *goal.front[-1:], ranked[0], ranked[len(ranked) // 2], ranked[-1]]
    rows = dict.fromkeys(row_of[judged.cell.id] for judged in notable if judged.cell.id in row_of)
    return list(rows)[:_SELECTED_CURVES]


def _curves(row: int, judged: JudgedCell) -> Curves:
    curves, steps, bands = judged.trained.runs["curves"], judged.cell.train.curve_steps, {}
    kept = np.linspace(0, len(steps) - 1, min(len(steps), MAX_CURVE_POINTS)).round().astype(int)
    for name in curves.dtype.names or ():
        # A run that has diverged still has its place in the ranking: the last.
        values = np.where(np.isfinite(curves[name]), curves[name], _worst(name, judged.cell))
        low, middle, high = _percentiles(values[:, kept]).tolist()
        bands[name] = low, middle, high
    is_log = bool(steps[-1] - steps[-2] > 2 * steps[1])
    return Curves(row, steps[kept].tolist(), bands, is_log, is_thinned=len(kept) < len(steps))


def _directions(cell: CellSpec) -> dict[str, int]:
    """Gives the direction of each metric of the user's own, which its name does not say."""
    names = [metric_name(part.name) for part in cell.parts if part.key == "metrics"]
    return {column: metric.direction for column, metric in cell.metrics.items() if metric.name in names}


def _worst(curve: str, cell: CellSpec) -> float:
    if curve in _directions(cell):
        return -_directions(cell)[curve] * np.inf
    return 0 if is_share(curve) else -np.inf if direction(curve) > 0 else np.inf


def _percentiles(values: NDArray[Any]) -> NDArray[Any]:
    """The 10th, 50th and 90th over the seeds. NumPy gives NaN beside an infinite value, even where it has no share."""
    shares = (0.1, 0.5, 0.9)
    with np.errstate(invalid="ignore"):
        between = np.quantile(values, shares, axis=0)
    return np.where(np.isnan(between), np.quantile(values, shares, axis=0, method="higher"), between)


def _mean_loss_name(cell: CellSpec) -> str:
    return "mean " + cell.goal.chosen_by.replace("_nll", "_NLL").replace("_", " ")


def _tuning_sentences(study: Study, choices: Sequence[Tuned]) -> list[str]:
    fields = " and ".join(study.tuned)
    by = (
        " or ".join(dict.fromkeys(map(_mean_loss_name, study.cells)))
        if study.cells[0].goal.chosen_by
        else "success rate"
    )
    seeds = counted(len(study.tuning_seeds), "separate seed") if study.tuning_seeds else "the study's seeds"
    overruled = sum(choice.is_overruled for choice in choices)
    but = f", or for {overruled:,} of them over those and the study's seeds together" if overruled else ""
    sentences = [f"Each variant has its own {fields}, chosen by {by} over {seeds}{but}."]
    if doubted := sum(bool(choice.rivals) for choice in choices):
        sentences.append(
            f"For {doubted:,} of {counted(len(choices), 'variant')} the seeds cannot tell the chosen {fields} from "
            "other values, which tuning.csv marks in_doubt. Every finding and interval also covers those values."
        )
    return sentences
