"""Decides what a report holds, and in what order."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from xorjax.core.metrics import SOLVED
from xorjax.report import diagnostics
from xorjax.report.data import MAX_DRAWN_TASKS, ReportData
from xorjax.report.figures.curves import curves_pictures
from xorjax.report.figures.lengths import length_pictures
from xorjax.report.figures.model import attention_figure, surface_figure
from xorjax.report.figures.study import forest_figure, grid_figure, parameters_figure
from xorjax.report.grid import OFF, ON, ablation_grid
from xorjax.report.mistakes import confusion_sheet, mistakes_sheet
from xorjax.report.model_view import ModelView
from xorjax.report.picture import Picture
from xorjax.report.sheets import Sheet, cells_sheet, comparisons_sheet, effects_sheet
from xorjax.report.task_view import TaskView, effect_names, largest

_MAX_CONTRASTS = 24
_MAX_INTERACTIONS = 8
_DOTS = (
    "Lines are 95% intervals, which may be narrower than the dots. A filled dot is clear after correcting for the "
    "number of tests, and a hollow one is not."
)
_FACTORS = (
    "A main effect is averaged over the other factors. "
    "An interaction (\N{MULTIPLICATION SIGN}) is how much one effect changes with the other. "
)
_REPEATS = "A cell that does not take a factor stands at each of its levels."
_COLOURS = "Colours run from white at 0 to blue at 1, or from red to blue over the range that a map's title gives."


@dataclass(frozen=True)
class Section:
    title: str
    pictures: Sequence[Picture] = ()
    sheet: Sheet | None = None
    other_metrics: Sheet | None = None
    responses: Sequence[dict[str, Any]] = dataclasses.field(default=(), kw_only=True)
    """What the page draws in the pictures' place, as one chart that the reader can switch."""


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
            "Sensitivity to beta", each(diagnostics.sensitivity_pictures), responses=diagnostics.sensitivity_data(tasks)
        ),
        Section("Parameters against success", each(_parameters)),
        Section("Score against length", each(length_pictures)),
        Section("Learning curves", each(curves_pictures)),
        *_answer_sections(tasks),
        Section("Calibration", each(diagnostics.reliability_pictures)),
        Section("Cost", (), diagnostics.costs_sheet(data)),
        *(Section(sheet.name.replace("_", " ").capitalize(), (), sheet) for sheet in diagnostics.other_sheets(data)),
        Section("The bias's parameters", each(diagnostics.bias_pictures)),
        Section("Attention", shown(attention_pictures)),
        Section("Decision surface", shown(surface_pictures)),
    ]
    return [section for section in sections if section.pictures or section.sheet]


def _answer_sections(tasks: Sequence[TaskView]) -> Iterator[Section]:
    for number, task in enumerate(tasks, 1):
        title, name = (f" on {task.name}", f"-{number}") if len(tasks) > 1 else ("", "")
        yield Section(f"Mistakes{title}", (), mistakes_sheet(task, f"mistakes{name}"))
        yield Section(f"Confusion matrix{title}", (), confusion_sheet(task, f"confusion{name}"))


def _of_task(picture: Picture, number: int, task: TaskView) -> Picture:
    slug = re.sub(r"[^a-z0-9]+", "-", task.name.lower())[-24:].strip("-")
    return dataclasses.replace(picture, name=f"{picture.name}-{number}-{slug}".rstrip("-"), task=task.name)


def _grid(task: TaskView) -> Iterator[Picture]:
    if len(task.rows) > 1:
        grid = ablation_grid(task)
        levels = {level for labels in (*grid.rows, *grid.headers.values()) for level in labels}
        parts = [
            "Each tile is a cell" + ("." if task.metric == SOLVED else f", with its mean {task.metric}."),
            f"{ON} is on and {OFF} is off." if ON in levels else "",
            _REPEATS if len(task.design.places[task.name]) > len(task.rows) else "",
            grid.note,
        ]
        yield Picture("grid", "", " ".join(filter(None, parts)), partial(grid_figure, grid), grid)


def _comparisons(task: TaskView) -> Iterator[Picture]:
    shown = largest(task.comparisons.dropna(subset="effect"), _MAX_CONTRASTS).sort_index()
    if len(shown):
        draw = partial(forest_figure, task, shown, list(shown["variant"]), f"{task.label} minus the baseline's")
        yield Picture("comparisons", "", _DOTS + _capped(len(shown), len(task.comparisons), "comparisons"), draw)


def _effects(task: TaskView) -> Iterator[Picture]:
    effects = task.effects.dropna(subset="effect")
    main, interactions = (effects[effects["kind"] == kind] for kind in ("main", "interaction"))
    parts = largest(main, _MAX_CONTRASTS).sort_index(), largest(interactions, _MAX_INTERACTIONS)
    if len(shown := pd.concat(parts)):
        caption = (_FACTORS if len(interactions) else "") + _DOTS
        caption += _capped(len(parts[0]), len(main), "main effects")
        caption += _capped(len(parts[1]), len(interactions), "interactions")
        draw = partial(forest_figure, task, shown, effect_names(shown), f"change in {task.label}")
        yield Picture("effects", "", caption, draw)


def _parameters(task: TaskView) -> Iterator[Picture]:
    if task.has_one_unit() and task.cells.dropna(subset="mean")["num_params"].nunique() > 1:
        caption = f"Each cell's {task.label} against its number of parameters."
        yield Picture("parameters", "", caption, partial(parameters_figure, task))


def attention_pictures(view: ModelView) -> Iterator[Picture]:
    if view.attention:
        caption = f"{view.headline}. {view.attention_note} {_COLOURS}"
        yield Picture("attention", "", caption, partial(attention_figure, view.attention), None, view.explanation)


def surface_pictures(view: ModelView) -> Iterator[Picture]:
    if view.surface:
        caption = (
            "The same model on inputs between and beyond -1 and +1. "
            "The line is P = 0.5, and the marks are the table's rows with their labels."
        )
        yield Picture("surface", "", caption, partial(surface_figure, view.surface))


def _capped(shown: int, total: int, noun: str) -> str:
    return f" Shown are the {shown} clearest and largest of {total:,} {noun}." if shown < total else ""
