"""Decides what a report holds, and in what order."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from xorjax.core.formatting import sentences
from xorjax.metrics.names import SOLVED
from xorjax.report import diagnostics
from xorjax.report.data import MAX_DRAWN_TASKS, ReportData
from xorjax.report.figures.curves import curves_pictures
from xorjax.report.figures.lengths import length_pictures
from xorjax.report.figures.study import forest_figure, grid_figure, parameters_figure
from xorjax.report.grid import OFF, ON, ablation_grid
from xorjax.report.knockout_page import knockout_pictures, knockouts_sheet, sets_sheet
from xorjax.report.knockout_view import KnockoutView
from xorjax.report.mistakes import confusion_sheet, mistakes_sheet
from xorjax.report.model_pictures import attention_pictures, surface_pictures
from xorjax.report.model_view import ModelView
from xorjax.report.picture import Picture, subject
from xorjax.report.sheets import (
    FACTORS,
    REFERENCES,
    Sheet,
    cell_labels,
    cells_sheet,
    comparisons_sheet,
    effects_sheet,
    side_by_side,
)
from xorjax.report.solving import solving_pictures, solving_sheet
from xorjax.report.task_view import TaskView, effect_names, largest

_MAX_CONTRASTS = 24
_MAX_INTERACTIONS = 8
_REPEATS = "A cell that does not take a factor stands at each of its levels."


@dataclass(frozen=True)
class Section:
    title: str
    pictures: Sequence[Picture] = ()
    sheet: Sheet | None = None
    other_metrics: Sheet | None = None
    chart: diagnostics.Chart | None = dataclasses.field(default=None, kw_only=True)
    findings: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    """Sentences that open the section."""

    @property
    def sheets(self) -> list[Sheet]:
        """The tables to export."""
        return [sheet for sheet in (self.sheet, self.other_metrics, self.chart.sheet if self.chart else None) if sheet]


def report_sections(data: ReportData, tasks: Sequence[TaskView], model_views: Mapping[str, ModelView]) -> list[Section]:
    def each(pictures: Callable[[TaskView], Iterator[Picture]], most: int = MAX_DRAWN_TASKS) -> list[Picture]:
        numbered = [(number, task, p) for number, task in enumerate(tasks[:most], 1) for p in pictures(task)]
        return [p if len(data.summary.tasks) == 1 else _of_task(p, number, task) for number, task, p in numbered]

    def shown(pictures: Callable[[ModelView], Iterator[Picture]]) -> list[Picture]:
        return each(lambda task: pictures(model_views[task.name]) if task.name in model_views else iter(()))

    metric_of = {task: notes.metric for task, notes in data.summary.tasks.items()}
    metric_of |= {task.name: task.metric for task in tasks}

    def sheets(name: str, frame: pd.DataFrame, sheet: Callable[..., Sheet]) -> list[Sheet | None]:
        is_own = frame["metric"] == frame["task"].map(metric_of)
        parts = {name: frame[is_own], f"{name}-other-metrics": frame[~is_own]}
        return [sheet(title, part) if len(part) else None for title, part in parts.items()]

    comparisons = sheets("comparisons", data.comparisons, comparisons_sheet)
    effects = sheets("effects", data.effects, effects_sheet) if any(len(task.effects) for task in tasks) else []
    printed = [*dict.fromkeys([*metric_of.values(), "nll" if "nll" in data.runs.values else "loss"])]
    sections = [
        Section("Ablation grid", each(_grid, len(tasks))),
        Section("Cells", (), cells_sheet(data, [metric for metric in printed if metric in data.runs.values])),
        Section("Against the baseline", each(_comparisons), *comparisons),
        Section("Effects", each(_effects), *effects),
        Section(
            "Sensitivity to beta", each(diagnostics.sensitivity_pictures), chart=diagnostics.sensitivity_chart(tasks)
        ),
        Section("Parameters against success", each(_parameters)),
        Section("Score against length", each(length_pictures)),
        Section("Steps to the threshold", each(solving_pictures), solving_sheet(tasks)),
        Section("Learning curves", each(curves_pictures)),
        *_answer_sections(tasks),
        Section("Calibration", each(diagnostics.reliability_pictures)),
        Section("Cost", (), diagnostics.costs_sheet(data)),
        *(Section(sheet.name.replace("_", " ").capitalize(), (), sheet) for sheet in diagnostics.other_sheets(data)),
        Section("The bias's parameters", each(diagnostics.bias_pictures)),
        *_knockout_sections(data),
        Section("Attention", shown(attention_pictures)),
        Section("Decision surface", shown(surface_pictures)),
    ]
    return [section for section in sections if section.pictures or section.sheet]


def _answer_sections(tasks: Sequence[TaskView]) -> Iterator[Section]:
    for number, task in enumerate(tasks, 1):
        title, name = (f" on {task.name}", f"-{number}") if len(tasks) > 1 else ("", "")
        yield Section(f"Mistakes{title}", (), mistakes_sheet(task, f"mistakes{name}"))
        yield Section(f"Confusion matrix{title}", (), confusion_sheet(task, f"confusion{name}"))


def _knockout_sections(data: ReportData) -> Iterator[Section]:
    if data.summary.knockouts:
        view = KnockoutView(data, data.summary.knockouts)
        yield Section("Knock-outs", knockout_pictures(view), knockouts_sheet(view), findings=view.findings)
        yield Section("Small sets of heads", (), sets_sheet(view))


def _of_task(picture: Picture, number: int, task: TaskView) -> Picture:
    slug = re.sub(r"[^a-z0-9]+", "-", task.name.lower())[-24:].strip("-")
    return dataclasses.replace(picture, name=f"{picture.name}-{number}-{slug}".rstrip("-"), task=task.name)


def _grid(task: TaskView) -> Iterator[Picture]:
    if len(task.rows) > 1:
        grid = ablation_grid(task)
        levels = {level for labels in (*grid.rows, *grid.headers.values()) for level in labels}
        caption = sentences(
            subject(task, f"Each cell's {_mean_of(task)}"),
            f"{ON} is on and {OFF} is off." if ON in levels else "",
            _REPEATS if len(task.design.places[task.name]) > len(task.rows) else "",
            grid.note,
        )
        yield Picture("grid", "", caption, partial(grid_figure, grid), grid, numbers=_cell_numbers(task, task.cells))


def _mean_of(task: TaskView) -> str:
    if task.is_censored:
        return f"mean {task.metric} (the first check that met the threshold, or else the last step)"
    return task.label if task.metric == SOLVED else f"mean {task.metric}{task.finished_text}"


def _cell_numbers(task: TaskView, cells: pd.DataFrame) -> pd.DataFrame:
    known = cells[["num_params", "verdict", "diverged_seeds", "saved_as"]].dropna(axis=1, how="all")
    means = cells[["mean"]].rename(columns={"mean": "success_rate" if task.metric == SOLVED else f"{task.metric}_mean"})
    return side_by_side(cell_labels(task.data, list(cells.index)), means, known)


def _comparisons(task: TaskView) -> Iterator[Picture]:
    shown = largest(task.comparisons.dropna(subset="effect"), _MAX_CONTRASTS).sort_index()
    if len(shown):
        baseline = shown["baseline"].iloc[0]
        if shown["baseline"].nunique() > 1:
            levels = ", ".join(f"{factor} = {level}" for factor, level in task.design.baseline.items())
            baseline = f"{levels}, all else equal"
        caption = sentences(
            subject(task, f"Each variant's {_mean_of(task)} minus the baseline's"),
            f"The baseline is {baseline}.",
            _dots(shown),
            _capped(len(shown), len(task.comparisons), "comparisons"),
        )
        draw = partial(forest_figure, task, shown, list(shown["variant"]), f"{task.label} minus the baseline's")
        yield Picture("comparisons", "", caption, draw, numbers=shown)


def _effects(task: TaskView) -> Iterator[Picture]:
    effects = task.effects.dropna(subset="effect")
    main, interactions = (effects[effects["kind"] == kind] for kind in ("main", "interaction"))
    parts = largest(main, _MAX_CONTRASTS).sort_index(), largest(interactions, _MAX_INTERACTIONS)
    if len(shown := pd.concat(parts)):
        caption = sentences(
            subject(task, f"The effect of each factor on the {_mean_of(task)}"),
            FACTORS if len(interactions) else "",
            REFERENCES,
            _dots(shown),
            _capped(len(parts[0]), len(main), "main effects"),
            _capped(len(parts[1]), len(interactions), "interactions"),
        )
        draw = partial(forest_figure, task, shown, effect_names(shown), f"change in {task.label}")
        yield Picture("effects", "", caption, draw, numbers=shown)


def _dots(contrasts: pd.DataFrame) -> str:
    """Says how to read a forest plot. It speaks only of the intervals and tests that these contrasts have."""
    has_lines, is_tested = contrasts["low"].notna().any(), contrasts["p_adjusted"].notna().any()
    return sentences(
        "Differences are paired by seed.",
        "Lines are 95% intervals over the seeds, which may be narrower than the marks." if has_lines else "",
        "A filled mark is clear after correcting for the number of tests, and a hollow one is not."
        if is_tested
        else "There are too few seeds to test them.",
    )


def _parameters(task: TaskView) -> Iterator[Picture]:
    cells = task.cells[np.isfinite(task.cells["mean"])].dropna(subset="num_params")
    if task.has_one_unit() and cells["num_params"].nunique() > 1:
        caption = subject(task, f"Each cell's {_mean_of(task)} against its number of parameters")
        draw = partial(parameters_figure, task, cells)
        yield Picture("parameters", "", caption, draw, numbers=_cell_numbers(task, cells))


def _capped(shown: int, total: int, noun: str) -> str:
    return f"Shown are the {shown} clearest and largest of {total:,} {noun}." if shown < total else ""
