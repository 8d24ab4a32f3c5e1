"""Turns a finished study into the evidence for its report."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xorjax.analysis.design import Design, Measurements
from xorjax.analysis.metrics import SOLVED, direction
from xorjax.analysis.minimality import Minimality
from xorjax.analysis.tuning import Choice
from xorjax.analysis.verdicts import Finding
from xorjax.report.evidence import MAX_DRAWN_TASKS, Curves, Evidence, Summary, TaskNotes
from xorjax.report.explain import describe, goal_text, smaller_sentence
from xorjax.report.words import counted, label_text, listed, number, visible
from xorjax.runs import curve_steps
from xorjax.study.block_cell import BlockCell
from xorjax.study.keys import SECTIONS
from xorjax.study.roles import TASK
from xorjax.study.study import Study

_ALL_CURVES = 20
_SELECTED_CURVES = 6
_GOALS = 3


def gather(
    study: Study,
    findings: Mapping[str, Finding],
    goals: Sequence[Minimality],
    cells: pd.DataFrame,
    choices: Sequence[Choice],
    provenance: Mapping[str, Any],
    diagnostics: Mapping[str, pd.DataFrame],
) -> Evidence:
    def column(name: str) -> list[str]:
        return [_text(variant.labels[name]) for variant in study.variants]

    tasks = [visible(variant.labels.get(TASK, variant.cell.task_name)) for variant in study.variants]
    baseline = {factor: _text(value) for factor, value in study.baseline.items()}
    design = Design(tasks, {factor: column(factor) for factor in study.factors}, baseline)
    rows = [findings[variant.cell.id] for variant in study.variants]
    goal_of = {finding.cell.id: goal for goal in goals for finding in goal.findings}
    outcomes = cells.iloc[:, len(study.variants[0].labels) :].astype(object)
    summary = Summary(
        name=visible(study.name),
        description=visible(study.description),
        is_block=isinstance(rows[0].cell, BlockCell),
        design=design,
        cells={str(name): values.where(values.notna(), None).tolist() for name, values in outcomes.items()},
        tuned={name: column(name) for name in study.tuned},
        tuning=[_tuning_sentence(study), *edge_warnings(choices)] if choices else [],
        tasks={
            task: _task_notes(design, {row: rows[row] for row in own}, goal_of, place < MAX_DRAWN_TASKS)
            for place, (task, own) in enumerate(design.rows.items())
        },
        settings=_settings(study, provenance),
        tables={
            name: {str(column): values.tolist() for column, values in table.reset_index(names="row").items()}
            for name, table in diagnostics.items()
            if name != "predictions.csv"
        },
    )
    return Evidence(summary, _measurements(rows))


def edge_warnings(choices: Sequence[Choice]) -> list[str]:
    counts = Counter((name, side, choice.chosen.labels[name]) for choice in choices for name, side in choice.edges)
    return [
        f"{name} = {value} is the {side} value that was tried, and was chosen for {count:,} of "
        f"{counted(len(choices), 'variant')}: a better one may lie beyond it."
        for (name, side, value), count in counts.items()
    ]


def _text(label: Any) -> str:
    return "default" if label is None else "none" if label == () else visible(label_text(label))


def _measurements(rows: Sequence[Finding]) -> Measurements:
    diverged = np.array([finding.table.runs["diverged"] for finding in rows])
    values: dict[str, Any] = defaultdict(lambda: np.full(diverged.shape, np.nan))
    for row, finding in enumerate(rows):
        runs = finding.table.runs
        if finding.is_judged:
            values[SOLVED][row] = runs["solved"]
        for name in runs["metrics"].dtype.names or ():
            values[name][row] = runs["metrics"][name]
    return Measurements(diverged, dict(values))


def _task_notes(
    design: Design, findings: Mapping[int, Finding], goal_of: Mapping[str, Minimality], is_drawn: bool
) -> TaskNotes:
    row_of = {finding.cell.id: row for row, finding in reversed(list(findings.items()))}
    names = {cell_id: design.name(row) for cell_id, row in row_of.items()}
    goals = list({id(goal_of[f.cell.id]): goal_of[f.cell.id] for f in findings.values()}.values())
    sentences = [sentence for goal in goals[:_GOALS] for sentence in _model_sentences(goal, names)]
    if len(goals) > 1:
        sentences.insert(
            0, f"The task has {len(goals):,} settings, each with its own models; cells.csv marks them all."
        )
    first, shown = goals[0].findings[0].cell, goals[0].best_biased or goals[0].best or goals[0].smallest
    return TaskNotes(
        metric=SOLVED if isinstance(first, BlockCell) else first.task.metric,
        goal=" or ".join(dict.fromkeys(goal_text(f.cell) for f in findings.values() if f.is_judged)),
        models=sentences,
        curves=[_curves(row, findings[row]) for row in _curve_rows(findings, goals[0], row_of)] if is_drawn else [],
        shown_row=row_of.get(shown.cell.id) if shown and is_drawn else None,
    )


def _model_sentences(goal: Minimality, names: Mapping[str, str]) -> list[str]:
    def named(finding: Finding) -> str:
        cell = finding.cell
        name = describe(cell.model) if isinstance(cell, BlockCell) else names.get(cell.id)
        return counted(cell.num_params, "parameter") + (f" ({name})" if name else "")

    sentences = []
    if goal.smallest:
        sentences.append(f"The smallest successful model has {named(goal.smallest)}: {goal.smallest.reason}.")
        if goal.smaller.impossible:
            sentences[0] += " " + smaller_sentence(goal.smaller, "with fewer")
    if goal.sets and len(goal.findings) > 1:
        models = (minimal.smallest.cell.model for minimal in goal.sets)
        sets = [f"{' + '.join(model.switches_on) or 'no component'} ({model.scoring})" for model in models]
        is_proved = all(minimal.is_proved for minimal in goal.sets)
        sureness = "every subset is proved impossible" if is_proved else "no subset solved it in this study"
        sentences.append(f"Each of these sets of components suffices, and {sureness}: {listed(sets, 6)}.")
    if goal.best:
        loss, seed = -goal.best.table.standing[1], goal.best.table.best["seed"][0]
        lowest = ", the lowest" if len(goal.findings) > 1 else ""
        sentences.append(
            f"The best model has {named(goal.best)}, with a mean validation NLL of {number(loss)}{lowest}. "
            f"Its seed {seed} is saved."
        )
    if goal.best_biased:
        loss, seed = -goal.best_biased.table.standing[1], goal.best_biased.table.best["seed"][0]
        sentences.append(
            f"The best with a logit bias has {named(goal.best_biased)}, with {number(loss)}. "
            f"Its seed {seed} is saved too, and is the model whose attention the report draws."
        )
    return sentences


def _curve_rows(findings: Mapping[int, Finding], goal: Minimality, row_of: Mapping[str, int]) -> list[int]:
    """Every cell of a small task. Of a large one: the saved models, the most reliable cell, and the worst."""
    if len(findings) <= _ALL_CURVES:
        return list(findings)
    ranked = sorted(findings.values(), key=lambda finding: finding.table.standing)
    notable = [*goal.models[:3], *goal.front[-1:], ranked[0], ranked[len(ranked) // 2], ranked[-1]]
    rows = dict.fromkeys(row_of[finding.cell.id] for finding in notable if finding.cell.id in row_of)
    return list(rows)[:_SELECTED_CURVES]


def _curves(row: int, finding: Finding) -> Curves:
    curves, bands = finding.table.runs["curves"], {}
    for name in curves.dtype.names or ():
        # A run that has diverged still has its place in the ranking: the last.
        values = np.where(np.isfinite(curves[name]), curves[name], 0 if direction(name) > 0 else np.inf)
        low, middle, high = np.quantile(values, (0.1, 0.5, 0.9), axis=0, method="nearest").tolist()
        bands[name] = low, middle, high
    return Curves(row, curve_steps(finding.cell.train.steps).tolist(), bands)


def _tuning_sentence(study: Study) -> str:
    by = "success rate" if isinstance(study.cells[0], BlockCell) else "mean validation NLL"
    seeds = counted(len(study.tuning_seeds), "separate seed") if study.tuning_seeds else "the study's seeds"
    return f"Each variant has its own {' and '.join(study.tuned)}, chosen by {by} over {seeds}."


def _settings(study: Study, provenance: Mapping[str, Any]) -> list[tuple[str, str]]:
    def joined(table: Mapping[str, Any]) -> str:
        given = {key: tuple(v) if isinstance(v, list) else v for key, v in table.items() if v not in (None, [])}
        return ", ".join(f"{visible(key)} = {_text(value)}" for key, value in given.items())

    shared = [(section, joined(study.resolved[section])) for section in SECTIONS]
    shared += [("BLEU", signature) for signature in provenance.get("bleu_signature", ())]
    return [*shared, ("device", provenance["device"]["description"]), ("versions", joined(provenance["versions"]))]
