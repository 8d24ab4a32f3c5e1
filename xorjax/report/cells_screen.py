"""The body of the closing screen: a table of the cells, and the models that stand out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xorjax.core.formatting import DIVERGED_NOTE, MAX_ROWS, aligned, amount, counted, label_text, number, wrapped
from xorjax.metrics.names import SOLVED
from xorjax.report.data import ReportData
from xorjax.report.outcome import Outcome
from xorjax.stats.verdicts import JudgedCell
from xorjax.study import describing
from xorjax.study.spec import CASE
from xorjax.study.study import Study

_SECOND_TRY = "A * marks a cell that only the second try solved."
_MAX_PROOFS = 4


def cell_lines(outcome: Outcome, data: ReportData) -> list[str]:
    goals = " or ".join(dict.fromkeys(cell.goal.text for cell in outcome.study.cells if cell.goal.text))
    diverged = [int(judged.trained.runs["diverged"].sum()) for judged in outcome.rows[:MAX_ROWS]]
    hidden = len(outcome.rows) - MAX_ROWS
    legend = [
        f"{'On test data' if outcome.study.cells[0].goal.chosen_by else 'After training'}: mean (sd) over the seeds.",
        *([DIVERGED_NOTE] if any(diverged) else []),
        *([f"Solved means {goals}."] if goals else []),
        *([_SECOND_TRY] if any(judged.witness_source == "search" for judged in outcome.rows[:MAX_ROWS]) else []),
    ]
    table = [
        *_table(outcome, data, bool(goals), diverged),
        *([f"... and {counted(hidden, 'more cell')}"] if hidden > 0 else []),
        *wrapped(" ".join(legend)),
    ]
    if data.summary.overview:
        return table
    sentences = [*_proof_sentences(outcome), *_model_sentences(outcome)]
    return [
        *table,
        "",
        *(["No cell solved the task."] if goals and not any(goal.smallest for goal in outcome.goals) else []),
        *(line for sentence in sentences for line in wrapped(sentence)),
    ]


def _table(outcome: Outcome, data: ReportData, has_goals: bool, diverged: Sequence[int]) -> list[str]:
    study, columns = outcome.study, _naming_columns(outcome.study)
    compared_by = [notes.metric.partition("_at_")[0] for notes in data.summary.tasks.values()]
    wanted = [*compared_by, *(name for cell in study.cells for name in describing.screen_metrics(cell))]
    metrics = {metric: data.shown(metric) for metric in dict.fromkeys(wanted) if metric != SOLVED}
    table = [[*columns, "params", *(["solved", "95%"] if has_goals else []), *metrics]]
    for row, judged in enumerate(outcome.rows[:MAX_ROWS]):
        labels = [label_text(study.variants[row].labels[column]) for column in columns]
        rates = judged.trained.rate_texts if judged.is_judged else ["-", "-"] if has_goals else []
        spreads = [_spread(values[row], metric) for metric, values in metrics.items()]
        table.append([*labels, f"{judged.cell.num_params:,}", *rates, *spreads])
    if any(judged.proof or judged.solver for judged in outcome.rows):
        verdicts = ["verdict", *map(_verdict_text, outcome.rows[:MAX_ROWS])]
        table = [[*row, verdict] for row, verdict in zip(table, verdicts, strict=True)]
    if any(diverged):
        table = [[*row, str(count)] for row, count in zip(table, ["diverged", *diverged], strict=True)]
    return aligned(table, "<" * len(columns) + ">" * (len(table[0]) - len(columns)))


def _verdict_text(judged: JudgedCell) -> str:
    return judged.verdict.replace("_", " ") + "*" * (judged.witness_source == "search") if judged.is_judged else "-"


def _proof_sentences(outcome: Outcome) -> Iterator[str]:
    """Gives the first few different proofs, each for the first cell that has it."""
    cells_of: dict[str, list[JudgedCell]] = defaultdict(list)
    for judged in (judged for judged in outcome.judged.values() if judged.proof):
        cells_of[judged.reason].append(judged)
    for reason, (first, *others) in list(cells_of.items())[:_MAX_PROOFS]:
        name = _name(outcome, first) + (f", and {counted(len(others), 'more cell')}" if others else "")
        yield f"Impossible{name and f' ({name})'}: {reason}."
    if len(cells_of) > _MAX_PROOFS:
        yield "The other proofs are in cells.csv."


def _name(outcome: Outcome, judged: JudgedCell) -> str:
    variant = outcome.study.variants[outcome.row_of(judged)]
    taken = (column for column in _naming_columns(outcome.study) if column not in variant.lacks)
    return ", ".join(f"{column} = {label_text(variant.labels[column])}" for column in taken)


def _model_sentences(outcome: Outcome) -> Iterator[str]:
    settings = Counter(describing.task_name(goal.cells[0].cell) for goal in outcome.goals)

    def sentence(title: str, judged: JudgedCell) -> str:
        cell, name = judged.cell, _name(outcome, judged)
        scope = (
            f"one setting of {describing.task_name(cell)}"
            if settings[describing.task_name(cell)] > 1
            else describing.task_name(cell)
        )
        return f"{title} for {scope}: {counted(cell.num_params, 'parameter')}{name and f' ({name})'}."

    for goal in outcome.goals[:MAX_ROWS]:
        if goal.smallest:
            yield " ".join([sentence("Smallest successful model", goal.smallest), *goal.test_cautions])
        if goal.best:
            caution = " That is by training alone, and the cell is proved impossible." if goal.best.proof else ""
            yield sentence("Best model on validation data", goal.best) + caution
        if goal.best_with_part:
            yield sentence(f"Best model with {describing.added_part(goal.best_with_part.cell)}", goal.best_with_part)


def _naming_columns(study: Study) -> list[str]:
    """Chooses the columns that name a cell. A case's name stands for all that the case sets."""
    variants, columns = study.variants, list(study.variants[0].labels)
    if CASE not in columns:
        return columns
    first_case = [variant.labels for variant in variants if variant.labels[CASE] == variants[0].labels[CASE]]
    return [CASE, *(c for c in columns if c in study.tuned or len({labels[c] for labels in first_case}) > 1)]


def _spread(values: NDArray[np.float64], metric: str) -> str:
    values = values[~np.isnan(values)]
    if not len(values):
        return "-"
    if np.isinf(values).any():
        return number(values[np.isinf(values)][0])
    # These have the user's units, and so any size.
    text = partial(amount, like=values.mean()) if metric in ("rmse", "mae") else "{:.3f}".format
    return text(values.mean()) + (f" ({text(values.std(ddof=1))})" if len(values) > 1 else "")
