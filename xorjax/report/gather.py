"""Turns a finished study into the evidence for its report."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xorjax.analysis.design import ABSENT, Design, Measurements, numbered
from xorjax.analysis.metrics import SOLVED, direction
from xorjax.analysis.minimality import Minimality
from xorjax.analysis.tuning import Choice
from xorjax.analysis.verdicts import Finding, Trained
from xorjax.report.evidence import MAX_DRAWN_TASKS, Curves, Evidence, Summary, TaskNotes
from xorjax.report.explain import chosen_by_test, describe, goal_text, smaller_sentence
from xorjax.report.words import counted, label_text, listed, number, visible
from xorjax.runs import curve_steps
from xorjax.study.block_cell import BlockCell
from xorjax.study.keys import SECTIONS
from xorjax.study.roles import CASE, TASK
from xorjax.study.study import Study, Variant
from xorjax.study.transformer_cell import TransformerCell
from xorjax.study.units import changes_test_data, common_metric, unit_of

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
        return [_label(variant, name) for variant in study.variants]

    tasks = [visible(variant.labels.get(TASK, variant.cell.task_name)) for variant in study.variants]
    baseline = {factor: _text(value) for factor, value in study.baseline.items()}
    rows = [findings[variant.cell.id] for variant in study.variants]
    runs = measurements([row.table for row in rows], choices)
    design = Design(tasks, {factor: column(factor) for factor in study.factors}, baseline, _units(study, runs))
    goal_of = {finding.cell.id: goal for goal in goals for finding in goal.findings}
    outcomes = cells.iloc[:, len(study.variants[0].labels) :].astype(object)
    summary = Summary(
        name=visible(study.name),
        description=visible(study.description),
        is_block=isinstance(rows[0].cell, BlockCell),
        design=design,
        cells={str(name): values.where(values.notna(), None).tolist() for name, values in outcomes.items()},
        tuned={name: column(name) for name in study.tuned},
        tuning=[*_tuning_sentences(study, choices), *edge_warnings(choices)] if choices else [],
        tasks={
            task: _task_notes(design, runs, {row: rows[row] for row in own}, goal_of, place < MAX_DRAWN_TASKS)
            for place, (task, own) in enumerate(design.rows.items())
        },
        settings=_settings(study, provenance),
        tables={
            name: {str(column): values.tolist() for column, values in table.reset_index(names="row").items()}
            for name, table in diagnostics.items()
            if name != "predictions.csv"
        },
        has_units=True,
    )
    return Evidence(summary, runs)


def measurements(rows: Sequence[Trained], choices: Sequence[Choice]) -> Measurements:
    """What the statistics read: the runs of each variant, and of its tuned values that are still in doubt."""
    return dataclasses.replace(_measurements(rows), rivals=_rivals(choices))


def edge_warnings(choices: Sequence[Choice]) -> list[str]:
    edges = ((name, side, choice.chosen.variant.labels[name]) for choice in choices for name, side in choice.edges)
    counts = Counter(edges)
    return [
        f"{name} = {value} is the {side} value that was tried, and was chosen for {count:,} of "
        f"{counted(len(choices), 'variant')}: a better one may lie beyond it."
        for (name, side, value), count in counts.items()
    ]


def _text(label: Any) -> str:
    return "default" if label is None else "none" if label == () else visible(label_text(label))


def _label(variant: Variant, column: str) -> str:
    configs = (getattr(variant.cell, section) for section in SECTIONS)
    takes_it = column == CASE or any(column.rpartition(".")[2] in type(config).model_fields for config in configs)
    return _text(variant.labels[column]) if takes_it else ABSENT


def _measurements(rows: Sequence[Trained]) -> Measurements:
    diverged = np.array([trained.runs["diverged"] for trained in rows])
    values: dict[str, Any] = defaultdict(lambda: np.full(diverged.shape, np.nan))
    for row, trained in enumerate(rows):
        if trained.is_judged:
            values[SOLVED][row] = trained.runs["solved"]
        for name in trained.runs["metrics"].dtype.names or ():
            values[name][row] = trained.runs["metrics"][name]
    return Measurements(diverged, dict(values))


def _rivals(choices: Sequence[Choice]) -> tuple[Measurements, ...]:
    """Every variant's first rival, then every variant's second, and so on. A tuned study always has one set."""

    def runs_of(choice: Choice, number: int) -> Any:
        return (choice.rivals[number] if number < len(choice.rivals) else choice.chosen).table

    most = max((len(choice.rivals) or 1 for choice in choices), default=0)
    return tuple(_measurements([runs_of(choice, number) for choice in choices]) for number in range(most))


def _units(study: Study, runs: Measurements) -> dict[str, list[int]]:
    cells = [variant.cell for variant in study.variants if isinstance(variant.cell, TransformerCell)]
    units = {metric: numbered([unit_of(cell, metric) for cell in cells]) for metric in runs.values}
    return {metric: numbers for metric, numbers in units.items() if any(numbers)}


def _task_notes(
    design: Design,
    runs: Measurements,
    findings: Mapping[int, Finding],
    goal_of: Mapping[str, Minimality],
    is_drawn: bool,
) -> TaskNotes:
    rows, cells = list(findings), [finding.cell for finding in findings.values()]
    row_of = {finding.cell.id: row for row, finding in reversed(list(findings.items()))}
    names = {cell_id: design.name(row) for cell_id, row in row_of.items()}
    is_block = isinstance(cells[0], BlockCell)
    losses = {} if is_block else dict(zip((c.id for c in cells), runs.means("validation_nll", rows), strict=True))
    goals = list({id(goal_of[cell.id]): goal_of[cell.id] for cell in cells}.values())
    sentences = [sentence for goal in goals[:_GOALS] for sentence in _model_sentences(goal, names, losses)]
    if len(goals) > 1:
        sentences.insert(
            0, f"The task has {len(goals):,} settings, each with its own models; cells.csv marks them all."
        )
    shown = goals[0].best_biased or goals[0].best or goals[0].smallest
    return TaskNotes(
        metric=SOLVED if is_block else common_metric(cells),
        goal=" or ".join(dict.fromkeys(goal_text(f.cell) for f in findings.values() if f.is_judged)),
        models=sentences,
        curves=[_curves(row, findings[row]) for row in _curve_rows(findings, goals[0], row_of)] if is_drawn else [],
        shown_row=row_of.get(shown.cell.id) if shown and is_drawn else None,
        cautions=[] if is_block else _scoring_cautions(cells),
    )


def _scoring_cautions(cells: Sequence[TransformerCell]) -> list[str]:
    sentences, own, common = [], cells[0].task.metric, common_metric(cells)
    if common != own:
        sentences.append(
            f"The cells differ in their tokens or vocabulary, so they are compared by {common}, and not by {own}, "
            "which is per token."
        )
    if keys := changes_test_data(cells):
        sentences.append(
            f"The test data change with {' and '.join(keys)}. A difference along {'these' if keys[1:] else 'it'} says "
            "which data are harder, and not which model is better."
        )
    return sentences


def _model_sentences(goal: Minimality, names: Mapping[str, str], losses: Mapping[str, float]) -> list[str]:
    def named(finding: Finding) -> str:
        cell = finding.cell
        name = describe(cell.model) if isinstance(cell, BlockCell) else names.get(cell.id)
        return counted(cell.num_params, "parameter") + (f" ({name})" if name else "")

    sentences = []
    if goal.smallest:
        sentences.append(f"The smallest successful model has {named(goal.smallest)}: {goal.smallest.reason}.")
        if goal.smaller.impossible:
            sentences[0] += " " + smaller_sentence(goal.smaller, "with fewer")
        sentences += chosen_by_test(goal)
    if goal.sets and len(goal.findings) > 1:
        models = (minimal.smallest.cell.model for minimal in goal.sets)
        sets = [f"{' + '.join(model.switches_on) or 'no component'} ({model.scoring})" for model in models]
        is_proved = all(minimal.is_proved for minimal in goal.sets)
        sureness = "every subset is proved impossible" if is_proved else "no subset solved it in this study"
        sentences.append(f"Each of these sets of components suffices, and {sureness}: {listed(sets, 6)}.")
    if goal.best:
        loss, seed = losses[goal.best.cell.id], goal.saved_run(goal.best)["seed"][0]
        sentences.append(
            f"The best model on validation data has {named(goal.best)}, with a mean validation NLL of {number(loss)}. "
            f"Its seed {seed} is saved."
        )
    if goal.best_biased:
        loss, seed = losses[goal.best_biased.cell.id], goal.saved_run(goal.best_biased)["seed"][0]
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
        low, middle, high = _percentiles(values).tolist()
        bands[name] = low, middle, high
    return Curves(row, curve_steps(finding.cell.train.steps).tolist(), bands)


def _percentiles(values: NDArray[Any]) -> NDArray[Any]:
    """The 10th, 50th and 90th over the seeds. NumPy gives NaN beside an infinite value, even where it has no share."""
    shares = (0.1, 0.5, 0.9)
    with np.errstate(invalid="ignore"):
        between = np.quantile(values, shares, axis=0)
    return np.where(np.isnan(between), np.quantile(values, shares, axis=0, method="higher"), between)


def _tuning_sentences(study: Study, choices: Sequence[Choice]) -> list[str]:
    fields = " and ".join(study.tuned)
    by = "success rate" if isinstance(study.cells[0], BlockCell) else "mean validation NLL"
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


def _settings(study: Study, provenance: Mapping[str, Any]) -> list[tuple[str, str]]:
    def joined(table: Mapping[str, Any]) -> str:
        given = {key: tuple(v) if isinstance(v, list) else v for key, v in table.items() if v not in (None, [])}
        return ", ".join(f"{visible(key)} = {_text(value)}" for key, value in given.items())

    shared = [(section, joined(study.resolved[section])) for section in SECTIONS]
    shared += [("BLEU", signature) for signature in provenance.get("bleu_signature", ())]
    return [*shared, ("device", provenance["device"]["description"]), ("versions", joined(provenance["versions"]))]
